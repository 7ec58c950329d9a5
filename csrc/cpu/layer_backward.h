// A layer's backward pass: the scan, then the products that make its gate gradients the layer's.
#pragma once

#include "scan_backward.h"

namespace fastgru::FASTGRU_ISA {

// The lines of the live steps as a matrix, by position. `table` receives their offsets if needed.
inline Matrix by_position(const Schedule& schedule, const Lines& lines, Index* table) {
  const Index positions = schedule.start(schedule.steps);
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

// The working memory of `sum_weight_gradients`.
struct GateTables {
  Index* order;
  float* sums;

  GateTables(Arena& memory, Index hidden)
      : order(memory.take<Index>(3 * hidden)), sums(memory.take<float>(3 * hidden)) {}
};

template <class Multiply>
void sum_weight_gradients(const Layer& layer, const Summands& of, const Weights& grads,
                          const GateTables& tables, const Multiply& multiply) {
  const Index hidden = layer.hidden, gates = 3 * hidden;
  float* const hidden_bias = grads.hidden_bias.floats();
  if (of.gates.rows.size == 0) {
    clear(grads.input.first, 0, gates * layer.features);
    clear(grads.hidden.first, 0, gates * hidden);
    if (hidden_bias) clear(grads.input_bias, 0, gates), clear(grads.hidden_bias, 0, gates);
    return;
  }
  const Index together = layer.reset_before ? 2 : 3;
  multiply({.a = of.gates_from(kGradR, together).transposed(),
            .b = of.read,
            .out = rows_of(grads.hidden, {0, together * hidden}),
            .row_sums = hidden_bias});
  if (layer.reset_before)
    multiply({.a = of.gates_from(kGradHiddenN, 1).transposed(),
              .b = of.gated,
              .out = rows_of(grads.hidden, {2 * hidden, gates}),
              .row_sums = hidden_bias ? hidden_bias + 2 * hidden : nullptr});
  multiply({.a = of.gates_from(kGradN, 3).transposed(),
            .b = of.x,
            .out = candidate_first(grads.input, tables.order),
            .row_sums = hidden_bias ? tables.sums : nullptr});
  if (hidden_bias) {
    write(grads.input_bias, 0, tables.sums + hidden, 2 * hidden);
    write(grads.input_bias, 2 * hidden, tables.sums, hidden);
  }
}

// One thread's memory for the weights' gradients of one run of rows after another.
class GroupWorker {
 public:
  GroupWorker(Arena& memory, const Layer& layer, Index rows)
      : layer_(layer),
        rows_(rows),
        most_positions_(rows * layer.schedule.steps),
        offsets_(memory.take<Index>(3 * most_positions_)),
        tables_(memory, layer.hidden),
        packed_(memory.take<float>(kProductFloats)) {}

  void run(Index group, const Index* ranks, const Summands& all, Weights grads) const {
    const Schedule& schedule = layer_.schedule;
    Index *const of_gates = offsets_, *const of_x = of_gates + most_positions_;
    Index *const of_saved = of_x + most_positions_, count = 0;
    for (Index row = group * rows_; row < (group + 1) * rows_; ++row)
      for (Index step = 0; step < schedule.length(ranks[row]); ++step, ++count) {
        const Index position = schedule.start(step) + ranks[row];
        of_gates[count] = all.gates.rows[position];
        of_x[count] = all.x.rows[position];
        of_saved[count] = all.read.rows[position];
      }
    const Summands own = {{all.gates.first, {count, 0, of_gates}},
                          {all.x.first, {count, 0, of_x}},
                          {all.read.first, {count, 0, of_saved}},
                          {all.gated.first, {count, 0, of_saved}}};
    const Index before = group * 3 * layer_.hidden;
    grads.input.first = grads.input.row(before);
    grads.hidden.first = grads.hidden.row(before);
    if (grads.input_bias.data) {
      grads.input_bias = grads.input_bias.from(before);
      grads.hidden_bias = grads.hidden_bias.from(before);
    }
    sum_weight_gradients(layer_, own, grads, tables_,
                         [&](const Product& p) { multiply_alone(p, packed_); });
  }

 private:
  const Layer& layer_;
  const Index rows_, most_positions_;
  Index* const offsets_;
  const GateTables tables_;
  float* const packed_;
};

inline void sum_by_group(const Layer& layer, const Summands& all, const Weights& grads,
                         Index groups, int threads) {
  const Schedule& schedule = layer.schedule;
  const double work = double(all.gates.rows.size + 16 * groups) * 3 * layer.hidden *
                      (layer.features + layer.hidden);
  threads = threads_for(work, kProductWorkPerThread, min(threads, groups));
  Arena measured(nullptr);
  GroupWorker(measured, layer, schedule.batch / groups);
  const Scratch memory(measured.bytes() * threads), ranks(sizeof(Index) * schedule.batch);
  for (Index rank = 0; rank < schedule.batch; ++rank) ranks.as<Index>()[schedule.row(rank)] = rank;
  in_parallel(threads, work, [&](int thread) {
    Arena own(memory.as<char>() + measured.bytes() * thread);
    const GroupWorker worker(own, layer, schedule.batch / groups);
    const Range mine = share(groups, thread, threads);
    for (Index group = mine.begin; group < mine.end; ++group)
      worker.run(group, ranks.as<Index>(), all, grads);
  });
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
inline void layer_backward(const Layer& layer, const Backward& io, int threads) {
  const Schedule& schedule = layer.schedule;
  const Index hidden = layer.hidden, positions = schedule.start(schedule.steps);
  const Partition partition(layer, threads);
  const Workers<BackwardWorker, Backward> workers(
      partition, layer, io, SharedGradients(partition, layer, nullptr).floats());
  workers.run(layer.schedule.steps > 1 || carries_past_first_step(layer, io));
  const SharedGradients shared(partition, layer, workers.shared());

  if (io.grad_x) clear_dead_steps(schedule, io.grad_x, {0, schedule.batch}, {0, layer.features});
  Arena measured(nullptr);
  GateTables(measured, hidden);
  const Scratch memory(measured.bytes() + sizeof(Index) * 2 * positions);
  Arena arena(memory.as<char>());
  const GateTables tables(arena, hidden);
  Index* const offsets = reinterpret_cast<Index*>(memory.as<char>() + arena.bytes());
  const Matrix x = by_position(schedule, layer.x, offsets);
  const Matrix grad_x = by_position(schedule, io.grad_x, offsets + positions);
  const auto multiply = [&](Product&& p) {
    p.paired = layer.dots.bfloat16;
    product(p, threads);
  };

  for (Index direction = 0; direction < layer.directions; ++direction) {
    add_parts(layer, partition, shared, kDecay, direction, io.grad_decay);
    add_parts(layer, partition, shared, kHold, direction, io.grad_hold[direction]);
    const auto saved = [&](Saved plane) {
      return dense(layer.saved_at(direction, plane, 0), positions, hidden);
    };
    const Summands all = {dense(shared.gates(direction, 0), positions, kGateGradients * hidden), x,
                          saved(layer.read_plane()), saved(kSavedHiddenN)};
    const auto add_to_grad_x = [&](const Matrix& gates, const Matrix& weights, bool first) {
      multiply({.a = gates, .b = weights, .out = grad_x, .accumulate = !first});
    };
    const Matrix& w_ih = layer.weights[direction].input;
    if (io.grad_x && positions > kFewRows) {
      add_to_grad_x(all.gates_from(kGradN, 3), candidate_first(w_ih, tables.order), direction == 0);
    } else if (io.grad_x && positions) {  // in two parts: reordered weights would have to be packed
      add_to_grad_x(all.gates_from(kGradR, 2), rows_of(w_ih, {0, 2 * hidden}), direction == 0);
      add_to_grad_x(all.gates_from(kGradN, 1), rows_of(w_ih, {2 * hidden, 3 * hidden}), false);
    }
    const Weights& grads = io.grad_weights[direction];
    if (!grads.input.first.data) continue;
    if (io.groups > 1)
      sum_by_group(layer, all, grads, io.groups, threads);
    else
      sum_weight_gradients(layer, all, grads, tables, multiply);
  }
}

}  // namespace fastgru::FASTGRU_ISA
