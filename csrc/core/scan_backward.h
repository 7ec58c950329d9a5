// The backward scan, which leaves the gradients of every position's gates.
#pragma once

#include "scan_forward.h"

namespace fastgru::FASTGRU_ISA {

// A position's gate gradients, `hidden` of each. In this order those of the input's three sums
// are neighbours, and so are those of the state's.
enum GateGradient { kGradN, kGradR, kGradZ, kGradHiddenN, kGateGradients };
enum Factor { kDecay, kHold, kFactors };

// The memory that a layer's workers share: the gate gradients and then, for factors with one value
// a row, each member's part of their gradients.
class SharedGradients {
 public:
  SharedGradients(Arena& memory, const Partition& partition, const Layer& layer)
      : positions_(layer.schedule.positions()),
        stride_(kGateGradients * layer.hidden),
        members_(partition.members),
        gates_(memory.take<float>(layer.directions * positions_ * stride_)),
        parts_(memory.take<float>(
            layer.plain() ? 0 : layer.directions * positions_ * kFactors * members_)) {}

  float* gates(Index direction, Index position) const {
    return gates_ + (direction * positions_ + position) * stride_;
  }
  float* parts(Factor factor, Index direction, Index position) const {
    return parts_ + ((direction * positions_ + position) * kFactors + factor) * members_;
  }

 private:
  const Index positions_, stride_, members_;
  float *const gates_, *const parts_;
};

// Takes the gradient of one row's factor, a vector of units at a time.
class FactorGradient {
 public:
  FASTGRU_INLINE FactorGradient(const Line& line, Index hidden)
      : each_(line.axis.size == hidden ? line.floats() : nullptr), summed_(line.data && !each_) {}

  FASTGRU_INLINE void add(Index unit, Floats grad, Index count) {
    if (each_) store(each_ + unit, load(each_ + unit, count) + grad, count);
    total_ += grad;
  }
  FASTGRU_INLINE void finish(float* part) const {
    if (summed_) *part = fold(total_, [](Floats a, Floats b) INLINE_LAMBDA { return a + b; });
  }

 private:
  float* const each_;
  const bool summed_;
  Floats total_ = {};
};

// Whether anything needs the gradient of the state from which the first step starts.
inline bool carries_past_first_step(const Layer& layer, const Backward& io) {
  return io.grad_h0 || io.grad_decay || layer.reset_before;
}

// One part of the backward scan: a range of hidden units.
class BackwardWorker {
 public:
  BackwardWorker(Arena& memory, const Partition& partition, int part, const Layer& layer,
                 const Backward& io, const SharedGradients& shared)
      : layer_(layer),
        schedule_(layer.schedule),
        io_(io),
        member_(part % partition.members),
        units_(partition.units(part)),
        pitch_(round_up(partition.most_units, kLanes)),
        plane_(layer.plane_floats()),
        shared_(shared),
        paired_(layer.paired()),
        paired_rows_(memory, paired_ ? partition.slice_rows : 0, 3 * layer.hidden),
        packed_(memory.take<float>(3 * words(layer.hidden, paired_) *
                                   round_up(partition.most_units, kPanelWidth))),
        carried_(memory.take<float>(partition.slice_rows * pitch_)),
        grad_read_(layer.reset_before || layer.recurrent_mask
                       ? memory.take<float>(partition.slice_rows * pitch_)
                       : nullptr),
        pointers_(memory.take<const float*>(partition.slice_rows)) {}

  // One task. each(phase) calls phase(worker) for the workers that this thread has claimed.
  template <class Each>
  static void scan(const Layer& layer, const Backward& io, Index direction, Range ranks,
                   Claim& claim, const Each& each) {
    const Index steps = layer.schedule.length(ranks.begin);
    const bool plain = layer.plain() && !layer.dropout_mask;
    each([&](BackwardWorker& worker) { worker.start(direction, ranks); });
    for (Index left = steps; left > 0; --left) {
      const Index step = direction ? steps - left : left - 1;
      const Index live = live_rows(layer.schedule, step, ranks);
      each([&](BackwardWorker& worker) INLINE_LAMBDA {
        plain ? worker.differentiate_gates<true>(step, live)
              : worker.differentiate_gates<false>(step, live);
      });
      if (left == 1 && !carries_past_first_step(layer, io)) break;
      claim.barrier();
      if (layer.reset_before) {
        each([&](BackwardWorker& worker) { worker.carry_candidate(step, live); });
        claim.barrier();
      }
      each([&](BackwardWorker& worker) INLINE_LAMBDA { worker.carry(step, live); });
    }
    each([&](BackwardWorker& worker) { worker.finish(); });
  }

