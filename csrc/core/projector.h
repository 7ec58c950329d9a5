// Multiplies rows by one weight matrix of a GRU, for a range of hidden units of all three gates.
#pragma once

#include "frozen.h"
#include "partition.h"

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
    is_packed_ = false;
    middle_ = list_strips({0, gates_apart_ ? 2 : 3}, strips_);
    end_ = gates_apart_ ? list_strips({2, 3}, middle_) : middle_;
  }

  // Fills the planes of `sums`: all of them, or those of the gates that go first or second.
  FASTGRU_INLINE void operator()(const float* const* rows, Index count, bool second = false) {
    const StripList list = {second ? middle_ : strips_, second ? end_ : middle_, backwards_};
    if (const Strips& frozen = linear_->frozen; frozen.data) {
      rows = rounded_.for_frozen(frozen, layer_.set, rows, count, inputs_);
      multiply_frozen(frozen, layer_.set, {rows, inputs_, units_.size()}, count, list);
    } else if (in_place_) {
      multiply_in_place(rows, count, list);
    } else if (layer_.paired()) {
      multiply_paired(rows, count, list);
    } else {
      multiply_live<FloatDots<Type::float32>>(rows, count, list);
    }
    if (list.end == end_) is_packed_ = kept_, backwards_ = !backwards_;
  }

 private:
  // Lists the strips of some gates, and repeats the last to fill a tile. Those of the last vector
  // of units come first, so that the others overwrite what they spill into the next row.
  Strip* list_strips(Range gates, Strip* const list) const {
    const Strips& frozen = linear_->frozen;
    const StripPlaces places =
        frozen.data
            ? StripPlaces::of(frozen, inputs_)
            : StripPlaces{packed_, in_place_ ? 0 : kLanes * (1 + words(inputs_, layer_.paired()))};
    const Range units = units_;  // copies, which the stores below cannot be suspected of changing
    const Planes planes = sums;
    const Index vectors = ceil_div(units.size(), kLanes), hidden = layer_.hidden;
    const Index first = frozen.data ? units.begin / kLanes : 0;
    Index count = 0;
    for (Index i = 0; i < vectors; ++i) {
      const Index vector = i ? i - 1 : vectors - 1, unit = units.begin + vector * kLanes;
      for (Index gate = gates.begin; gate < gates.end; ++gate, ++count)
        list[count] = {places[kept_ ? 3 * (first + vector) + gate : count % kTileVectors],
                       planes[gate] + vector * kLanes, gate * hidden + unit,
                       min(kLanes, units.end - unit)};
    }
    return in_place_ ? list + count : fill_tiles(list, count);
  }

  template <class Dots>
  FASTGRU_INLINE void multiply_live(const float* const* rows, Index count,
                                    const StripList& list) const {
    StripProduct p = {rows, inputs_, units_.size()};
    list.for_runs<kTileVectors>([&](const Strip* first, Index strips) INLINE_LAMBDA {
      p.strips = first;
      for (Index s = 0; s < strips && !is_packed_; ++s)
        pack_strip(*linear_, first[s].first, first[s].width, layer_.paired(), first[s].data);
      for_even_tiles<Dots::kRows>(count, [&]<int n>(Index row, Index tiles) INLINE_LAMBDA {
        multiply_strips<Dots, n, kTileVectors, partial_sums(n, kTileVectors)>(p, row, tiles);
      });
    });
  }

  __attribute__((noinline)) void multiply_paired(const float* const* rows, Index count,
                                                 const StripList& list) const {
    if constexpr (kHasPairs)
      multiply_live<FloatDots<Type::float32, kHasPairs>>(rounded_.to_pairs(rows, count, inputs_),
                                                         count, list);
  }

  __attribute__((noinline)) void multiply_in_place(const float* const* rows, Index count,
                                                   const StripList& list) const {
    with_constant<3>(int(linear_->weight.first.type) + 1, [&]<int code>() INLINE_LAMBDA {
      constexpr Type type = Type(code - 1);
      list.for_runs<kTileVectors>([&](const Strip* first, Index strips) INLINE_LAMBDA {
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
