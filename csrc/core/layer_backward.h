// A layer's backward pass: the scan, then the products that make its gate gradients the layer's.
#pragma once

#include <initializer_list>

#include "scan_backward.h"

namespace fastgru::FASTGRU_ISA {

// The lines of the live steps as a matrix, by position. `table` receives their offsets if needed.
inline Matrix by_position(const Schedule& schedule, const Lines& lines, Index* table) {
  const Index positions = schedule.positions();
  if (schedule.packed || (!schedule.lengths && lines.outer_step == schedule.batch * lines.row_step))
    return {lines.first, {positions, lines.row_step}};
  for (Index step = 0, position = 0; step < schedule.steps; ++step)
    for (Index rank = 0; rank < schedule.live(step); ++rank)
      table[position++] = lines.offset(step, schedule.row(rank));
  return {lines.first, {positions, 0, table}};
}

// The rows of an input weight or its gradient, in the order n, r, z of the gate gradients.
inline Matrix candidate_first(const Matrix& weights, Index* table) {
  const Index gates = weights.rows.size, hidden = gates / 3;
  for (Index i = 0; i < gates; ++i)
    table[i] = weights.rows[i < hidden ? i + 2 * hidden : i - hidden];
  return {weights.first, {gates, 0, table}};
}

// What the weights' gradients of one direction are sums over. Each has a row for each position.
struct Summands {
  Matrix gates, x, read, gated;  // the last is read only with the reset before the product

  Matrix gates_from(GateGradient first, Index count) const {
    const Index hidden = read.columns();
    return {{gates.first.floats() + first * hidden, Type::float32, {count * hidden, 1}},
            gates.rows};
  }
};

// The products that follow the scan, and their workspace.
class GateProducts {
 public:
  GateProducts(Arena& memory, const Layer& layer, Threads threads, bool paired)
      : layer_(layer),
        paired_(paired),
        gemm_(memory, threads, layer.schedule.positions(), 3 * layer.hidden,
              max(layer.features, layer.hidden)),
        order_(memory.take<Index>(3 * layer.hidden)),
        sums_(memory.take<float>(3 * layer.hidden)) {}

  void input_gradient(const Summands& of, const Matrix& w_ih, const Matrix& out, bool add) const {
    const Index hidden = layer_.hidden;
    if (out.rows.size > kFewRows)
      return multiply({of.gates_from(kGradN, 3), candidate_first(w_ih, order_), out, {}, add});
    // In two parts, since reordered weights would have to be packed.
    multiply({of.gates_from(kGradR, 2), rows_of(w_ih, {0, 2 * hidden}), out, {}, add});
    multiply({of.gates_from(kGradN, 1), rows_of(w_ih, {2 * hidden, 3 * hidden}), out, {}, true});
  }

  void weight_gradients(const Summands& of, const Weights& grads) const {
    const Index hidden = layer_.hidden, gates = 3 * hidden;
    float* const hidden_bias = grads.hidden.bias.floats();
    if (of.gates.rows.size == 0) {
      for (const Linear* grad : {&grads.input, &grads.hidden}) {
        clear(grad->weight.first, 0, gates * grad->weight.columns());
        if (hidden_bias) clear(grad->bias, 0, gates);
      }
      return;
    }
    const Index together = layer_.reset_before ? 2 : 3;
    multiply({.a = of.gates_from(kGradR, together).transposed(),
              .b = of.read,
              .out = rows_of(grads.hidden.weight, {0, together * hidden}),
              .row_sums = hidden_bias});
    if (layer_.reset_before)
      multiply({.a = of.gates_from(kGradHiddenN, 1).transposed(),
                .b = of.gated,
                .out = rows_of(grads.hidden.weight, {2 * hidden, gates}),
                .row_sums = hidden_bias ? hidden_bias + 2 * hidden : nullptr});
    multiply({.a = of.gates_from(kGradN, 3).transposed(),
              .b = of.x,
              .out = candidate_first(grads.input.weight, order_),
              .row_sums = hidden_bias ? sums_ : nullptr});
    if (!hidden_bias) return;
    write(grads.input.bias, 0, sums_ + hidden, 2 * hidden);
    write(grads.input.bias, 2 * hidden, sums_, hidden);
  }

 private:
  void multiply(Product&& p) const {
    p.paired = paired_;
    gemm_(p);
  }