 private:
  void start(Index direction, Range ranks) {
    direction_ = direction;
    ranks_ = ranks;
    for (Index i = 0; i < ranks.size(); ++i) {
      clear({carried_}, i * pitch_, pitch_);
      if (io_.grad_h_n)
        read(carried_ + i * pitch_, io_.grad_h_n.at(direction, row(i)), units_.begin,
             units_.size());
    }
  }

  void finish() const {
    for (Index i = 0; i < ranks_.size() && io_.grad_h0; ++i)
      write(io_.grad_h0.at(direction_, row(i)), units_.begin, carried_ + i * pitch_, units_.size());
  }

  Index row(Index i) const { return schedule_.row(ranks_.begin + i); }
  Index position(Index step, Index i) const { return schedule_.start(step) + ranks_.begin + i; }
  const float* saved_at(Saved plane, Index step, Index i) const {
    return layer_.saved_at(direction_, plane, position(step, i)) + units_.begin;
  }

  // Leaves in `carried_` what reaches the step's state without passing a product.
  template <bool plain>
  void differentiate_gates(Index step, Index live) {
    const Index hidden = layer_.hidden, plane = plane_, first = units_.begin;
    const Index column = direction_ * hidden + first;
    const bool relu = !plain && layer_.relu, reset_before = !plain && layer_.reset_before;
    const Lines grad_output = io_.grad_output;
    const bool dropped = !plain && grad_output && layer_.dropout_mask;
    const float* saved = saved_at(kSavedR, step, 0);
    float* out = shared_.gates(direction_, position(step, 0)) + first;
    for (Index i = 0; i < live; ++i, saved += hidden, out += kGateGradients * hidden) {
      const auto of_variant = [&](const Lines& lines) INLINE_LAMBDA {
        return plain ? Line{} : lines.at_if_present(step, row(i));
      };
      float* const carried = carried_ + i * pitch_;
      const Line incoming = grad_output.at_if_present(step, row(i));
      const Line mask = dropped ? layer_.dropout_mask.at(step, row(i)) : Line{};
      const Line decay = of_variant(layer_.decay), hold = of_variant(layer_.hold[direction_]);
      FactorGradient grad_hold(of_variant(io_.grad_hold[direction_]), hidden);
      for_vectors(units_.size(), [&](Index u, Index count) INLINE_LAMBDA {
        const auto from = [&](Saved part)
                              INLINE_LAMBDA { return load(saved + part * plane + u, count); };
        Floats grad = load(carried + u), state = from(kSavedState), held = {};
        if (incoming.data) {
          const Floats given = load(incoming, column + u, count);
          grad += dropped ? given * load(mask, column + u, count) : given;
        }
        const Gates<Floats> gates = {from(kSavedR), from(kSavedZ), from(kSavedN),
                                     from(kSavedHiddenN)};
        if (decay.data) state *= load(decay, first + u, count);
        if (hold.data) {
          const auto parts = hold_gradients(gates, state, load(hold, first + u, count), grad);
          grad_hold.add(first + u, parts.hold, count);
          grad = parts.next, held = parts.state;
        }
        const Gates<Floats> grads = gate_gradients(gates, state, grad, relu);
        store(out + kGradN * hidden + u, grads.n, count);
        if (!reset_before) store(out + kGradR * hidden + u, grads.r, count);
        store(out + kGradZ * hidden + u, grads.z, count);
        store(out + kGradHiddenN * hidden + u, reset_before ? grads.n : grads.hidden_n, count);
        store(carried + u, plain ? grad * gates.z : grad * gates.z + held);
      });
      if (hold.data)
        grad_hold.finish(shared_.parts(kHold, direction_, position(step, i)) + member_);
    }
  }

  // Takes the gradients of the state's three sums back to the previous step's state.
  void carry(Index step, Index live) {
    multiply(step, live, {0, layer_.reset_before ? 2 : 3}, grad_read_ ? grad_read_ : carried_,
             layer_.reset_before || !grad_read_);
    if (grad_read_ || layer_.decay)
      for (Index i = 0; i < live; ++i) differentiate_scaling(step, i);
    if (schedule_.resets)
      for (Index i = 0; i < live; ++i)
        if (schedule_.is_reset(step, ranks_.begin + i)) clear({carried_}, i * pitch_, pitch_);
  }

  __attribute__((noinline)) void carry_candidate(Index step, Index live) {
    multiply(step, live, {2, 3}, grad_read_, false);
    for (Index i = 0; i < live; ++i) differentiate_reset(step, i);
  }

