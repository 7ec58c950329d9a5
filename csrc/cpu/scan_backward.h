// The backward scan, and the products that turn its gate gradients into the layer's.
#pragma once

#include "scan_forward.h"

namespace fastgru::FASTGRU_ISA {

// A position's gate gradients, `hidden` of each. In this order those of the input's three sums
// are neighbours, and so are those of the state's.
enum GateGradient { kGradN, kGradR, kGradZ, kGradHiddenN, kGateGradients };

class BackwardWorker {
 public:
  BackwardWorker(const Team& team, int thread, Carver& memory, Barrier* barrier, const Layer& layer,
                 const Backward& io, float* gate_gradients)
      : layer_(layer),
        schedule_(layer.schedule),
        io_(io),
        members_(team.members),
        barrier_(barrier),
        units_(team.units(thread)),
        pitch_(round_up(team.most_units, kLanes)),
        gate_gradients_(gate_gradients),
        packed_(memory.take<float>(3 * layer.hidden * round_up(team.most_units, kPanelWidth))),
        carried_(memory.take<float>(team.slice_rows * pitch_)),
        pointers_(memory.take<const float*>(team.slice_rows)) {}

  void run(Index direction, Range ranks) {
    const Index width = units_.size(), steps = schedule_.length(ranks.begin);
    for (Index i = 0; i < ranks.size(); ++i) {
      clear({carried_}, i * pitch_, pitch_);
      if (io_.grad_h_n.first.data)
        read(carried_ + i * pitch_, io_.grad_h_n.at(direction, schedule_.row(ranks.begin + i)),
             units_.begin, width);
    }
    const bool wants_h0 = io_.grad_h0.first.data;
    for (Index left = steps; left > 0; --left) {
      const Index step = direction ? steps - left : left - 1;
      const Index live = live_rows(schedule_, step, ranks);
      differentiate_gates(direction, step, ranks.begin, live);
      if (left == 1 && !wants_h0) break;
      if (members_ > 1) barrier_->wait(members_);
      carry(direction, live);
      if (schedule_.resets)
        for (Index i = 0; i < live; ++i)
          if (schedule_.is_reset(step, ranks.begin + i)) clear({carried_}, i * pitch_, pitch_);
    }
    for (Index i = 0; i < ranks.size() && wants_h0; ++i)
      write(io_.grad_h0.at(direction, schedule_.row(ranks.begin + i)), units_.begin,
            carried_ + i * pitch_, width);
  }

 private:
  void differentiate_gates(Index direction, Index step, Index first_rank, Index live) {
    const Index hidden = layer_.hidden, width = units_.size(), plane = layer_.capacity * hidden;
    const Index position = schedule_.start(step) + first_rank;
    const Index positions = schedule_.start(schedule_.steps);
    const Index column = direction * hidden + units_.begin;
    const Lines grad_output = io_.grad_output;
    const float* saved = layer_.saved_at(direction, kSavedR, position) + units_.begin;
    float* out = gate_gradients_ + (direction * positions + position) * kGateGradients * hidden +
                 units_.begin;
    for (Index i = 0; i < live; ++i, saved += hidden, out += kGateGradients * hidden) {
      pointers_[i] = out - units_.begin + kGradR * hidden;
      float* const carried = carried_ + i * pitch_;
      const Line incoming =
          grad_output.first.data ? grad_output.at(step, schedule_.row(first_rank + i)) : Line{};
      const auto one = [&](Index u, Index count) INLINE_LAMBDA {
        const auto from = [&](Saved part)
                              INLINE_LAMBDA { return load(saved + part * plane + u, count); };
        Floats grad = load(carried + u);
        if (incoming.data) grad += load(incoming, column + u, count);
        const Gates<Floats> gates = {from(kSavedR), from(kSavedZ), from(kSavedN),
                                     from(kSavedHiddenN)};
        const Gates<Floats> grads = gate_gradients(gates, from(kSavedState), grad);
        store(out + kGradN * hidden + u, grads.n, count);
        store(out + kGradR * hidden + u, grads.r, count);
        store(out + kGradZ * hidden + u, grads.z, count);
        store(out + kGradHiddenN * hidden + u, grads.hidden_n, count);
        store(carried + u, grad * gates.z);
      };
      Index u = 0;
      for (; u + kLanes <= width; u += kLanes) one(u, kLanes);
      if (u < width) one(u, width - u);
    }
  }

