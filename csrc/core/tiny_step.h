// One step of one row of a tiny layer, where the scan's bookkeeping and its trips through memory
// would take longer than the arithmetic. It reads the same strips and sums in the same order as the
// scan, so frozen weights give the same bits on either path.
#pragma once

#include "scan_forward.h"

namespace fastgru::FASTGRU_ISA {

constexpr int kTinyHidden = 64;
constexpr int kTinyVectors = 4;  // of units, whose sums for three gates fill the registers

// One row times consecutive strips. There are too few registers for a pointer to each, so three
// strips share one.
template <int strips, Type type>
FASTGRU_INLINE void multiply_row_as(Floats* sums, const float* first, Index stride,
                                    const float* row, Index inputs) {
  using Dots = FloatDots<type>;
  constexpr int kPointers = (strips + 2) / 3,
                kLineFloats = kLanes / (type == Type::float32 ? 1 : 2);
  const float* lines[kPointers];
  UNROLLED_FOR (int p = 0; p < kPointers; ++p)
    lines[p] = first + 3 * p * stride + Dots::kHeaders * kLanes - kLineFloats;
  Floats own[strips] = {};
  for (Index k = 0; k < inputs; ++k) {
    UNROLLED_FOR (int p = 0; p < kPointers; ++p) {
      lines[p] += kLineFloats;
      asm("" : "+r"(lines[p]));  // or the compiler gives each strip a pointer after all
    }
    const Floats x = Dots::input(row, k);
    UNROLLED_FOR (int s = 0; s < strips; ++s)
      own[s] = Dots::add(own[s], x, Dots::weights(lines[s / 3] + s % 3 * stride, 0));
  }
  UNROLLED_FOR (int s = 0; s < strips; ++s) {
    sums[s] = Dots::finish(own[s], first, row);
    first += stride;
    asm("" : "+r"(first));
  }
}

template <int strips>
FASTGRU_INLINE void multiply_row(Floats* sums, const Strips& matrix, Index first, const float* row,
                                 Index inputs) {
  with_constant<3>(int(matrix.format) + 1, [&]<int code>() INLINE_LAMBDA {
    const Index stride = Strips::vectors(Format(code - 1), inputs) * kLanes;
    const float* const strip = static_cast<const float*>(matrix.data) + first * stride;
    multiply_row_as<strips, Type(code - 1)>(sums + first, strip, stride, row, inputs);
  });
}

// The same for more strips than fit the registers, in runs of 6, 9 or 12. Fewer would wait
// for their own sums.
__attribute__((noinline)) inline void multiply_row_in_runs(Floats* sums, const Strips& matrix,
                                                           Index strips, const float* row,
                                                           Index inputs) {
  for (Index first = 0; first < strips;) {
    const Index left = strips - first;
    const Index run = left == 15 || left == 18 ? 9 : min(left, 12);
    with_constant<3>(run / 3 - 1, [&]<int n>() INLINE_LAMBDA {
      multiply_row<3 * (n + 1)>(sums, matrix, first, row, inputs);
    });
    first += run;
  }
}

// `fixed` is the number of vectors of units, or 0 for more than kTinyVectors.
template <int fixed>
void tiny_step(const TinyStep& step) {
  constexpr int kMost = fixed ? fixed : kTinyHidden / kLanes;
  const Index hidden = step.hidden, last = fixed ? fixed - 1 : (hidden - 1) / kLanes;
  const auto for_each_vector = [last](const auto& body) INLINE_LAMBDA {
    if constexpr (fixed) {
      UNROLLED_FOR (int v = 0; v < fixed; ++v) body(v);
    } else {
      for (Index v = 0; v <= last; ++v) body(v);
    }
  };
  Floats x[3 * kMost], h[3 * kMost], r[kMost], z[kMost], n[kMost];
  const Strips &of_x = step.weights->input.frozen, &of_h = step.weights->hidden.frozen;
  if constexpr (fixed) {
    multiply_row<3 * fixed>(x, of_x, 0, step.x, step.features);
    multiply_row<3 * fixed>(h, of_h, 0, step.state, hidden);
  } else {
    multiply_row_in_runs(x, of_x, 3 * (last + 1), step.x, step.features);
    multiply_row_in_runs(h, of_h, 3 * (last + 1), step.state, hidden);
  }
  const float* const state = step.state;
  float *const output = step.output, *const copy = step.copy, *const saved = step.saved;
  // A partial load would have to wait for nearby stores, so it comes before them.
  const Index rest = hidden - last * kLanes;
  const Floats end_of_state = load(state + last * kLanes, rest);

  // Gate by gate, so that the processor has independent work within reach while it waits.
  for_each_vector([&](Index v) INLINE_LAMBDA { r[v] = Math::sigmoid(x[3 * v] + h[3 * v]); });
  for_each_vector([&](Index v)
                      INLINE_LAMBDA { z[v] = Math::sigmoid(x[3 * v + 1] + h[3 * v + 1]); });
  for_each_vector([&](Index v)
                      INLINE_LAMBDA { n[v] = candidate<Math>(r[v], x[3 * v + 2], h[3 * v + 2]); });
  for_each_vector([&](Index v) INLINE_LAMBDA {
    const Index at = v * kLanes, count = v < last ? kLanes : rest;
    const Gates<Floats> gates = {r[v], z[v], n[v], h[3 * v + 2]};
    const Floats previous = v < last ? load(state + at) : end_of_state;
    const Floats next = next_state(gates, previous);
    if (copy) store_for_reading(copy + at, next, count);
    store_for_reading(output + at, next, count);
    if (!saved) return;
    save_gates(saved + at, step.plane_floats, gates, count);
    store(saved + kSavedState * step.plane_floats + at, previous, count);
  });
}

inline TinyStep::Kernel tiny_kernel(const Gru& gru) {
  if (gru.hidden > kTinyHidden || gru.reset_before || gru.relu || gru.round_to_bfloat16)
    return nullptr;
  for (Index direction = 0; direction < gru.directions; ++direction)
    for (const Linear* linear : {&gru.weights[direction].input, &gru.weights[direction].hidden})
      if (linear->frozen.format == Format::int8 || linear->frozen.sparse) return nullptr;
  if constexpr (kTinyVectors * kLanes < kTinyHidden)
    if (gru.hidden > kTinyVectors * kLanes) return tiny_step<0>;
  static constexpr TinyStep::Kernel kKernels[kTinyVectors] = {tiny_step<1>, tiny_step<2>,
                                                              tiny_step<3>, tiny_step<4>};
  return kKernels[(gru.hidden - 1) / kLanes];
}

}  // namespace fastgru::FASTGRU_ISA
