// A vector of floats as wide as the instruction set allows, and its loads, stores and shuffles.
#pragma once

#include <utility>

#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#define INLINE_LAMBDA __attribute__((always_inline))

namespace fastgru::FASTGRU_ISA {

// A tile of kTileRows by three vectors, with its operands, fills the vector registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 4;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 6;
#else
constexpr int kLanes = 4, kTileRows = 4;
#endif

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

FASTGRU_INLINE Floats splat(float value) { return value - Floats{}; }

FASTGRU_INLINE Ints lane_numbers() {
  return []<int... lane>(std::integer_sequence<int, lane...>)
             INLINE_LAMBDA { return Ints{lane...}; }(Lanes{});
}

// All ones in each lane below `count`.
FASTGRU_INLINE Ints first_lanes(Index count) { return lane_numbers() < static_cast<int>(count); }

FASTGRU_INLINE Floats load(const float* source) {
  Floats values;
  __builtin_memcpy(&values, source, sizeof values);
  return values;
}

FASTGRU_INLINE void store(float* target, Floats values) {
  __builtin_memcpy(target, &values, sizeof values);
}

// Reads `count` values, or a whole vector if there are more. The other lanes are zero.
FASTGRU_INLINE Floats load(const float* source, Index count) {
  if (count >= kLanes) return load(source);
#if defined(__AVX512F__) && !defined(FASTGRU_SANITIZE)  // a sanitizer does not see masked accesses
  return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#elif defined(__AVX2__) && !defined(FASTGRU_SANITIZE)
  return _mm256_maskload_ps(source, (__m256i)first_lanes(count));
#else
  Floats values = {};
  for (Index lane = 0; lane < count; ++lane) values[lane] = source[lane];
  return values;
#endif
}

FASTGRU_INLINE void store(float* target, Floats values, Index count) {
  if (count >= kLanes) return store(target, values);
#if defined(__AVX512F__) && !defined(FASTGRU_SANITIZE)
  _mm512_mask_storeu_ps(target, (1u << count) - 1, values);
#elif defined(__AVX2__) && !defined(FASTGRU_SANITIZE)
  _mm256_maskstore_ps(target, (__m256i)first_lanes(count), values);
#else
  for (Index lane = 0; lane < count; ++lane) target[lane] = values[lane];
#endif
}

// For values that are about to be read again: a load has to wait for a masked store to finish,
// but takes its value straight from a store of one float.
FASTGRU_INLINE void store_for_reading(float* target, Floats values, Index count) {
  if (count >= kLanes) return store(target, values);
  UNROLLED_FOR (int lane = 0; lane < kLanes - 1; ++lane)
    if (lane < count) target[lane] = values[lane];
}

FASTGRU_INLINE Floats widen(Shorts halves, Type type) {
#if defined(__AVX512F__)
  if (type == Type::float16) return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
  return (Floats)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves) << 16);
#elif defined(__AVX2__)
  if (type == Type::float16) return _mm256_cvtph_ps((__m128i)halves);
  return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
#if defined(__aarch64__)
  if (type == Type::float16) {
    Floats values;
    asm("fcvtl %0.4s, %1.4h" : "=w"(values) : "w"(halves));
    return values;
  }
#endif
  const Bits bits = __builtin_convertvector(halves, Bits);
  if (type == Type::bfloat16) return (Floats)(bits << 16);
  const Bits magnitude = (bits & 0x7fff) << 13;
  // No operand is denormal, since the thread may take such numbers as zero.
  const Bits tiny = (Bits)((Floats)(magnitude + 0x38800000) - 0x1p-14f);
  const Bits finite = magnitude < 0x00800000 ? tiny : magnitude + 0x38000000;
  return (Floats)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | bits >> 15 << 31);
#endif
}

// Rounds to nearest, ties to even.
FASTGRU_INLINE Shorts narrow(Floats values, Type type) {
  const Bits bits = (Bits)values;
  if (type == Type::bfloat16) {
    const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(values == values ? rounded : 0x7fc0 + Bits{}, Shorts);
  }
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
  const Bits magnitude = bits & 0x7fffffff;
  const Bits normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits tiny = (Bits)((Floats)magnitude + 0.5f) - 0x3f000000;  // the sum rounds at 2^-24
  const Bits beyond = values == values ? 0x7c00 + Bits{} : 0x7e00 + Bits{};
  const Bits half = magnitude < 0x38800000 ? tiny : magnitude < 0x47800000 ? normal : beyond;
  return __builtin_convertvector(half | bits >> 31 << 15, Shorts);
#endif
}

// The slow way, for a line whose elements are not neighbours or for the end of a 16-bit line.
inline Floats gather(const Line& line, Index at, Index count) {
  Floats values = {};
  Shorts halves = {};
  for (Index lane = 0; lane < min(count, kLanes); ++lane) {
    if (line.type == Type::float32)
      values[lane] = line.floats()[line.axis[at + lane]];
    else
      halves[lane] = static_cast<const std::uint16_t*>(line.data)[line.axis[at + lane]];
  }
  return line.type == Type::float32 ? values : widen(halves, line.type);
}

