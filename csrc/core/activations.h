// exp, sigmoid and tanh of a vector, within a few units in the last place. NaN stays NaN.
#pragma once

#include "vector.h"

namespace fastgru::FASTGRU_ISA {

struct Math {
  // exp(factor * x) is scale * exp(factor * rest), where the scale is a power of two and
  // |factor * rest| <= ln(2) / 2. The scale is 0 for exp(-88) and infinite for exp(89).
  struct Split {
    Floats scale, rest;
  };

  template <int factor>
  static FASTGRU_INLINE Split split(Floats x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
    const Floats shifted = x * (1.44269504f * factor) + kRounder;
    const Floats power = shifted - kRounder;
    // Without a fused multiply-add, ln 2 needs two parts so that the larger product is exact.
    const Floats rest =
        kHasFma ? x - power * (0.693147181f / factor)
                : x - power * (0.693359375f / factor) + power * (2.12194440e-4f / factor);
    return {(Floats)((Bits)shifted << 23), rest};
  }

  static FASTGRU_INLINE Floats exp(Floats x) {
    const auto [scale, r] = split<1>(at_most(at_least(x, splat(-88)), splat(89)));
    // A least-squares fit of (exp(r) - 1 - r) / r^2 at Chebyshev points of |r| <= ln(2) / 2.
    const Floats square = r * r;
    const Floats fit = (0.5f + r * 0.166665405f) +
                       square * (0.0416663513f + r * 0.00836678501f + square * 0.00139411492f);
    return scale * (1.0f + (r + square * fit));
  }

  // exp(factor * x) is scale * (even + odd) / (even - odd), by Pade's approximant of degree three.
  // Sigmoid and tanh divide anyway, so this shortens the chain that every step has to wait for.
  struct Fraction {
    Floats scale, even, odd;
  };

  template <int factor>
  static FASTGRU_INLINE Fraction exp_as_fraction(Floats x) {
    const auto [scale, r] = split<factor>(x);
    const Floats square = r * r;
    return {scale, 2.0f / factor + square * (factor / 5.0f),
            r + square * (r * (factor * factor / 60.0f))};
  }

  static FASTGRU_INLINE Floats sigmoid(Floats x) {
    const auto [scale, even, odd] =
        exp_as_fraction<-1>(at_most(at_least(x, splat(-89)), splat(88)));
    return (even - odd) / (scale * (even + odd) + (even - odd));
  }

  // Through exp(2|x|) - 1, which keeps the digits of a small x. A large one takes its distance from
  // 1, on which the slope depends.
  static FASTGRU_INLINE Floats tanh(Floats x) {
    const Bits sign = (Bits)x & 0x80000000;
    const auto [scale, even, odd] =
        exp_as_fraction<2>(at_most((Floats)((Bits)x & 0x7fffffff), splat(20)));
    const Floats above = even + odd, below = even - odd;
    const Floats grown = (scale - 1.0f) * above + (odd + odd), bound = below + below;
    const Floats ratio = at_most(grown, bound) / (scale * above + below);
    return (Floats)((Bits)(grown > bound ? 1.0f - ratio : ratio) | sign);
  }
};

}  // namespace fastgru::FASTGRU_ISA
