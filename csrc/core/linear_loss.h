// The output layer and its cross-entropy together, a chunk of rows at a time.
#pragma once

#include "loss.h"

namespace fastgru::FASTGRU_ISA {

// Threads share each chunk of a large layer. It reads the weight twice and updates its gradient,
// so it has a minimum of rows as well.
constexpr Index kSharedChunkLogits = 1 << 21, kFewestSharedRows = 384;
// With a small layer each thread has its own rows and gradients, and its chunks stay in its cache.
constexpr Index kSmallLayer = 1 << 16, kOwnChunkFloats = 1 << 15, kFewestOwnRows = 64;

// Runs over rows in chunks, on one thread or several.
class Sweep {
 public:
  Sweep(Arena& memory, const LinearLoss& layer, Index chunk_rows, Threads threads)
      : chunk_rows_(chunk_rows),
        classes_(layer.weight.rows.size),
        threads_(threads),
        multiply_(memory, threads, chunk_rows, classes_, layer.hidden.columns()),
        logits_(memory.take<float>(chunk_rows * classes_)),
        statistics_(memory.take<float>(chunk_rows * kStatistics)),
        bias_part_(memory.take<float>(classes_)) {}

  // Writes the rows' losses and hidden gradients, and the sum of the other gradients over them.
  void operator()(const LinearLoss& layer, Range all, float* scales, float* losses) const {
    const bool of_hidden = layer.grad_hidden.first.data, of_weight = layer.grad_weight.first.data;
    for (Index first = all.begin; first < all.end; first += chunk_rows_) {
      const Range rows = {first, min(all.end, first + chunk_rows_)};
      const Matrix hidden = rows_of(layer.hidden, rows),
                   logits = dense(logits_, rows.size(), classes_);
      multiply_({hidden, layer.weight.transposed(), logits, layer.bias});
      Loss loss = {logits, layer.targets, statistics_};
      loss.targets.classes += first;
      loss_forward(loss, threads_);
      __builtin_memcpy(losses + first, statistics_, sizeof(float) * rows.size());

      if (!of_hidden && !of_weight && !layer.grad_bias) continue;
      loss_backward(loss, {scales + first}, logits, threads_);
      if (of_hidden) multiply_({logits, layer.weight, rows_of(layer.grad_hidden, rows)});
      const bool later = first > all.begin;
      if (of_weight) {
        float* const sums = !layer.grad_bias ? nullptr : later ? bias_part_ : layer.grad_bias;
        multiply_({logits.transposed(), hidden, layer.grad_weight, {}, later, sums});
        if (sums == bias_part_) add_to(layer.grad_bias, bias_part_, classes_);
      } else if (layer.grad_bias) {
        float one = 1;
        const Matrix ones = {{&one, Type::float32, {rows.size(), 0}}, {1, 0}};
        multiply_({ones, logits, dense(layer.grad_bias, 1, classes_), {}, later});
      }
    }
  }

 private:
  const Index chunk_rows_, classes_;
  const Threads threads_;
  const Gemm multiply_;
  float *const logits_, *const statistics_, *const bias_part_;
};

// There is at least one row.
inline Index linear_loss(const LinearLoss& layer, float* scales, float* losses, Threads threads,
                         Arena memory) {
  const Index rows = layer.hidden.rows.size, features = layer.hidden.columns();
  const Index classes = layer.weight.rows.size, weights = classes * features;
  if (weights > kSmallLayer || rows * features < weights / 4) {
    const Index size = even_block(rows, max(kFewestSharedRows, kSharedChunkLogits / classes));
    const Sweep sweep(memory, layer, size, threads);
    if (!memory.only_measures()) sweep(layer, {0, rows}, scales, losses);
    return memory.bytes();
  }

  const double work = 3.0 * rows * (classes + kLanes) * (features + kLanes);
  threads = threads.at_most(rows).for_work(work, kProductWorkPerThread);
  const Index most = max(kFewestOwnRows, kOwnChunkFloats / (classes + features));
  const Index size = even_block(ceil_div(rows, threads.count), most);
  const Slices sweeps(memory, threads.count, [&](Arena& own) { Sweep(own, layer, size, {}); });
  const Slices sums(memory, threads.count, [&](Arena& own) { own.take<float>(weights + classes); });
  if (memory.only_measures()) return memory.bytes();
  in_parallel(threads, work, [&](int part) {
    float* const own_sums = static_cast<float*>(sums[part]);
    LinearLoss own = layer;
    if (part && own.grad_weight.first.data) own.grad_weight = dense(own_sums, classes, features);
    if (part && own.grad_bias) own.grad_bias = own_sums + weights;
    Arena own_memory(sweeps[part]);
    Sweep(own_memory, layer, size, {})(own, share(rows, part, threads.count), scales, losses);
  });
  for (Index part = 1; part < threads.count; ++part) {
    const float* const own_sums = static_cast<float*>(sums[part]);
    if (float* sum = layer.grad_weight.first.floats()) add_to(sum, own_sums, weights);
    if (layer.grad_bias) add_to(layer.grad_bias, own_sums + weights, classes);
  }
  return memory.bytes();
}

}  // namespace fastgru::FASTGRU_ISA