  // Turns the gradient of `r * read` into those of its factors.
  void differentiate_reset(Index step, Index i) {
    const float* const r = saved_at(kSavedR, step, i);
    const float* const read = saved_at(layer_.read_plane(), step, i);
    float* const grad_read = grad_read_ + i * pitch_;
    float* const out =
        shared_.gates(direction_, position(step, i)) + kGradR * layer_.hidden + units_.begin;
    for_vectors(units_.size(), [&](Index u, Index count) INLINE_LAMBDA {
      const Floats grad = load(grad_read + u), gate = load(r + u, count);
      store(out + u, reset_before_gradient(gate, load(read + u, count), grad), count);
      store(grad_read + u, grad * gate);
    });
  }

  // Goes back through the recurrent mask and the decay.
  void differentiate_scaling(Index step, Index i) {
    const Index first = units_.begin;
    const Line mask = layer_.recurrent_mask.at_if_present(direction_, row(i));
    const Line decay = layer_.decay.at_if_present(step, row(i));
    FactorGradient grad_decay(io_.grad_decay.at_if_present(step, row(i)), layer_.hidden);
    const float* const undecayed = saved_at(kSavedState, step, i);
    const float* const grad_read = grad_read_ ? grad_read_ + i * pitch_ : nullptr;
    float* const carried = carried_ + i * pitch_;
    for_vectors(units_.size(), [&](Index u, Index count) INLINE_LAMBDA {
      Floats grad = load(carried + u);
      if (grad_read)
        grad += load(grad_read + u) * (mask.data ? load(mask, first + u, count) : splat(1));
      if (decay.data) {
        const auto parts =
            decay_gradients(load(undecayed + u, count), load(decay, first + u, count), grad);
        grad_decay.add(first + u, parts.decay, count);
        grad = parts.undecayed;
      }
      store(carried + u, grad);
    });
    grad_decay.finish(shared_.parts(kDecay, direction_, position(step, i)) + member_);
  }

  // The hidden weights in one block or, with the reset before the product, the candidate's apart.
  __attribute__((noinline)) void pack() {
    const Index hidden = layer_.hidden, width = units_.size();
    const Index together = layer_.reset_before ? 2 * hidden : 3 * hidden;
    const Index rows = schedule_.positions();
    const Matrix& weights = layer_.weights[direction_].hidden.weight;
    panels_ = Panels(weights, 0, together, units_.begin, width, rows, packed_, paired_);
    if (layer_.reset_before)
      candidate_panels_ =
          Panels(weights, together, hidden, units_.begin, width, rows,
                 packed_ + words(together, paired_) * round_up(width, kPanelWidth), paired_);
    packed_direction_ = direction_;
  }

  // Multiplies all members' gradients of some of the state's sums by their weights.
  FASTGRU_INLINE void multiply(Index step, Index live, Range gates, float* out, bool accumulate) {
    if (packed_direction_ != direction_) pack();
    const Index hidden = layer_.hidden, width = units_.size();
    const float* const first =
        shared_.gates(direction_, position(step, 0)) + (kGradR + gates.begin) * hidden;
    for (Index i = 0; i < live; ++i) pointers_[i] = first + i * kGateGradients * hidden;
    const Index depth = gates.size() * hidden;
    const float* const* const rows =
        paired_ ? paired_rows_.to_pairs(pointers_, live, depth) : pointers_;
    const Panels& panels = gates.begin ? candidate_panels_ : panels_;
    const Index count = ceil_div(width, kPanelWidth);
    for (Index i = 0; i < count; ++i) {
      const Index unit = (backwards_ ? count - 1 - i : i) * kPanelWidth;
      multiply_columns({.rows = rows,
                        .count = live,
                        .panel = panels.at(unit),
                        .depth = words(depth, paired_),
                        .paired = paired_,
                        .out = out + unit,
                        .out_rows = {live, pitch_},
                        .accumulate = accumulate},
                       round_up(min(kPanelWidth, width - unit), kLanes));
    }
    if (!gates.begin) backwards_ = !backwards_;  // start on the weights that are still in the cache
  }

  const Layer& layer_;
  const Schedule schedule_;
  const Backward& io_;
  const Index member_;
  const Range units_;
  const Index pitch_, plane_;
  const SharedGradients shared_;
  const bool paired_;
  const RoundedRows paired_rows_;
  float* const packed_;
  // Rows of this member's units: the gradient of the state and, where that is not the same thing,
  // of what the products read.
  float *const carried_, *const grad_read_;
  const float** const pointers_;
  Panels panels_, candidate_panels_;
  Index packed_direction_ = -1, direction_ = 0;
  Range ranks_ = {};
  bool backwards_ = false;
};

}  // namespace fastgru::FASTGRU_ISA
