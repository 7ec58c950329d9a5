// The register tile that every matrix product is made of, for each kind of operands.
#pragma once

#include "dots.h"

namespace fastgru::FASTGRU_ISA {

constexpr int kTileVectors = 3;

FASTGRU_INLINE Floats header(const float* strip, StripHeader line) {
  return load(strip + line * kLanes);
}

// Float32 rows times weights of any floating type or, if `paired`, pairs of bfloat16 times pairs.
template <Type type, bool paired = false>
struct FloatDots {
  using Sums = Floats;
  static constexpr Format kFormat = Format(type);
  static constexpr int kRows = kTileRows, kHeaders = 1;

  static FASTGRU_INLINE Index steps(Index inputs) { return words(inputs, paired); }
  static FASTGRU_INLINE Floats weights(const float* lines, Index at) {
    return load(Line{const_cast<float*>(lines), type}, at, kLanes);
  }
  static FASTGRU_INLINE Floats input(const float* row, Index at) { return splat(row[at]); }
  static FASTGRU_INLINE Sums add(Sums sums, Floats x, Floats w) {
    if constexpr (paired) return add_pair_products(sums, x, w);
    return add_product(sums, x, w);
  }
  static FASTGRU_INLINE Floats finish(Sums sums, const float* strip, const float*) {
    return sums + header(strip, kStripBias);
  }
};

// How many partial sums a tile keeps, so that a multiply need not wait for the one before.
constexpr int partial_sums(int rows, int vectors) {
  return rows * vectors >= 8 ? 1 : rows * vectors <= 3 ? 4 : 2;
}

// Sets sums[i][v] to the sum over k of a[i][k * a_step] times the vector at b[v][k * b_step]. With
// one part, each sum has the same order in every tile.
template <class Dots, int parts, int rows, int vectors>
FASTGRU_INLINE void multiply_tile(typename Dots::Sums (&sums)[rows][vectors],
                                  const float* const (&a)[rows], Index a_step,
                                  const float* const (&b)[vectors], Index b_step, Index steps) {
  typename Dots::Sums partial[parts][rows][vectors] = {};
  const auto advance = [&](int part, Index k) INLINE_LAMBDA {
    typename Dots::Sums w[vectors];
    UNROLLED_FOR (int v = 0; v < vectors; ++v) w[v] = Dots::weights(b[v], k * b_step);
    UNROLLED_FOR (int i = 0; i < rows; ++i) {
      const auto x = Dots::input(a[i], k * a_step);
      UNROLLED_FOR (int v = 0; v < vectors; ++v)
        partial[part][i][v] = Dots::add(partial[part][i][v], x, w[v]);
    }
  };
  Index k = 0;
  if constexpr (parts > 1)
    for (; k + parts <= steps; k += parts)
      UNROLLED_FOR (int part = 0; part < parts; ++part) advance(part, k + part);
  for (; k < steps; ++k) advance(0, k);
  UNROLLED_FOR (int i = 0; i < rows; ++i)
    UNROLLED_FOR (int v = 0; v < vectors; ++v) {
      sums[i][v] = partial[0][i][v];
      UNROLLED_FOR (int part = 1; part < parts; ++part) sums[i][v] += partial[part][i][v];
    }
}

// Calls body.operator()<rows>(first, tiles) for `count` rows in order, in tiles of at most `most`.
// They are made as even as can be: 20 rows are 7, 7 and 6.
template <int most, class Body>
FASTGRU_INLINE void for_even_tiles(Index count, const Body& body) {
  const auto run = [&](Index rows, Index first, Index tiles) INLINE_LAMBDA {
    with_constant<most>(rows,
                        [&]<int n>() INLINE_LAMBDA { body.template operator()<n>(first, tiles); });
  };
  if (count <= most) return run(count, 0, 1);
  const Index tiles = ceil_div(count, most), rows = count / tiles, taller = count % tiles;
  if (taller) run(rows + 1, 0, taller);
  run(rows, taller * (rows + 1), tiles - taller);
}

}  // namespace fastgru::FASTGRU_ISA
