// Multiplies rows by frozen weights, for a GRU or a linear layer. Each sum has one order whatever
// the tile, so a row's result is the same to the bit with any batch mates and threads.
#pragma once

#include "bytes.h"
#include "product.h"
#include "sparse.h"

namespace fastgru::FASTGRU_ISA {

// Calls body.operator()<Dots, sparse>() with the arithmetic that suits these weights.
template <class Body>
FASTGRU_INLINE void with_dots(const Strips& weights, const InstructionSet& set, const Body& body) {
  const auto call = [&]<class Dots, class SparseDots = Dots>(Dots, SparseDots = {}) INLINE_LAMBDA {
    if (weights.sparse) return body.template operator()<SparseDots, true>();
    body.template operator()<Dots, false>();
  };
  if (weights.format == Format::float32) return call(FloatDots<Type::float32>());
  if (weights.format == Format::bfloat16) return call(FloatDots<Type::bfloat16>());
  if (weights.format == Format::float16) return call(FloatDots<Type::float16>());
  if (kHasByteDots && set.int8_dots) return call(ByteDots<kHasByteDots>());
  call(DenseByteDots(), ByteDots<false>());
}

// Memory for rows that are rounded to pairs of bfloat16 or to bytes, or padded for sparse strips.
class RoundedRows {
 public:
  RoundedRows(Arena& memory, Index most_rows, Index most_inputs)
      : stride_((round_up(most_inputs, kLanes) + 2 * kLanes) | kLanes),  // an odd one
        rows_(memory.take<float>(most_rows * stride_)),
        pointers_(memory.take<const float*>(most_rows)) {}

  const float* const* to_pairs(const float* const* rows, Index count, Index inputs) const {
    for (Index i = 0; i < count; ++i) pair_up(place(i), const_cast<float*>(rows[i]), inputs);
    return pointers_;
  }

  // The rows as `multiply_frozen` reads them.
  const float* const* for_frozen(const Strips& weights, const InstructionSet& set,
                                 const float* const* rows, Index count, Index inputs) const {
    if (weights.format != Format::int8 && !weights.sparse) return rows;
    with_dots(weights, set, [&]<class Dots, bool>() INLINE_LAMBDA {
      for (Index i = 0; i < count; ++i)
        if constexpr (Dots::kFormat == Format::int8)
          quantize<Dots>(rows[i], inputs, place(i));
        else
          pad_for_sparse(rows[i], inputs, place(i));
    });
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

template <class Dots>
FASTGRU_INLINE void multiply_sparse(const Strips& weights, StripProduct p, Index rows,
                                    const StripList& list) {
  constexpr int kRows = 3, kStrips = 12;  // so many strips stay in cache while the rows pass
  list.for_runs<kStrips>([&](const Strip* first, Index strips) INLINE_LAMBDA {
    p.strips = first;
    Index row = 0;
    for (; row + kRows <= rows; row += kRows) multiply_blocks<Dots, kRows>(weights, p, strips, row);
    for (; row < rows; ++row) multiply_blocks<Dots, 1>(weights, p, strips, row);
  });
}

// The list must fill whole tiles.
__attribute__((noinline)) inline void multiply_frozen(const Strips& weights,
                                                      const InstructionSet& set,
                                                      const StripProduct& p, Index rows,
                                                      const StripList& list) {
  with_dots(weights, set, [&]<class Dots, bool sparse>() INLINE_LAMBDA {
    if constexpr (sparse)
      multiply_sparse<Dots>(weights, p, rows, list);
    else
      multiply_dense<Dots>(p, rows, list);
  });
}

}  // namespace fastgru::FASTGRU_ISA
