// The forward scan.
#pragma once

#include "activations.h"
#include "projector.h"

namespace fastgru::FASTGRU_ISA {

// Zeroes the steps that lie past a row's end, in the given columns of padded lines.
inline void clear_dead_steps(const Schedule& schedule, const Lines& lines, Range ranks,
                             Range columns) {
  if (schedule.packed) return;
  for (Index rank = ranks.end - 1; rank >= ranks.begin && schedule.length(rank) < schedule.steps;
       --rank)
    for (Index step = schedule.length(rank); step < schedule.steps; ++step)
      clear(lines.at(step, schedule.row(rank)), columns.begin, columns.size());
}

// Whether the first step multiplies h0 where it lies, which needs no barrier.
inline bool reads_h0_in_place(const Layer& layer, const Forward& io) {
  return layer.plain() && io.h0 && io.h0.first.plain() && !layer.schedule.resets;
}

FASTGRU_INLINE void save_gates(float* saved, Index plane, const Gates<Floats>& gates, Index count) {
  store(saved + kSavedR * plane, gates.r, count);
  store(saved + kSavedZ * plane, gates.z, count);
  store(saved + kSavedN * plane, gates.n, count);
  store(saved + kSavedHiddenN * plane, gates.hidden_n, count);
}

// One part of the forward scan: a range of hidden units.
class ForwardWorker {
 public:
  // `exchange` holds two copies of each group's whole state, if its members have to share one.
  ForwardWorker(Arena& memory, const Partition& partition, int part, const Layer& layer,
                const Forward& io, float* exchange)
      : layer_(layer),
        schedule_(layer.schedule),
        io_(io),
        plain_(layer.plain()),
        members_(partition.members),
        units_(partition.units(part)),
        slice_floats_(partition.slice_rows * layer.hidden),
        plane_floats_(layer.plane_floats()),
        chunk_rows_(chunk_rows(partition, layer)),
        input_(memory, layer, &Weights::input, layer.features, units_,
               usage(partition, chunk_rows_ / partition.slice_rows), false),
        hidden_(memory, layer, &Weights::hidden, layer.hidden, units_, usage(partition, 1),
                layer.reset_before),
        state_(take_rows(partition, memory, true)),
        read_(layer.scales_state() ? take_rows(partition, memory, true) : state_),
        gated_(take_rows(partition, memory, layer.reset_before)),
        hold_(take_rows(partition, memory, bool(layer.hold[0]))),
        staged_(memory.take<float>(layer.x.first.plain() ? 0 : chunk_rows_ * layer.features)),
        pointers_(memory.take<const float*>(chunk_rows_)),
        exchange_(exchange && members_ > 1 ? exchange + part / members_ * 2 * slice_floats_
                                           : nullptr) {}

  // One task. each(phase) calls phase(worker) for the workers that this thread has claimed.
  template <class Each>
  static void scan(const Layer& layer, const Forward& io, Index direction, Range ranks,
                   Claim& claim, const Each& each) {
    const Index steps = layer.schedule.length(ranks.begin);
    const bool reads_h0 = reads_h0_in_place(layer, io), reset_before = layer.reset_before;
    each([&](ForwardWorker& worker) { worker.start(direction, ranks); });
    for (Index done = 0; done < steps; ++done) {
      const Index step = direction ? steps - 1 - done : done;
      const Index live = live_rows(layer.schedule, step, ranks);
      const bool is_h0 = reads_h0 && done == 0;
      each([&](ForwardWorker& worker)
               INLINE_LAMBDA { worker.begin_step(done, step, live, is_h0); });
      if (!is_h0) claim.barrier();
      if (reset_before) {
        each([&](ForwardWorker& worker) { worker.apply_reset_gate(live); });
        claim.barrier();
      }
      each([&](ForwardWorker& worker) INLINE_LAMBDA { worker.end_step(step, live); });
    }
    each([&](ForwardWorker& worker) { worker.finish(); });
  }

 private:
  void start(Index direction, Range ranks) {
    input_.use(direction);
    hidden_.use(direction);
    direction_ = direction;
    ranks_ = ranks;
    steps_ = schedule_.length(ranks.begin);
    chunk_end_ = 0;
    const Index width = units_.size();
    for (Index i = 0; i < ranks.size(); ++i) {
      if (io_.h0)
        read(state_ + i * width, io_.h0.at(direction, row(i)), units_.begin, width);
      else
        clear({state_}, i * width, width);
    }
  }

  void finish() const {
    const Index column = direction_ * layer_.hidden, width = units_.size();
    clear_dead_steps(schedule_, io_.output, ranks_, {column + units_.begin, column + units_.end});
    for (Index i = 0; i < ranks_.size() && io_.h_n; ++i)
      write(io_.h_n.at(direction_, row(i)), units_.begin, state_ + i * width, width);
  }