FASTGRU_INLINE Floats load(const Line& line, Index at, Index count) {
  if (line.plain()) return load(line.floats() + at, count);
  if (count >= kLanes && line.axis.dense()) {
    Shorts halves;
    __builtin_memcpy(&halves, line.from(at).data, sizeof halves);
    return widen(halves, line.type);
  }
  if (!line.axis.offsets && line.axis.step == 0) {  // a sum's gradient, or one factor for a row
    const float value = line.type == Type::float32 ? *line.floats() : gather(Line(line), 0, 1)[0];
    return first_lanes(min(count, kLanes)) ? splat(value) : Floats{};
  }
  return gather(Line(line), at, count);  // a copy, so that the caller's can stay in registers
}

// The line must be dense.
FASTGRU_INLINE void store(const Line& line, Index at, Floats values, Index count) {
  if (line.type == Type::float32) return store(line.floats() + at, values, count);
  const Shorts halves = narrow(values, line.type);
  if (count >= kLanes)
    __builtin_memcpy(line.from(at).data, &halves, sizeof halves);
  else
    __builtin_memcpy(line.from(at).data, &halves, 2 * count);
}

FASTGRU_INLINE void read(float* target, const Line& line, Index at, Index count) {
  for (Index i = 0; i < count; i += kLanes)
    store(target + i, load(line, at + i, count - i), count - i);
}

FASTGRU_INLINE void write(const Line& line, Index at, const float* source, Index count) {
  for (Index i = 0; i < count; i += kLanes)
    store(line, at + i, load(source + i, count - i), count - i);
}

FASTGRU_INLINE void clear(const Line& line, Index at, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(line, at + i, Floats{}, count - i);
}

// Calls body(at, count) for each vector of `length` values. A whole one has a constant count.
template <class Body>
FASTGRU_INLINE void for_vectors(Index length, const Body& body) {
  Index at = 0;
  for (; at + kLanes <= length; at += kLanes) body(at, kLanes);
  if (at < length) body(at, length - at);
}

template <int width, bool odd, int lane>
constexpr int kInterleaved = (lane & width ? kLanes + lane - width : lane) + (odd ? width : 0);

// With lanes taken in blocks of `width`: the even blocks of a and b in turn, or the odd ones.
template <int width, bool odd>
FASTGRU_INLINE Floats interleave(Floats a, Floats b) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) INLINE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kInterleaved<width, odd, lane>...);
#else
    return __builtin_shuffle(a, b, Ints{kInterleaved<width, odd, lane>...});
#endif
  }(Lanes{});
}

template <int width = 1>
FASTGRU_INLINE void transpose(Floats (&rows)[kLanes]) {
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
    if (i & width) continue;
    const Floats a = rows[i], b = rows[i + width];
    rows[i] = interleave<width, false>(a, b);
    rows[i + width] = interleave<width, true>(a, b);
  }
  if constexpr (2 * width < kLanes) transpose<2 * width>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i], which it overwrites.
template <int width = 1>
FASTGRU_INLINE Floats sum_each(Floats (&rows)[kLanes]) {
  UNROLLED_FOR (int i = 0; i < kLanes; i += 2 * width)
    rows[i] = interleave<width, false>(rows[i], rows[i + width]) +
              interleave<width, true>(rows[i], rows[i + width]);
  if constexpr (2 * width < kLanes) return sum_each<2 * width>(rows);
  return rows[0];
}

template <int width = 1, class Combine>
FASTGRU_INLINE float fold(Floats values, Combine combine) {
  values =
      combine(interleave<width, false>(values, values), interleave<width, true>(values, values));
  if constexpr (2 * width < kLanes) return fold<2 * width>(values, combine);
  return values[0];
}

// A step of a tile that fills the registers.
FASTGRU_INLINE Floats add_product(Floats sum, Floats a, Floats b) {
  sum += a * b;
#if defined(__clang__) && defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("" : "+x"(sum));  // or Clang loads the next row early, and spills a sum
#endif
  return sum;
}

// The larger and the smaller of the two; `value` where either is NaN.
FASTGRU_INLINE Floats at_least(Floats value, Floats bound) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, bound, value);
#elif defined(__AVX2__)
  return _mm256_max_ps(bound, value);
#else
  return bound > value ? bound : value;
#endif
}

FASTGRU_INLINE Floats at_most(Floats value, Floats bound) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, bound, value);
#elif defined(__AVX2__)
  return _mm256_min_ps(bound, value);
#else
  return bound < value ? bound : value;
#endif
}

// Calls body.operator()<n>() with the constant n equal to `count`, which lies in [1, most].
template <int most, class Body>
FASTGRU_INLINE void with_constant(Index count, const Body& body) {
  if constexpr (most > 1)
    if (count < most) return with_constant<most - 1>(count, body);
  body.template operator()<most>();
}

}  // namespace fastgru::FASTGRU_ISA
