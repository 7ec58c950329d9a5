// Cross-entropy, a row of logits at a time.
#pragma once

#include "activations.h"
#include "product.h"

namespace fastgru::FASTGRU_ISA {

constexpr Index kLogitsPerThread = 1 << 14;
constexpr float kInfinity = __builtin_inff();

// Calls body(row, logits) for every row, with the threads taking short runs in turn: masked rows
// come in stretches and cost next to nothing.
template <class Body>
FASTGRU_INLINE void for_each_row(const Matrix& logits, Threads threads, const Body& body) {
  const Index rows = logits.rows.size, classes = logits.columns();
  const Index run = max(1, 4096 / classes);
  threads = threads.at_most(ceil_div(rows, run)).for_work(rows * classes, kLogitsPerThread);
  std::int64_t next = 0;
  in_parallel(threads, 16.0 * rows * classes, [&](int) {
    const Index taken = max(run, rows / (16 * threads.count));
    for (Index first; (first = __atomic_fetch_add(&next, taken, __ATOMIC_RELAXED)) < rows;)
      for (Index row = first; row < min(rows, first + taken); ++row) {
        const Line line = logits.row(row);
        // Spelled out for the usual case, so that its loops lose their tests of type and stride.
        if (line.plain())
          body(row, Line{line.data, Type::float32, {classes, 1}});
        else
          body(row, line);
      }
  });
}

// Folds the line's vectors into four totals, whose chains overlap. Lanes past its end hold
// `padding`. `add` takes a total, a vector, and the vector's index and number of lanes.
template <class Add, class Combine>
FASTGRU_INLINE float reduce(const Line& line, float start, float padding, Add add,
                            Combine combine) {
  const Index size = line.axis.size;
  Floats totals[4] = {splat(start), splat(start), splat(start), splat(start)};
  Index i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes)
    UNROLLED_FOR (int part = 0; part < 4; ++part) {
      const Index at = i + part * kLanes;
      totals[part] = add(totals[part], load(line, at, kLanes), at, kLanes);
    }
  for (; i < size; i += kLanes) {
    const Floats last = first_lanes(size - i) ? load(line, i, size - i) : splat(padding);
    totals[0] = add(totals[0], last, i, size - i);
  }
  return fold(combine(combine(totals[0], totals[1]), combine(totals[2], totals[3])), combine);
}

// The sum of a row's smoothed labels, each times its class's weight.
FASTGRU_INLINE float label_mass(const Targets& targets, float target_weight) {
  return (1 - targets.smoothing) * target_weight + targets.smoothing * targets.mean_class_weight;
}

template <bool kWeighted>
void row_losses(const Loss& loss, Threads threads) {
  const Index rows = loss.logits.rows.size, classes = loss.logits.columns();
  const float *const weights = loss.targets.class_weights, smoothing = loss.targets.smoothing;
  const auto larger = [](Floats a, Floats b, auto...) INLINE_LAMBDA { return at_least(a, b); };
  const auto plus = [](Floats a, Floats b) INLINE_LAMBDA { return a + b; };
  for_each_row(loss.logits, threads, [&](Index row, const Line& logits) INLINE_LAMBDA {
    float found[kStatistics] = {};
    if (loss.targets.classes[row] >= 0) {
      const float top = reduce(logits, -kInfinity, -kInfinity, larger, larger);
      const auto add_exp = [&](Floats total, Floats x, Index, Index)
                               INLINE_LAMBDA { return total + Math::exp(x - top); };
      const float log_sum = __builtin_logf(reduce(logits, 0, -kInfinity, add_exp, plus));
      const Index target = loss.targets.classes[row];
      const float weight = kWeighted ? weights[target] : 1;
      float shortfall = weight * (top - load(logits, target, 1)[0]);
      if (smoothing > 0) {
        const auto add_gap = [&](Floats total, Floats x, Index at, Index count) INLINE_LAMBDA {
          return total + (kWeighted ? (top - x) * load(weights + at, count) : top - x);
        };
        const float mean = reduce(logits, 0, top, add_gap, plus) / classes;
        shortfall = (1 - smoothing) * shortfall + smoothing * mean;
      }
      found[kLoss] = (kWeighted ? label_mass(loss.targets, weight) : 1) * log_sum + shortfall;
      found[kMaximum] = top;
      found[kLogSum] = log_sum;
    }
    for (int part = 0; part < kStatistics; ++part) loss.statistics[part * rows + row] = found[part];
  });
}

template <bool kWeighted>
void row_gradients(const Loss& loss, const Line& scales, const Matrix& out, Threads threads) {
  const Index rows = loss.logits.rows.size, classes = loss.logits.columns();
  const float smoothing = loss.targets.smoothing;
  const float spread = smoothing / classes, hit = 1 - smoothing + spread;
  const float* const weights = loss.targets.class_weights;
  for_each_row(loss.logits, threads, [&](Index row, const Line& logits) INLINE_LAMBDA {
    const Line grads = {out.row(row).data, logits.type};
    const Index target = loss.targets.classes[row];
    if (target < 0) return clear(grads, 0, classes);
    const float top = loss.statistics[kMaximum * rows + row];
    const float log_sum = loss.statistics[kLogSum * rows + row];
    const float scale = scales.floats()[scales.axis[row]],
                mass = kWeighted ? label_mass(loss.targets, weights[target]) : 1;
    const auto gradient = [&](Index at, Index count, float label) INLINE_LAMBDA {
      const Floats probability = Math::exp(load(logits, at, count) - top - log_sum);
      if (kWeighted) return (probability * mass - label * load(weights + at, count)) * scale;
      return (probability - label) * scale;
    };
    const Floats of_target = gradient(target, 1, hit);  // first: `out` may be the logits
    Index i = 0;
    for (; i + kLanes <= classes; i += kLanes) store(grads, i, gradient(i, kLanes, spread), kLanes);
    if (i < classes) store(grads, i, gradient(i, classes - i, spread), classes - i);
    store(grads, target, of_target, 1);
  });
}

inline void loss_forward(const Loss& loss, Threads threads) {
  (loss.targets.class_weights ? row_losses<true> : row_losses<false>)(loss, threads);
}

inline void loss_backward(const Loss& loss, const Line& scales, const Matrix& out,
                          Threads threads) {
  const auto run = loss.targets.class_weights ? row_gradients<true> : row_gradients<false>;
  run(loss, scales, out, threads);
}

}  // namespace fastgru::FASTGRU_ISA
