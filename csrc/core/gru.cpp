// A stack of layers, run one after the other.
#include <algorithm>
#include <numeric>

#include "kernels.h"

namespace fastgru {
namespace {

// The floats that hold what one layer passes up, which has the input's type.
Index passed_floats(const Gru& gru, const Input& input) {
  const Index values = input.schedule.capacity() * gru.directions * gru.hidden;
  return input.x.first.type == Type::float32 ? values : ceil_div(values, 2);
}

// Dense memory as the lines of a layer's output.
Lines as_output(const Gru& gru, const Schedule& schedule, float* memory, Type type) {
  const Index width = gru.directions * gru.hidden;
  const Index* const starts = schedule.packed ? schedule.starts : nullptr;
  return {{memory, type, {width, 1}}, schedule.batch * width, width, starts};
}

// `saved` holds each layer's planes and then, but for the last layer, its output.
Index saved_stride(const Layer& layer) {
  return layer.directions * layer.planes() * layer.plane_floats() + passed_floats(layer, layer);
}

// The layer at `index`. Above the first, it has an input only if that is saved.
Layer layer_of(const Gru& gru, const Input& input, Index index) {
  Layer layer = {gru, input};
  if (index + 1 == gru.layers) layer.dropout_mask = {};
  if (index == 0) return layer;
  layer.features = gru.directions * gru.hidden;
  layer.weights += index * gru.directions;
  for (Lines* factor :
       {&layer.decay, &layer.hold[0], &layer.hold[1], &layer.recurrent_mask, &layer.dropout_mask})
    *factor = factor->of_layer(index);
  if (input.saved) {
    layer.saved += index * saved_stride(layer);
    float* const below = layer.saved - passed_floats(gru, input);
    layer.x = as_output(gru, input.schedule, below, input.x.first.type);
  }
  return layer;
}

}  // namespace

void Schedule::rank_rows(const Index* row_lengths, Index* tables) {
  Index *const rows = tables, *const sorted = rows + batch, *const firsts = sorted + batch;
  std::iota(rows, rows + batch, 0);
  std::sort(rows, rows + batch, [&](Index a, Index b) {
    return row_lengths[a] == row_lengths[b] ? a < b : row_lengths[a] > row_lengths[b];
  });
  for (Index rank = 0; rank < batch; ++rank) sorted[rank] = row_lengths[rows[rank]];
  firsts[0] = 0;
  for (Index step = 0, count = batch; step < steps; ++step) {
    while (count > 0 && sorted[count - 1] <= step) --count;
    firsts[step + 1] = firsts[step] + count;
  }
  order = rows, lengths = sorted, starts = firsts;
}

Index saved_floats(const Gru& gru, const Input& input) {
  return gru.layers * saved_stride({gru, input}) - passed_floats(gru, input);
}

Index forward(const Gru& gru, const Input& input, const Forward& io, Threads threads,
              void* workspace) {
  const ScopedFloatMode mode(kFlushingMode, workspace && gru.weights->input.frozen.data);
  Arena memory(workspace);
  // Describing a layer takes as long as a tiny step, so a single one goes to its kernel as it is.
  if (gru.layers == 1 && !input.dropout_mask)
    return gru.set.kernels->layer_forward(gru, input, io, threads, memory);
  // In inference the layers write to the output and to one spare buffer in turn.
  const Index spare_floats = input.saved || gru.layers == 1 ? 0 : passed_floats(gru, input);
  const Lines spare =
      as_output(gru, input.schedule, memory.take<float>(spare_floats), input.x.first.type);
  Index bytes = 0;
  Lines below = input.x;
  for (Index index = 0; index < gru.layers; ++index) {
    Layer layer = layer_of(gru, input, index);
    layer.x = below;
    const Index above = gru.layers - 1 - index;
    below = above && input.saved ? layer_of(gru, input, index + 1).x
            : above % 2          ? spare
                                 : io.output;
    const Forward own = {io.h0.of_layer(index), below, io.h_n.of_layer(index)};
    bytes = max(bytes, gru.set.kernels->layer_forward(layer, layer, own, threads, memory));
  }
  return bytes;
}

StepPlan::StepPlan(const Gru& gru) {
  if (gru.directions != 1 || !gru.weights->hidden.frozen.data) return;
  for (Index index = 0; index < gru.layers; ++index)
    if (!(kernel_ = gru.set.kernels->tiny_kernel(layer_of(gru, Input{{1, 1}, Lines{}}, index))))
      return;
}

Index backward(const Gru& gru, const Input& input, const Backward& io, Threads threads,
               void* workspace) {
  Arena memory(workspace);
  const Index floats = gru.layers > 1 ? input.schedule.capacity() * gru.directions * gru.hidden : 0;
  const Lines between = as_output(gru, input.schedule, memory.take<float>(floats), Type::float32);
  Index bytes = 0;
  for (Index index = gru.layers; index-- > 0;) {
    Backward own = io;
    if (index + 1 < gru.layers) own.grad_output = between;
    if (index > 0) own.grad_x = between;
    if (own.grad_weights) own.grad_weights += index * gru.directions;
    for (Lines* grad :
         {&own.grad_h_n, &own.grad_h0, &own.grad_decay, &own.grad_hold[0], &own.grad_hold[1]})
      *grad = grad->of_layer(index);
    const Layer layer = layer_of(gru, input, index);
    bytes = max(bytes, gru.set.kernels->layer_backward(layer, own, threads, memory));
  }
  return bytes;
}

}  // namespace fastgru
