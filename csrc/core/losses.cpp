// The losses' masks and reductions, around the kernels.
#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace fastgru {

static double sum(const float* values, Index count) {
  return std::reduce(values, values + count, 0.0, std::plus<double>());
}

Targets::Targets(const Labels& labels, Index class_count, Index* table) : Labels(labels) {
  std::fill_n(table, rows, -1);
  double live_weight = 0;
  for (Index first = 0, sequence = 0; first < rows; first += steps, ++sequence)
    for (Index step = 0; step < (lengths ? min(steps, lengths[sequence]) : steps); ++step) {
      const Index wanted = classes[first + step];
      if (wanted == ignore_index) continue;
      if (wanted < 0 || wanted >= class_count)
        throw std::out_of_range("target " + std::to_string(wanted) + " is out of bounds for " +
                                std::to_string(class_count) + " classes");
      table[first + step] = wanted;
      if (class_weights) live_weight += class_weights[wanted];
      ++live;
    }
  classes = table;
  if (class_weights && smoothing > 0)
    mean_class_weight = sum(class_weights, class_count) / class_count;
  if (reduction != Reduction::mean) return;
  // Targets that weigh nothing give a mean of zero, as when none is live.
  const float weight = live_weight == 0 ? std::numeric_limits<float>::infinity() : live_weight;
  divisor = class_weights ? weight : max(1, live);
}

void loss_forward(const InstructionSet& set, const Loss& loss, float* result, Threads threads) {
  const Targets& targets = loss.targets;
  set.kernels->loss_forward(loss, threads);
  if (targets.reduction == Reduction::none)
    std::copy_n(loss.statistics, targets.rows, result);
  else
    *result = sum(loss.statistics, targets.rows) / targets.divisor;
}

void loss_backward(const InstructionSet& set, const Loss& loss, const Line& grad,
                   const Matrix& grad_logits, Threads threads) {
  float scale = *grad.floats() / loss.targets.divisor;
  const Line shared = {&scale, Type::float32, {loss.targets.rows, 0}};
  const bool reduced = loss.targets.reduction != Reduction::none;
  set.kernels->loss_backward(loss, reduced ? shared : grad, grad_logits, threads);
}

// An absent `grad` counts as ones. The kernel reaches the live rows through tables.
Index linear_loss(const InstructionSet& set, const LinearLoss& layer, const Line& grad,
                  float* result, Threads threads, void* workspace) {
  const Targets& targets = layer.targets;
  const Index live = targets.live, features = layer.hidden.columns();
  const bool reduced = targets.reduction != Reduction::none;
  Arena memory(workspace);
  float *const scales = memory.take<float>(live), *const losses = memory.take<float>(live);
  Index *const classes = memory.take<Index>(live), *const sources = memory.take<Index>(live);
  Index* const destinations = memory.take<Index>(live);
  LinearLoss kept = layer;
  kept.targets.classes = classes;
  if (live < targets.rows) {
    kept.hidden.rows = {live, 0, sources};
    kept.grad_hidden.rows = {live, 0, destinations};
  }
  const auto run = [&] {
    return live ? set.kernels->linear_loss(kept, scales, losses, threads, memory) : memory.bytes();
  };
  if (memory.only_measures()) return run();

  for (Index row = 0, i = 0; row < targets.rows; ++row) {
    if (targets.classes[row] >= 0) {
      scales[i] = (grad.data ? grad.floats()[reduced ? 0 : grad.axis[row]] : 1) / targets.divisor;
      classes[i] = targets.classes[row];
      sources[i] = layer.hidden.rows[row];
      destinations[i++] = row * features;
    } else if (layer.grad_hidden.first.data) {
      std::fill_n(layer.grad_hidden.row(row).floats(), features, 0.0f);
    }
  }
  if (float* const of_weight = layer.grad_weight.first.floats(); of_weight && !live)
    std::fill_n(of_weight, layer.weight.rows.size * features, 0.0f);
  if (layer.grad_bias && !live) std::fill_n(layer.grad_bias, layer.weight.rows.size, 0.0f);
  const Index bytes = run();
  if (reduced) *result = sum(losses, live) / targets.divisor;
  for (Index row = 0, i = 0; row < targets.rows && !reduced; ++row)
    result[row] = targets.classes[row] < 0 ? 0 : losses[i++];
  return bytes;
}

}  // namespace fastgru
