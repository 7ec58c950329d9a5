// exp, sigmoid and tanh of a vector, within a few units in the last place. NaN stays NaN.
#pragma once

#include "vector.h"

namespace fastgru::FASTGRU_ISA {

struct Math {
  // exp(x) is scale * (1 + rest). The scale is 0 for x = -88 and infinite for x = 89.
  struct Split {
    Floats scale, rest;
  };

  static FASTGRU_INLINE Split split(Floats x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
    const Floats shifted = x * 1.44269504f + kRounder;
    const Floats power = shifted - kRounder;
    const Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2 in two parts
    // A least-squares fit of (exp(r) - 1 - r) / r^2 at Chebyshev points of |r| <= ln(2) / 2.
    const Floats square = r * r;
    const Floats fit = (0.5f + r * 0.166665405f) +
                       square * (0.0416663513f + r * 0.00836678501f + square * 0.00139411492f);
    return {(Floats)((Bits)shifted << 23), r + square * fit};
  }

  static FASTGRU_INLINE Floats exp(Floats x) {
    const Split parts = split(at_most(at_least(x, splat(-88)), splat(89)));
    return parts.scale * (1.0f + parts.rest);
  }

  static FASTGRU_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

  // Through exp(2|x|) - 1, which keeps the digits of a small x. A large one takes its distance from
  // 1, on which the slope depends.
  static FASTGRU_INLINE Floats tanh(Floats x) {
    const Bits sign = (Bits)x & 0x80000000;
    const Floats size = (Floats)((Bits)x ^ sign);
    const Split parts = split(at_most(size + size, splat(40)));
    const Floats grown = parts.scale * parts.rest + (parts.scale - 1.0f);
    const Floats ratio = at_most(grown, splat(2)) / (grown + 2.0f);
    return (Floats)((Bits)(grown > 2.0f ? 1.0f - ratio : ratio) | sign);
  }
};

}  // namespace fastgru::FASTGRU_ISA
