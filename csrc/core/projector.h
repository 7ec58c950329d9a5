// Multiplies rows by one weight matrix of a GRU, for a range of hidden units of all three gates.
#pragma once

#include "partition.h"
#include "strips.h"

namespace fastgru::FASTGRU_ISA {

// Where a projection goes: a plane for each gate, of rows that hold just the projector's units.
// Stores are whole vectors that run over into the next row, so a plane has a vector to spare.
struct Planes {
  Index step;
  float* data;

  // The step is an odd number of cache lines, to spread the planes over the cache's sets.
  Planes(Arena& memory, Index floats)
      : step(((ceil_div(floats, 16) + 1) | 1) * 16), data(memory.take<float>(3 * step)) {}
  float* operator[](Index gate) const { return data + gate * step; }
};

// How a projector will be called before its weights change.
struct Usage {
  Index most_units, most_rows;  // of one call
  Index calls, rows;            // in all
};

// Memory for rows that are rounded to pairs of bfloat16, or to bytes behind their scale.
class RoundedRows {
 public:
  RoundedRows(Arena& memory, Index most_rows, Index most_inputs)
      : stride_((round_up(words(most_inputs, true), kLanes) + kLanes) | kLanes),  // an odd one
        rows_(memory.take<float>(most_rows * stride_)),
        pointers_(memory.take<const float*>(most_rows)) {}

  const float* const* to_pairs(const float* const* rows, Index count, Index inputs) const {
    for (Index i = 0; i < count; ++i) pair_up(place(i), const_cast<float*>(rows[i]), inputs);
    return pointers_;
  }
  const float* const* to_bytes(const float* const* rows, Index count, Index inputs,
                               bool is_unsigned) const {
    for (Index i = 0; i < count; ++i) quantize(rows[i], inputs, is_unsigned, place(i));
    return pointers_;
  }

 private:
  float* place(Index i) const {
    pointers_[i] = rows_ + i * stride_ + kLanes;
    return rows_ + i * stride_ + kLanes;
  }

  const Index stride_;
  float* const rows_;
  const float** const pointers_;
};

// With frozen weights each sum has one order whatever the tile, so a row's result is the same to
// the bit with any batch mates and threads, and however its sequence is cut into calls.
class Projector {
 public:
  const Planes sums;

  // `gates_apart` is for a projector that multiplies by r's and z's weights first, and then by n's.
  Projector(Arena& memory, const Layer& layer, Linear Weights::* which, Index inputs, Range units,
            Usage usage, bool gates_apart)
      : sums(memory, usage.most_rows * usage.most_units),
        layer_(layer),
        which_(which),
        units_(units),
        inputs_(inputs),
        gates_apart_(gates_apart),
        rounded_(memory, layer.paired() || layer.weights->input.frozen.data ? usage.most_rows : 0,
                 inputs) {
    const auto [most_units, most_rows, calls, rows] = usage;
    const Linear &first = layer.weights[0].*which,
                 &last = layer.weights[layer.directions - 1].*which;
    const Index strips = 3 * ceil_div(most_units, kLanes);
    strips_ = memory.take<Strip>(strips + 2 * kTileVectors);
    if (first.frozen.data) return;
    // Packing costs about as much as a few rows, and a row costs a little more without it. A few
    // rows a step gain little from packing large weights, and the copy would outweigh the sequence.
    const Index strip_floats = (layer.cost(first, inputs) + 1) * kLanes;
    const bool streamed = !layer.paired() && rows <= min(kFewRows * calls, inputs) &&
                          strips * strip_floats > 2 * kCachedWeights;
    in_place_ = first.weight.first.axis.dense() && last.weight.first.axis.dense() &&
                (rows <= 3 + inputs / (layer.paired() ? 256 : 32) || streamed);
    kept_ = calls > 1 && (rows < 192 * calls || strips * strip_floats <= kCachedWeights);
    packed_ = memory.take<float>(in_place_ ? 0 : (kept_ ? strips : kTileVectors) * strip_floats);
  }

  void use(Index direction) {
    const Linear* const linear = &(layer_.weights[direction].*which_);
    if (linear == linear_) return;
    linear_ = linear;
    is_packed_ = linear->frozen.data;
    middle_ = list_strips({0, gates_apart_ ? 2 : 3}, strips_);
    end_ = gates_apart_ ? list_strips({2, 3}, middle_) : middle_;
  }

  // Fills the planes of `sums`: all of them, or those of the gates that go first or second.
  FASTGRU_INLINE void operator()(const float* const* rows, Index count, bool second = false) {
    const Strip *const begin = second ? middle_ : strips_, *const end = second ? end_ : middle_;
    const Format format = linear_->frozen.format;
    if (in_place_)
      multiply_in_place(rows, count, begin, end);
    else if (format == Format::float32 && !layer_.paired())
      multiply<FloatDots<Type::float32>, true>(rows, count, begin, end);
    else
      multiply_narrow(rows, count, begin, end, format);
    if (end == end_) is_packed_ = kept_, backwards_ = !backwards_;
  }

