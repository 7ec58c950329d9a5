// Rounds rows to bytes, and multiplies them by int8 weights. Every form gives the same integer
// sums.
#pragma once

#include "tile.h"

namespace fastgru::FASTGRU_ISA {

// The words before a row of bytes: its scale, and the sum of its negative bytes.
constexpr int kRowScale = -1, kRowNegatives = -2;

FASTGRU_INLINE Bits broadcast_word(const float* word) {
  std::uint32_t bytes;
  __builtin_memcpy(&bytes, word, sizeof bytes);
  return bytes + Bits{};
}

// Rows of plain bytes, with or without the processor's dot products.
template <bool native>
struct ByteDots {
  using Sums = Bits;
  static constexpr Format kFormat = Format::int8;
  static constexpr int kRows = native ? kTileRows : kTileRows * 3 / 4;  // leaves room for the rest
  static constexpr int kHeaders = kStripHeaders;
  static constexpr bool kUnsigned = native && kByteDotsAreUnsigned;

  static FASTGRU_INLINE void store_inputs(float* words, Index k, Ints values) {
    store_low_bytes(words + k / 4, (Bits)(kUnsigned ? values + 128 : values));
  }
  static FASTGRU_INLINE Index steps(Index inputs) { return ceil_div(inputs, 4); }
  static FASTGRU_INLINE Bits weights(const float* lines, Index at) {
    return (Bits)load(lines + at);
  }
  static FASTGRU_INLINE Bits input(const float* row, Index at) { return broadcast_word(row + at); }
  static FASTGRU_INLINE Sums add(Sums sums, Bits x, Bits w) {
    return native ? add_byte_products_natively(sums, x, w) : add_byte_products(sums, x, w);
  }
  static FASTGRU_INLINE Floats finish(Sums sums, const float* strip, const float* row) {
    if (kUnsigned) sums -= (Bits)header(strip, kStripSum) << 7;
    const Floats scale = header(strip, kStripScale) * row[kRowScale];
    return __builtin_convertvector((Ints)sums, Floats) * scale + header(strip, kStripBias);
  }
};

#if defined(__AVX2__)
// Without dot products x86 multiplies by the inputs' magnitudes, so their signs must move to the
// weights. Inverting a weight's bits is faster than negating it, and gives -w - 1. That adds each
// negative input to the sum once, which one subtraction undoes if no block was skipped.
struct DenseByteDots : ByteDots<false> {
  struct Inputs {
    Bits magnitudes, signs;  // a sign is all ones if its input is negative
  };

  // A word of magnitudes and a word of signs take turns.
  static FASTGRU_INLINE void store_inputs(float* words, Index k, Ints values) {
    float magnitudes[kLanes / 4], signs[kLanes / 4];
    store_low_bytes(magnitudes, (Bits)(values < 0 ? -values : values));
    store_low_bytes(signs, (Bits)(values < 0));
    UNROLLED_FOR (int i = 0; i < kLanes / 4; ++i) {
      __builtin_memcpy(words + k / 2 + 2 * i, magnitudes + i, sizeof(float));
      __builtin_memcpy(words + k / 2 + 2 * i + 1, signs + i, sizeof(float));
    }
  }
  static FASTGRU_INLINE Inputs input(const float* row, Index at) {
    return {broadcast_word(row + 2 * at), broadcast_word(row + 2 * at + 1)};
  }
  static FASTGRU_INLINE Sums add(Sums sums, Inputs x, Bits w) {
    return add_magnitude_products(sums, x.magnitudes, w ^ x.signs);
  }
  static FASTGRU_INLINE Floats finish(Sums sums, const float* strip, const float* row) {
    return ByteDots::finish(sums - broadcast_word(row + kRowNegatives), strip, row);
  }
};
#else
using DenseByteDots = ByteDots<false>;
#endif

// Writes a row as bytes of at most 127 times a scale. A NaN makes the scale NaN, and an infinity
// counts as the largest scale.
template <class Dots>
__attribute__((noinline)) void quantize(const float* row, Index depth, float* target) {
  const auto larger = [](Floats a, Floats b) INLINE_LAMBDA {  // by their bits, where NaN is largest
    return (Floats)((Ints)a > (Ints)b ? (Ints)a : (Ints)b);
  };
  Floats sizes = {};
  for_vectors(depth, [&](Index k, Index count) INLINE_LAMBDA {
    sizes = larger(sizes, (Floats)((Bits)load(row + k, count) & 0x7fffffff));
  });
  const Floats peak = at_most(at_least(splat(fold(sizes, larger)), splat(1e-30f)), splat(1e30f));
  const float scale = peak[0] / 127;
  const Floats inverse = splat(1 / scale), rounder = splat(0x1.8p23f);  // leaves the low bits
  Bits negatives = {};
  for_vectors(depth, [&](Index k, Index count) INLINE_LAMBDA {
    const Floats value = at_most(at_least(load(row + k, count) * inverse, splat(-127)), splat(127));
    const Ints whole = (Ints)((Bits)(value + rounder) - (Bits)rounder);
    Dots::store_inputs(target, k, whole);
    negatives += (Bits)(whole < 0 ? whole : 0);
  });
  target[kRowScale] = scale;
  std::uint32_t total = 0;
  UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) total += negatives[lane];
  __builtin_memcpy(target + kRowNegatives, &total, sizeof total);
}

}  // namespace fastgru::FASTGRU_ISA