  // The input is projected some steps at a time: enough rows to repay reading the weights, and no
  // more, so that the sums are still in cache when their step comes.
  static Index chunk_rows(const Partition& partition, const Layer& layer) {
    const Index wanted = min(256, max(layer.features, 1024 / layer.hidden));
    return min(layer.schedule.steps, ceil_div(wanted, partition.slice_rows)) * partition.slice_rows;
  }

  static float* take_rows(const Partition& partition, Arena& memory, bool needed) {
    return needed ? memory.take<float>(partition.slice_rows * partition.most_units + kLanes)
                  : nullptr;
  }

  Usage usage(const Partition& partition, Index steps_a_call) const {
    const Index tasks =
        ceil_div(partition.slices * layer_.directions, max(partition.groups, layer_.directions));
    return {.most_units = partition.most_units,
            .most_rows = steps_a_call * partition.slice_rows,
            .calls = tasks * ceil_div(schedule_.steps, steps_a_call),
            .rows = tasks * schedule_.steps * partition.slice_rows};
  }

  Index row(Index i) const { return schedule_.row(ranks_.begin + i); }

  // Multiplies the input of the next steps by W_ih.
  void project_chunk(Index done) {
    const Lines x = layer_.x;
    Index count = 0;
    for (; done < steps_; ++done) {
      const Index step = direction_ ? steps_ - 1 - done : done;
      const Index live = live_rows(schedule_, step, ranks_);
      if (count + live > chunk_rows_) break;
      for (Index i = 0; i < live; ++i, ++count) {
        const Line line = x.at(step, row(i));
        if (!line.plain()) read(staged_ + count * layer_.features, line, 0, layer_.features);
        pointers_[count] = line.plain() ? line.floats() : staged_ + count * layer_.features;
      }
    }
    input_(pointers_, count);
    chunk_end_ = done;
    chunk_row_ = 0;
  }

  // Makes this member's units part of what the next product with W_hh reads. The two shared copies
  // take turns, so that a member who is ahead does not overwrite what another still reads.
  FASTGRU_INLINE void publish(const float* own, Index live) {
    const Index width = units_.size(), hidden = layer_.hidden;
    const float* whole = own;
    if (members_ > 1) {
      float* const shared = exchange_ + (turn_ ^= 1) * slice_floats_;
      for (Index i = 0; i < live; ++i)
        write({shared + i * hidden}, units_.begin, own + i * width, width);
      whole = shared;
    }
    for (Index i = 0; i < live; ++i) pointers_[i] = whole + i * hidden;
  }

  float* saved_at(Index step, Index i) const {
    if (!layer_.saved) return nullptr;
    return layer_.saved_at(direction_, 0, schedule_.start(step) + ranks_.begin + i) + units_.begin;
  }

  // Applies the resets and the options to the state, and publishes it.
  FASTGRU_INLINE void begin_step(Index done, Index step, Index live, bool is_h0) {
    const Index width = units_.size();
    if (done == chunk_end_) project_chunk(done);
    if (schedule_.resets)
      for (Index i = 0; i < live; ++i)
        if (schedule_.is_reset(step, ranks_.begin + i)) clear({state_}, i * width, width);
    if (!plain_) apply_options(step, live);
    if (!is_h0) return publish(read_, live);
    for (Index i = 0; i < live; ++i) pointers_[i] = io_.h0.at(direction_, row(i)).floats();
  }

  // Multiplies by W_hh, computes the gates and the new state, and writes the output.
  FASTGRU_INLINE void end_step(Index step, Index live) {
    const Index width = units_.size();
    hidden_(pointers_, live, /*second=*/gated_);

    // With all units in one thread the rows follow each other, so a vector runs on across the
    // batch and is full however small the hidden size.
    const Index runs = members_ == 1 ? 1 : live, length = members_ == 1 ? live * width : width;
    for (Index i = 0; i < runs; ++i) {
      const Index input_at = (chunk_row_ + i) * width;
      if (!plain_)
        update<false, false>(input_at, i * width, length, saved_at(step, i));
      else if (layer_.saved)
        update<true, true>(input_at, i * width, length, saved_at(step, i));
      else
        update<true, false>(input_at, i * width, length, nullptr);
    }
    write_output(step, live);
    chunk_row_ += live;
  }

  __attribute__((noinline)) void apply_options(Index step, Index live) {
    const Index width = units_.size();
    if (layer_.scales_state())
      for (Index i = 0; i < live; ++i) scale_state(step, i);
    if (const Lines hold = layer_.hold[direction_])
      for (Index i = 0; i < live; ++i)
        read(hold_ + i * width, hold.at(step, row(i)), units_.begin, width);
  }

  // With the reset before the product: computes r and z's sum, and publishes r times the state.
  __attribute__((noinline)) void apply_reset_gate(Index live) {
    const Index width = units_.size();
    hidden_(pointers_, live);
    const float *const x = input_.sums[0] + chunk_row_ * width, *const state = read_;
    float *const h = hidden_.sums[0], *const gated = gated_;
    for_vectors(live * width, [&](Index i, Index count) INLINE_LAMBDA {
      const Floats r = Math::sigmoid(load(x + i, count) + load(h + i, count));
      store(h + i, r, count);  // in the place of its sum
      store(gated + i, r * load(state + i, count), count);
    });
    publish(gated_, live);
  }