  const Layer& layer_;
  const bool paired_;
  const Gemm gemm_;
  Index* const order_;
  float* const sums_;
};

// The weights' gradients for each of several equal runs of rows. Each thread takes whole groups,
// and reaches a group's positions through tables. Returns how much of `memory` is in use.
inline Index sum_by_group(Arena memory, const Layer& layer, Index groups, Threads threads,
                          const Summands& all, const Weights& grads) {
  const Schedule& schedule = layer.schedule;
  const Index rows = schedule.batch / groups, most = rows * schedule.steps,
              gates = 3 * layer.hidden;
  const double work =
      (schedule.positions() + 16.0 * groups) * gates * (layer.features + layer.hidden);
  threads = threads.at_most(groups).for_work(work, kProductWorkPerThread);
  Index* const ranks = memory.take<Index>(schedule.batch);
  Index* const tables = memory.take<Index>(threads.count * 3 * most);
  const Slices slices(memory, threads.count,
                      [&](Arena& own) { GateProducts(own, layer, {}, false); });
  if (memory.only_measures()) return memory.bytes();

  for (Index rank = 0; rank < schedule.batch; ++rank) ranks[schedule.row(rank)] = rank;
  in_parallel(threads, work, [&](int part) {
    Arena own_memory(slices[part]);
    const GateProducts products(own_memory, layer, {}, false);
    Index *const of_gates = tables + part * 3 * most, *const of_x = of_gates + most,
                 *const of_saved = of_x + most;
    const Range mine = share(groups, part, threads.count);
    for (Index group = mine.begin; group < mine.end; ++group) {
      Index count = 0;
      for (Index row = group * rows; row < (group + 1) * rows; ++row)
        for (Index step = 0; step < schedule.length(ranks[row]); ++step, ++count) {
          const Index position = schedule.start(step) + ranks[row];
          of_gates[count] = all.gates.rows[position];
          of_x[count] = all.x.rows[position];
          of_saved[count] = all.read.rows[position];
        }
      Weights own = grads;
      for (Linear* grad : {&own.input, &own.hidden}) {
        grad->weight.first = grad->weight.row(group * gates);
        if (grad->bias.data) grad->bias = grad->bias.from(group * gates);
      }
      products.weight_gradients({{all.gates.first, {count, 0, of_gates}},
                                 {all.x.first, {count, 0, of_x}},
                                 {all.read.first, {count, 0, of_saved}},
                                 {all.gated.first, {count, 0, of_saved}}},
                                own);
    }
  });
  return memory.bytes();
}

// Adds the members' parts, in their order, to the gradient of a factor with one value a row.
inline void add_parts(const Layer& layer, const Partition& partition, const SharedGradients& shared,
                      Factor factor, Index direction, const Lines& grad) {
  if (!grad || grad.first.axis.size == layer.hidden) return;
  const Schedule& schedule = layer.schedule;
  for (Index step = 0; step < schedule.steps; ++step)
    for (Index rank = 0; rank < schedule.live(step); ++rank) {
      const float* const parts = shared.parts(factor, direction, schedule.start(step) + rank);
      float& sum = *grad.at(step, schedule.row(rank)).floats();
      for (Index member = 0; member < partition.members; ++member) sum += parts[member];
    }
}

// grad_x may lie where grad_output does, which the scan has finished with by then.
inline Index layer_backward(const Layer& layer, const Backward& io, Threads threads, Arena memory) {
  const Schedule& schedule = layer.schedule;
  const Index hidden = layer.hidden, positions = schedule.positions();
  const Partition partition(layer, threads);
  const SharedGradients shared(memory, partition, layer);
  const bool has_barriers = schedule.steps > 1 || carries_past_first_step(layer, io);
  run_scan<BackwardWorker>(memory, partition, layer, io, shared, has_barriers);
  const GateProducts products(memory, layer, threads, layer.paired());
  Index* const offsets = memory.take<Index>(2 * positions);
  if (memory.only_measures())
    return io.groups > 1 ? sum_by_group(memory, layer, io.groups, threads, {}, {}) : memory.bytes();

  if (io.grad_x) clear_dead_steps(schedule, io.grad_x, {0, schedule.batch}, {0, layer.features});
  const Matrix x = by_position(schedule, layer.x, offsets);
  const Matrix grad_x = by_position(schedule, io.grad_x, offsets + positions);
  for (Index direction = 0; direction < layer.directions; ++direction) {
    add_parts(layer, partition, shared, kDecay, direction, io.grad_decay);
    add_parts(layer, partition, shared, kHold, direction, io.grad_hold[direction]);
    const auto saved = [&](Saved plane) {
      return dense(layer.saved_at(direction, plane, 0), positions, hidden);
    };
    const Summands all = {dense(shared.gates(direction, 0), positions, kGateGradients * hidden), x,
                          saved(layer.read_plane()), saved(kSavedHiddenN)};
    if (io.grad_x && positions)
      products.input_gradient(all, layer.weights[direction].input.weight, grad_x, direction > 0);
    if (io.grad_weights && io.groups > 1)
      sum_by_group(memory, layer, io.groups, threads, all, io.grad_weights[direction]);
    else if (io.grad_weights)
      products.weight_gradients(all, io.grad_weights[direction]);
  }
  return memory.bytes();
}

}  // namespace fastgru::FASTGRU_ISA
