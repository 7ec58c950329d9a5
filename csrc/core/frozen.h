// Multiplies rows by frozen weights, for a GRU or a linear layer. Each sum has one order whatever
// the tile, so a row's result is the same to the bit with any batch mates and threads.
#pragma once

#include "product.h"
#include "strips.h"

namespace fastgru::FASTGRU_ISA {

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

  // The rows as `multiply_frozen` reads them.
  const float* const* for_frozen(const Strips& weights, const InstructionSet& set,
                                 const float* const* rows, Index count, Index inputs) const {
    if (weights.format != Format::int8) return rows;
    for (Index i = 0; i < count; ++i)
      quantize(rows[i], inputs, set.int8_dots && kByteDotsAreUnsigned, place(i));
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

// The strips of a product.
struct StripList {
  const Strip *begin, *end;
  bool backwards = false;

  // Calls body(first, count) for runs of `together` strips. All but the first run can go backwards,
  // to start on the weights that the last product left in the cache.
  template <int together, class Body>
  FASTGRU_INLINE void for_runs(const Body& body) const {
    const Index runs = ceil_div(end - begin, together);
    for (Index i = 0; i < runs; ++i) {
      const Strip* const first = begin + (i && backwards ? runs - i : i) * together;
      body(first, min(together, end - first));
    }
  }
};

// Repeats the last of `count` strips until they fill whole tiles, and returns their end.
inline Strip* fill_tiles(Strip* list, Index count) {
  for (; count % kTileVectors; ++count) list[count] = list[count - 1];
  return list + count;
}

template <class Dots>
FASTGRU_INLINE void multiply_dense(StripProduct p, Index rows, const StripList& list) {
  // With very few rows a tile takes twice the strips, so that no multiply waits for another.
  constexpr int kWideRows = Dots::kRows < 6 ? 1 : 2, kWide = 2 * kTileVectors;
  const auto multiply_run = [&](const Strip* first, Index strips) INLINE_LAMBDA {
    p.strips = first;
    if (strips == kWide)
      return with_constant<kWideRows>(
          rows, [&]<int n>() INLINE_LAMBDA { multiply_strips<Dots, n, kWide, 1>(p, 0, 1); });
    for_even_tiles<Dots::kRows>(rows, [&]<int n>(Index row, Index tiles) INLINE_LAMBDA {
      multiply_strips<Dots, n, kTileVectors, 1>(p, row, tiles);
    });
  };
  if (rows <= kWideRows)
    list.for_runs<kWide>(multiply_run);
  else
    list.for_runs<kTileVectors>(multiply_run);
}

// The list must fill whole tiles.
__attribute__((noinline)) inline void multiply_frozen(const Strips& weights,
                                                      const InstructionSet& set,
                                                      const StripProduct& p, Index rows,
                                                      const StripList& list) {
  const auto multiply = [&]<class Dots>(Dots)
                            INLINE_LAMBDA { multiply_dense<Dots>(p, rows, list); };
  if (weights.format == Format::float32) return multiply(FloatDots<Type::float32>());
  if (weights.format == Format::bfloat16) return multiply(FloatDots<Type::bfloat16>());
  if (weights.format == Format::float16) return multiply(FloatDots<Type::float16>());
  if (kHasByteDots && set.int8_dots) return multiply(ByteDots<kHasByteDots>());
  multiply(ByteDots<false>());
}

}  // namespace fastgru::FASTGRU_ISA
