// The output layer and its cross-entropy together, a chunk of rows at a time.
#pragma once

#include "loss.h"

namespace fastgru::FASTGRU_ISA {

// Threads share each chunk of a large layer. It reads the weight twice and updates its gradient,
// so it has a minimum of rows as well.
constexpr Index kSharedChunkLogits = 1 << 21, kFewestSharedRows = 384;
// With a small layer each thread has its own rows and gradients, and its chunks stay in its cache.
constexpr Index kSmallLayer = 1 << 16, kOwnChunkFloats = 1 << 15, kFewestOwnRows = 64;

// What `sweep` needs for chunks of `size` rows.
inline Index sweep_floats(Index size, Index classes) {
  return round_up(size * (classes + kStatistics) + classes, kLanes);
}

// Writes the rows' losses and hidden gradients, and the sum of the other gradients over them.
template <class Multiply>
void sweep(const LinearLoss& layer, Range all, Index size, float* memory, int threads,
           const Multiply& multiply) {
  const Index classes = layer.weight.rows.size;
  float* const statistics = memory + size * classes;
  float* const bias_part = statistics + size * kStatistics;
  for (Index first = all.begin; first < all.end; first += size) {
    const Range rows = {first, min(all.end, first + size)};
    const Matrix hidden = rows_of(layer.hidden, rows), logits = dense(memory, rows.size(), classes);
    multiply({hidden, layer.weight.transposed(), logits, layer.bias});
    const Loss loss = {logits, layer.classes + first, layer.smoothing, statistics,
                       layer.class_weights};
    loss_forward(loss, threads);
    __builtin_memcpy(layer.losses + first, statistics, sizeof(float) * rows.size());

    const bool of_hidden = layer.grad_hidden.first.data, of_weight = layer.grad_weight.first.data;
    if (!of_hidden && !of_weight && !layer.grad_bias) continue;
    loss_backward(loss, layer.scales + first, logits, threads);
    if (of_hidden) multiply({logits, layer.weight, rows_of(layer.grad_hidden, rows)});
    const bool later = first > all.begin;
    if (of_weight) {
      float* const sums = !layer.grad_bias ? nullptr : later ? bias_part : layer.grad_bias;
      multiply({logits.transposed(), hidden, layer.grad_weight, {}, later, sums});
      if (sums == bias_part) add_to(layer.grad_bias, bias_part, classes);
    } else if (layer.grad_bias) {
      float one = 1;
      const Matrix ones = {{&one, Type::float32, {rows.size(), 0}}, {1, 0}};
      multiply({ones, logits, dense(layer.grad_bias, 1, classes), {}, later});
    }
  }
}

// There is at least one row.
inline void linear_loss(const LinearLoss& layer, int threads) {
  const Index rows = layer.hidden.rows.size, features = layer.hidden.columns();
  const Index classes = layer.weight.rows.size, weights = classes * features;
  if (weights > kSmallLayer || rows * features < weights / 4) {
    const Index size = even_block(rows, max(kFewestSharedRows, kSharedChunkLogits / classes));
    const Scratch memory(sizeof(float) * sweep_floats(size, classes));
    return sweep(layer, {0, rows}, size, memory.as<float>(), threads,
                 [&](const Product& p) { product(p, threads); });
  }

  const double work = 3.0 * rows * (classes + kLanes) * (features + kLanes);
  threads = max(1, min(min(threads, rows), work / kProductWorkPerThread));
  const Index most = max(kFewestOwnRows, kOwnChunkFloats / (classes + features));
  const Index size = even_block(ceil_div(rows, threads), most);
  const Index partial_floats = round_up(weights + classes, kLanes);
  const Index own_floats = partial_floats + kProductFloats + sweep_floats(size, classes);
  const Scratch memory(sizeof(float) * own_floats * threads);
  in_parallel(threads, work, [&](int thread) {
    float* const own = memory.as<float>() + thread * own_floats;
    float* const packed = own + partial_floats;
    LinearLoss part = layer;
    if (thread && part.grad_weight.first.data) part.grad_weight = dense(own, classes, features);
    if (thread && part.grad_bias) part.grad_bias = own + weights;
    sweep(part, share(rows, thread, threads), size, packed + kProductFloats, 1,
          [&](const Product& p) { multiply_alone(p, packed); });
  });
  for (int thread = 1; thread < threads; ++thread) {
    const float* own = memory.as<float>() + thread * own_floats;
    if (float* sum = layer.grad_weight.first.floats()) add_to(sum, own, weights);
    if (layer.grad_bias) add_to(layer.grad_bias, own + weights, classes);
  }
}

}  // namespace fastgru::FASTGRU_ISA