  void scale_state(Index step, Index i) {
    const Index width = units_.size(), first = units_.begin;
    const Index plane = plane_floats_;
    const Line decay = layer_.decay.at_if_present(step, row(i));
    const Line mask = layer_.recurrent_mask.at_if_present(direction_, row(i));
    float *const state = state_ + i * width, *const read = read_ + i * width;
    float* const saved = saved_at(step, i);
    for_vectors(width, [&](Index u, Index count) INLINE_LAMBDA {
      Floats value = load(state + u, count);
      if (saved) store(saved + kSavedState * plane + u, value, count);
      if (decay.data) store(state + u, value *= load(decay, first + u, count), count);
      if (mask.data) value *= load(mask, first + u, count);
      store(read + u, value, count);
      if (saved) store(saved + kSavedRead * plane + u, value, count);
    });
  }

  // The step without options knows at compile time whether it saves; the others look at `saved`.
  template <bool plain, bool saves>
  void update(Index input_at, Index at, Index length, float* saved) {
    const float *const x = input_.sums.data + input_at, *const h = hidden_.sums.data + at;
    const Index x_step = input_.sums.step, h_step = hidden_.sums.step;
    const Index plane = plane_floats_;
    const bool relu = !plain && layer_.relu, saves_state = plain || !layer_.scales_state();
    const float* const gated = !plain && gated_ ? gated_ + at : nullptr;
    const float* const hold = !plain && hold_ ? hold_ + at : nullptr;
    float* const state = state_ + at;
    for_vectors(length, [&](Index i, Index count) INLINE_LAMBDA {
      const Floats previous = load(state + i, count), reset = load(h + i, count);
      const Floats update = load(x + x_step + i, count) + load(h + h_step + i, count);
      const Floats input_n = load(x + 2 * x_step + i, count);
      const Floats hidden_n = load(h + 2 * h_step + i, count);
      const Gates<Floats> gates =
          gated ? compute_gates_reset_before<Math>(reset, update, input_n, hidden_n, relu)
                : compute_gates<Math>(load(x + i, count) + reset, update, input_n, hidden_n, relu);
      const Floats next = next_state(gates, previous, relu);
      store(state + i, hold ? held_state(next, previous, load(hold + i, count)) : next, count);
      if (plain ? !saves : !saved) return;
      const Floats operand = gated ? load(gated + i, count) : hidden_n;
      save_gates(saved + i, plane, {gates.r, gates.z, gates.n, operand}, count);
      if (saves_state) store(saved + kSavedState * plane + i, previous, count);
    });
  }

  FASTGRU_INLINE void write_output(Index step, Index live) const {
    const Index width = units_.size(), column = direction_ * layer_.hidden + units_.begin;
    if (layer_.dropout_mask) return write_dropped_output(step, live, column);
    const Lines output = io_.output;
    for (Index i = 0; i < live; ++i)
      write(output.at(step, row(i)), column, state_ + i * width, width);
  }

  __attribute__((noinline)) void write_dropped_output(Index step, Index live, Index column) const {
    const Index width = units_.size();
    for (Index i = 0; i < live; ++i) {
      const Line line = io_.output.at(step, row(i)), mask = layer_.dropout_mask.at(step, row(i));
      for (Index u = 0; u < width; u += kLanes) {
        const Floats state = load(state_ + i * width + u, width - u);
        store(line, column + u, state * load(mask, column + u, width - u), width - u);
      }
    }
  }

  const Layer& layer_;
  const Schedule schedule_;
  const Forward& io_;
  const bool plain_;
  const Index members_;
  const Range units_;
  const Index slice_floats_, plane_floats_, chunk_rows_;
  Projector input_, hidden_;
  // Rows of this member's units: the state, what the products read of it, that times r, and hold.
  float *const state_, *const read_, *const gated_, *const hold_;
  float* const staged_;
  const float** const pointers_;
  float* const exchange_;
  Index turn_ = 0, direction_ = 0, steps_ = 0;
  Index chunk_end_ = 0, chunk_row_ = 0;  // the steps projected so far, and the next step's row
  Range ranks_ = {};
};

__attribute__((noinline)) inline Index scan_forward(const Gru& gru, const Input& input,
                                                    const Forward& io, Threads threads,
                                                    Arena memory) {
  const Layer layer = {gru, input};
  const Partition partition(layer, threads);
  float* const exchange = memory.take<float>(
      partition.members > 1 ? partition.groups * 2 * partition.slice_rows * layer.hidden : 0);
  const bool has_barriers = layer.schedule.steps > 1 || !reads_h0_in_place(layer, io);
  run_scan<ForwardWorker>(memory, partition, layer, io, exchange, has_barriers);
  return memory.bytes();
}

}  // namespace fastgru::FASTGRU_ISA
