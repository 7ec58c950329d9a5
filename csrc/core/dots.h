// Dot products of the two bfloat16 or four int8 values that share each lane of a vector.
//
// The processor's own instructions are written in assembly, so that one build of each instruction
// set serves processors with and without them. `InstructionSet` says whether they may run.
#pragma once

#include "vector.h"

namespace fastgru::FASTGRU_ISA {

#if defined(__AVX512F__)
constexpr bool kHasPairs = true;

FASTGRU_INLINE Floats add_pair_products(Floats sums, Floats a, Floats b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// Rounds two vectors to bfloat16, one after the other.
FASTGRU_INLINE Floats pair_neighbours(Floats first, Floats second) {
  Floats pairs;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}

// Likewise, with each lane's two values together.
FASTGRU_INLINE Floats pair_lanes(Floats first, Floats second) {
  const Ints order = lane_numbers() * 0x10001 + (kLanes << 16);
  return (Floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pair_neighbours(first, second));
}
#else
constexpr bool kHasPairs = false;

// Never called: `with_pairs` leaves out the code that would.
Floats add_pair_products(Floats sums, Floats a, Floats b);
Floats pair_neighbours(Floats first, Floats second);
Floats pair_lanes(Floats first, Floats second);
#endif

// Calls body.operator()<paired>() with the constant.
template <class Body>
FASTGRU_INLINE void with_pairs(bool paired, const Body& body) {
  if constexpr (kHasPairs)
    if (paired) return body.template operator()<true>();
  body.template operator()<false>();
}

// The lanes that `depth` values fill.
FASTGRU_INLINE Index words(Index depth, bool paired) { return paired ? (depth + 1) / 2 : depth; }

// The next vector of a line that has `left` values from `at` on.
template <bool paired>
FASTGRU_INLINE Floats load_words(const Line& line, Index at, Index left) {
  const Floats first = load(line, at, left);
  if constexpr (!paired)
    return first;
  else
    return pair_neighbours(first,
                           left > kLanes ? load(line, at + kLanes, left - kLanes) : Floats{});
}

// Rounds `depth` values to pairs.
inline void pair_up(float* target, float* source, Index depth) {
  if constexpr (kHasPairs)
    for (Index k = 0; k < depth; k += 2 * kLanes)
      store(target + k / 2, load_words<kHasPairs>({source}, k, depth - k), words(depth - k, true));
}

// `write`, through the processor's own rounding where it has the pairs.
inline void write_rounded(const Line& line, Index at, float* source, Index count, bool paired) {
  const Index whole = paired && line.type == Type::bfloat16 ? count - count % (2 * kLanes) : 0;
  pair_up(line.from(at).floats(), source, whole);
  write(line, at + whole, source + whole, count - whole);
}

// x86 multiplies unsigned by signed bytes, so its `inputs` are stored with 128 added.
#if defined(__AVX2__) && !defined(FASTGRU_NO_AVX_VNNI)
constexpr bool kHasByteDots = true, kByteDotsAreUnsigned = true;
#elif defined(__aarch64__)
constexpr bool kHasByteDots = true, kByteDotsAreUnsigned = false;
#else
constexpr bool kHasByteDots = false, kByteDotsAreUnsigned = false;
#endif

FASTGRU_INLINE Bits add_byte_products_natively(Bits sums, Bits inputs, Bits weights) {
#if defined(__AVX512F__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
#elif defined(__AVX2__) && !defined(FASTGRU_NO_AVX_VNNI)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
#elif defined(__ARM_FEATURE_DOTPROD)
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(inputs), "w"(weights));
#elif defined(__aarch64__)
  asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums)
      : "w"(inputs), "w"(weights));
#endif
  return sums;
}

#if defined(__AVX2__)
// x86 multiplies unsigned by signed bytes, and adds pairs of products in 16 bits, with saturation.
// No magnitude is above 127, so any two products fit.
FASTGRU_INLINE Bits add_magnitude_products(Bits sums, Bits magnitudes, Bits weights) {
#if defined(__AVX512F__)
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)magnitudes, (__m512i)weights);
  return sums + (Bits)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#else
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)magnitudes, (__m256i)weights);
  return sums + (Bits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#endif
}
#endif

// Both are signed and at least -127, so that two products fit in 16 bits and nothing saturates.
FASTGRU_INLINE Bits add_byte_products(Bits sums, Bits inputs, Bits weights) {
#if defined(__AVX512F__)
  const __m512i x = (__m512i)inputs, w = (__m512i)weights;
  const __m512i signed_weights = _mm512_mask_sub_epi8(w, _mm512_movepi8_mask(x), __m512i{}, w);
  return add_magnitude_products(sums, (Bits)_mm512_abs_epi8(x), (Bits)signed_weights);
#elif defined(__AVX2__)
  const __m256i x = (__m256i)inputs, w = (__m256i)weights;
  return add_magnitude_products(sums, (Bits)_mm256_abs_epi8(x), (Bits)_mm256_sign_epi8(w, x));
#else
  using Halves = std::int16_t __attribute__((vector_size(4 * kLanes)));
  const auto low = [](Bits bytes) INLINE_LAMBDA { return (Halves)(bytes << 8) >> 8; };
  const auto high = [](Bits bytes) INLINE_LAMBDA { return (Halves)bytes >> 8; };
  const Bits pairs = (Bits)(low(inputs) * low(weights) + high(inputs) * high(weights));
  return sums + (Bits)(((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16));
#endif
}

// Stores the lowest byte of each lane.
FASTGRU_INLINE void store_low_bytes(void* target, Bits values) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)values);
#elif defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0c080400));
  const __m256i bytes =
      _mm256_permutevar8x32_epi32(halves, _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0));
#else
  using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(values, Bytes);
#endif
  __builtin_memcpy(target, &bytes, kLanes);
}

}  // namespace fastgru::FASTGRU_ISA
