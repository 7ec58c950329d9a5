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

// Rows that `quantize` made, times int8 weights.
template <bool native>
struct ByteDots {
  using Sums = Bits;
  static constexpr int kRows = native ? kTileRows : kTileRows * 3 / 4;  // leaves room for the rest
  static constexpr int kHeaders = kStripHeaders;

  static FASTGRU_INLINE Index steps(Index inputs) { return ceil_div(inputs, 4); }
  static FASTGRU_INLINE Bits weights(const float* lines, Index at) {
    return (Bits)load(lines + at);
  }
  static FASTGRU_INLINE Bits input(const float* row, Index at) {
    std::uint32_t bytes;
    __builtin_memcpy(&bytes, row + at, sizeof bytes);
    return bytes + Bits{};
  }
  static FASTGRU_INLINE Sums add(Sums sums, Bits x, Bits w) {
    return native ? add_byte_products_natively(sums, x, w) : add_byte_products(sums, x, w);
  }
  static FASTGRU_INLINE Floats finish(Sums sums, const float* strip, const float* row) {
    if (native && kByteDotsAreUnsigned) sums -= (Bits)header(strip, kStripSum) << 7;
    return __builtin_convertvector((Ints)sums, Floats) * (header(strip, kStripScale) * row[-1]) +
           header(strip, kStripBias);
  }
};

// Writes a row as bytes of at most 127 times a scale, which goes before them. A NaN makes the scale
// NaN, and an infinity counts as the largest scale.
inline void quantize(const float* row, Index depth, bool is_unsigned, float* target) {
  const auto larger = [](Floats a, Floats b) INLINE_LAMBDA {  // by their bits, where NaN is largest
    return (Floats)((Ints)a > (Ints)b ? (Ints)a : (Ints)b);
  };
  Floats sizes = {};
  for_vectors(depth, [&](Index k, Index count) INLINE_LAMBDA {
    sizes = larger(sizes, (Floats)((Bits)load(row + k, count) & 0x7fffffff));
  });
  const Floats peak = at_most(at_least(splat(fold(sizes, larger)), splat(1e-30f)), splat(1e30f));
  const float scale = peak[0] / 127;
  const Floats inverse = splat(1 / scale);
  const Floats rounder = splat(is_unsigned ? 0x1.8p23f + 128 : 0x1.8p23f);  // leaves the low bits
  target[-1] = scale;
  for_vectors(depth, [&](Index k, Index count) INLINE_LAMBDA {
    const Floats value = at_most(at_least(load(row + k, count) * inverse, splat(-127)), splat(127));
    store_low_bytes(reinterpret_cast<char*>(target) + k, (Bits)(value + rounder));
  });
}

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