 private:
  // Lists the strips of some gates, and repeats the last to fill a tile. Those of the last vector
  // of units come first, so that the others overwrite what they spill into the next row.
  Strip* list_strips(Range gates, Strip* const list) const {
    const auto [frozen, format] = linear_->frozen;
    const Index vectors = ceil_div(units_.size(), kLanes);
    const Index floats = kLanes * Strips::vectors(format, words(inputs_, layer_.paired()));
    float* const all = frozen ? (float*)frozen + units_.begin / kLanes * 3 * floats : packed_;
    Index count = 0;
    for (Index i = 0; i < vectors; ++i) {
      const Index vector = i ? i - 1 : vectors - 1, unit = units_.begin + vector * kLanes;
      for (Index gate = gates.begin; gate < gates.end; ++gate, ++count) {
        const Index place = in_place_ ? 0 : kept_ ? 3 * vector + gate : count % kTileVectors;
        list[count] = {all + place * floats, sums[gate] + vector * kLanes,
                       gate * layer_.hidden + unit, min(kLanes, units_.end - unit)};
      }
    }
    for (; count % kTileVectors && !in_place_; ++count) list[count] = list[count - 1];
    return list + count;
  }

  // Calls body(first, count) for runs of `together` strips. All but the first run alternate their
  // order from call to call, and so start on the weights that are still in the cache.
  template <int together, class Body>
  FASTGRU_INLINE void for_runs(const Strip* begin, const Strip* end, const Body& body) const {
    const Index runs = ceil_div(end - begin, together);
    for (Index i = 0; i < runs; ++i) {
      const Strip* const first = begin + (i && backwards_ ? runs - i : i) * together;
      body(first, min(together, end - first));
    }
  }

  template <class Dots, bool may_be_live>
  FASTGRU_INLINE void multiply(const float* const* rows, Index count, const Strip* begin,
                               const Strip* end) const {
    // With very few rows a tile takes twice the strips or, if it may, keeps partial sums.
    constexpr int kWideRows = Dots::kRows < 6 ? 1 : 2, kWide = 2 * kTileVectors;
    const bool live = may_be_live && !linear_->frozen.data;
    StripProduct p = {rows, inputs_, units_.size()};
    const auto multiply_run = [&](const Strip* first, Index strips) INLINE_LAMBDA {
      p.strips = first;
      for (Index s = 0; s < strips && !is_packed_; ++s)
        pack_strip(*linear_, first[s].first, first[s].width, layer_.paired(), first[s].data);
      if (strips == kWide)
        return with_constant<kWideRows>(
            count, [&]<int n>() INLINE_LAMBDA { multiply_strips<Dots, n, kWide, 1>(p, 0, 1); });
      for_even_tiles<Dots::kRows>(count, [&]<int n>(Index row, Index tiles) INLINE_LAMBDA {
        constexpr int parts = may_be_live ? partial_sums(n, kTileVectors) : 1;
        (live ? multiply_strips<Dots, n, kTileVectors, parts>
              : multiply_strips<Dots, n, kTileVectors, 1>)(p, row, tiles);
      });
    };
    if (count <= kWideRows && !live)
      for_runs<kWide>(begin, end, multiply_run);
    else
      for_runs<kTileVectors>(begin, end, multiply_run);
  }

  __attribute__((noinline)) void multiply_narrow(const float* const* rows, Index count,
                                                 const Strip* begin, const Strip* end,
                                                 Format format) const {
    if (format == Format::float32)
      return multiply<FloatDots<Type::float32, kHasPairs>, true>(
          rounded_.to_pairs(rows, count, inputs_), count, begin, end);
    if (format == Format::bfloat16)
      return multiply<FloatDots<Type::bfloat16>, false>(rows, count, begin, end);
    if (format == Format::float16)
      return multiply<FloatDots<Type::float16>, false>(rows, count, begin, end);
    const bool native = kHasByteDots && layer_.set.int8_dots;
    rows = rounded_.to_bytes(rows, count, inputs_, native && kByteDotsAreUnsigned);
    if (native) return multiply<ByteDots<kHasByteDots>, false>(rows, count, begin, end);
    multiply<ByteDots<false>, false>(rows, count, begin, end);
  }

  __attribute__((noinline)) void multiply_in_place(const float* const* rows, Index count,
                                                   const Strip* begin, const Strip* end) const {
    with_constant<3>(int(linear_->weight.first.type) + 1, [&]<int code>() INLINE_LAMBDA {
      constexpr Type type = Type(code - 1);
      for_runs<kTileVectors>(begin, end, [&](const Strip* first, Index strips) INLINE_LAMBDA {
        for (Index s = 0; s < strips; ++s) {
          const StripProduct p = {rows, inputs_, units_.size(), first + s};
          Index row = 0;
          for (; row + 4 <= count; row += 4) multiply_unpacked<type, 4>(p, *linear_, row);
          for (; row + 2 <= count; row += 2) multiply_unpacked<type, 2>(p, *linear_, row);
          if (row < count) multiply_unpacked<type, 1>(p, *linear_, row);
        }
      });
    });
  }

  const Layer& layer_;
  Linear Weights::* const which_;
  const Range units_;
  const Index inputs_;
  const bool gates_apart_;
  const RoundedRows rounded_;
  const Linear* linear_ = nullptr;
  Strip *strips_, *middle_, *end_;
  float* packed_ = nullptr;
  // Live weights are read in place, or packed and kept, or packed a tile at a time by every call.
  bool in_place_ = false, kept_ = true, is_packed_ = false, backwards_ = false;
};

}  // namespace fastgru::FASTGRU_ISA