  // Adds the gradients of the state's three sums, times the weights, to the carried gradient.
  void carry(Index direction, Index live) {
    const Index depth = 3 * layer_.hidden, width = units_.size();
    if (packed_direction_ != direction)
      panels_ = Panels(layer_.weights[direction].hidden, 0, depth, units_.begin, width,
                       schedule_.start(schedule_.steps), packed_);
    packed_direction_ = direction;
    const Index panels = ceil_div(width, kPanelWidth);
    for (Index i = 0; i < panels; ++i) {
      const Index unit = (backwards_ ? panels - 1 - i : i) * kPanelWidth;
      multiply_columns({.rows = pointers_,
                        .count = live,
                        .panel = panels_.at(unit),
                        .depth = depth,
                        .out = carried_ + unit,
                        .out_rows = {live, pitch_},
                        .accumulate = true},
                       round_up(min(kPanelWidth, width - unit), kLanes));
    }
    backwards_ = !backwards_;  // start on the weights that are still in the cache
  }

  const Layer& layer_;
  const Schedule schedule_;
  const Backward& io_;
  const Index members_;
  Barrier* const barrier_;
  const Range units_;
  const Index pitch_;
  float *const gate_gradients_, *const packed_, *const carried_;
  const float** const pointers_;
  Panels panels_;
  Index packed_direction_ = -1;
  bool backwards_ = false;
};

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

inline void clear(const Weights& grads) {
  const Index gates = grads.input.rows.size;
  clear(grads.input.first, 0, gates * grads.input.columns());
  clear(grads.hidden.first, 0, gates * grads.hidden.columns());
  if (grads.input_bias.data) clear(grads.input_bias, 0, gates), clear(grads.hidden_bias, 0, gates);
}

inline void scan_backward(const Layer& layer, const Backward& io, int threads) {
  const Schedule& schedule = layer.schedule;
  const Index hidden = layer.hidden, positions = schedule.start(schedule.steps);
  const Index pitch = kGateGradients * hidden;
  const Team team(layer, threads);
  const Workers<BackwardWorker, Backward> workers(team, layer, io,
                                                  layer.directions * positions * pitch);
  workers.run();
  float* const gate_gradients = workers.shared();

  const bool wants_x = io.grad_x.first.data, wants_weights = io.grad_weights[0].input.first.data;
  if (wants_x) clear_dead_steps(schedule, io.grad_x, {0, schedule.batch}, {0, layer.features});
  const Scratch tables(sizeof(Index) * (2 * positions + 3 * hidden) + sizeof(float) * 3 * hidden);
  Index* const gate_table = tables.as<Index>() + 2 * positions;
  float* const input_sums = reinterpret_cast<float*>(gate_table + 3 * hidden);
  const Matrix x = by_position(schedule, layer.x, tables.as<Index>());
  const Matrix grad_x = by_position(schedule, io.grad_x, tables.as<Index>() + positions);

  for (Index direction = 0; direction < layer.directions; ++direction) {
    const Weights& grads = io.grad_weights[direction];
    if (positions == 0) {
      if (wants_weights) clear(grads);
      continue;
    }
    const auto gates_from = [&](GateGradient first, Index count = 3) {
      float* data = gate_gradients + direction * positions * pitch + first * hidden;
      return Matrix{{data, Type::float32, {count * hidden, 1}}, {positions, pitch}};
    };
    const auto add_to_grad_x = [&](const Matrix& gates, const Matrix& weights, bool first) {
      product({.a = gates, .b = weights, .out = grad_x, .accumulate = !first}, threads);
    };
    const Matrix& w_ih = layer.weights[direction].input;
    if (wants_x && positions > kFewRows) {
      add_to_grad_x(gates_from(kGradN), candidate_first(w_ih, gate_table), direction == 0);
    } else if (wants_x) {  // in two parts, since reordered weights would have to be packed
      add_to_grad_x(gates_from(kGradR, 2), {w_ih.first, {2 * hidden, w_ih.rows.step}},
                    direction == 0);
      add_to_grad_x(gates_from(kGradN, 1), {w_ih.row(2 * hidden), {hidden, w_ih.rows.step}}, false);
    }
    if (!wants_weights) continue;
    product({.a = gates_from(kGradR).transposed(),
             .b = dense(layer.saved_at(direction, kSavedState, 0), positions, hidden),
             .out = grads.hidden,
             .row_sums = grads.hidden_bias.floats()},
            threads);
    product({.a = gates_from(kGradN).transposed(),
             .b = x,
             .out = candidate_first(grads.input, gate_table),
             .row_sums = grads.input_bias.data ? input_sums : nullptr},
            threads);
    if (grads.input_bias.data) {
      write(grads.input_bias, 0, input_sums + hidden, 2 * hidden);
      write(grads.input_bias, 2 * hidden, input_sums, hidden);
    }
  }
}

}  // namespace fastgru::FASTGRU_ISA
