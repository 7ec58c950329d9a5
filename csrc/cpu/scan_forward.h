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

class ForwardWorker {
 public:
  // `exchange` holds two copies of each group's whole state, if its members have to share one.
  ForwardWorker(const Team& team, int thread, Carver& memory, Barrier* barrier, const Layer& layer,
                const Forward& io, float* exchange)
      : layer_(layer),
        schedule_(layer.schedule),
        io_(io),
        members_(team.members),
        barrier_(barrier),
        units_(team.units(thread)),
        slice_floats_(team.slice_rows * layer.hidden),
        chunk_rows_(chunk_rows(team, layer)),
        input_(projector(team, memory, &Weights::input, chunk_rows_ / team.slice_rows)),
        hidden_(projector(team, memory, &Weights::hidden, 1)),
        input_sums_(memory, chunk_rows_ * team.most_units),
        hidden_sums_(memory, team.slice_rows * team.most_units),
        state_(memory.take<float>(team.slice_rows * team.most_units + kLanes)),
        staged_(memory.take<float>(layer.x.first.plain() ? 0 : chunk_rows_ * layer.features)),
        pointers_(memory.take<const float*>(chunk_rows_)),
        exchange_(members_ > 1 ? exchange + thread / members_ * 2 * slice_floats_ : nullptr) {}

  void run(Index direction, Range ranks) {
    const Weights& weights = layer_.weights[direction];
    input_.use(weights.input, weights.input_bias);
    hidden_.use(weights.hidden, weights.hidden_bias);
    direction_ = direction;
    ranks_ = ranks;
    steps_ = schedule_.length(ranks.begin);
    const Index width = units_.size();
    for (Index i = 0; i < ranks.size(); ++i) initial_state(i, units_, state_ + i * width);

    for (Index done = 0; done < steps_;) {
      const Index chunk_end = project_chunk(done);
      for (Index chunk_row = 0; done < chunk_end; ++done) chunk_row += advance(done, chunk_row);
    }

    const Index column = direction * layer_.hidden;
    clear_dead_steps(schedule_, io_.output, ranks, {column + units_.begin, column + units_.end});
    for (Index i = 0; i < ranks.size() && io_.h_n.first.data; ++i)
      write(io_.h_n.at(direction, row(i)), units_.begin, state_ + i * width, width);
  }

 private:
  // The input is projected some steps at a time: enough rows to repay reading the weights, and no
  // more, so that the sums are still in cache when their step comes.
  static Index chunk_rows(const Team& team, const Layer& layer) {
    const Index wanted = min(256, max(layer.features, 1024 / layer.hidden));
    return min(layer.schedule.steps, ceil_div(wanted, team.slice_rows)) * team.slice_rows;
  }

  Projector projector(const Team& team, Carver& memory, Matrix Weights::* which,
                      Index steps_a_call) const {
    const Matrix &first = layer_.weights[0].*which,
                 &last = layer_.weights[layer_.directions - 1].*which;
    const bool dense = first.first.axis.dense() && last.first.axis.dense();
    const Index tasks =
        ceil_div(team.slices * layer_.directions, max(team.groups, layer_.directions));
    return Projector(memory, first.columns(), dense, team.most_units, units_,
                     tasks * ceil_div(schedule_.steps, steps_a_call),
                     tasks * schedule_.steps * team.slice_rows);
  }

  Index row(Index i) const { return schedule_.row(ranks_.begin + i); }
  Index step_at(Index done) const { return direction_ ? steps_ - 1 - done : done; }

  void initial_state(Index i, Range units, float* target) const {
    if (io_.h0.first.data)
      read(target, io_.h0.at(direction_, row(i)), units.begin, units.size());
    else
      clear({target}, 0, units.size());
  }

  // Returns how many steps are done at the end of the chunk.
  Index project_chunk(Index done) {
    const Lines x = layer_.x;
    Index count = 0;
    for (; done < steps_; ++done) {
      const Index step = step_at(done), live = live_rows(schedule_, step, ranks_);
      if (count + live > chunk_rows_) break;
      for (Index i = 0; i < live; ++i, ++count) {
        const Line line = x.at(step, row(i));
        if (!line.plain()) read(staged_ + count * layer_.features, line, 0, layer_.features);
        pointers_[count] = line.plain() ? line.floats() : staged_ + count * layer_.features;
      }
    }
    input_(pointers_, count, input_sums_);
    return done;
  }

  // All units of the live rows' states. The two copies take turns, so that a member who is a step
  // ahead does not overwrite what another still reads.
  const float* whole_state(Index live) {
    if (members_ == 1) return state_;
    float* const shared = exchange_ + (turn_ ^= 1) * slice_floats_;
    for (Index i = 0; i < live; ++i)
      write({shared + i * layer_.hidden}, units_.begin, state_ + i * units_.size(), units_.size());
    barrier_->wait(members_);
    return shared;
  }

  // One step. Returns the number of live rows.
  Index advance(Index done, Index chunk_row) {
    const Index step = step_at(done), live = live_rows(schedule_, step, ranks_);
    const Index width = units_.size(), hidden = layer_.hidden;
    if (schedule_.resets)
      for (Index i = 0; i < live; ++i)
        if (schedule_.is_reset(step, ranks_.begin + i)) clear({state_}, i * width, width);
    const float* const whole = whole_state(live);
    for (Index i = 0; i < live; ++i) pointers_[i] = whole + i * hidden;
    hidden_(pointers_, live, hidden_sums_);

    // With all units in one thread the rows follow each other, so a vector runs on across the
    // batch and is full however small the hidden size.
    const Index runs = members_ == 1 ? 1 : live, length = members_ == 1 ? live * width : width;
    for (Index i = 0; i < runs; ++i) {
      const Index position = schedule_.start(step) + ranks_.begin + i;
      if (layer_.saved)
        update<true>((chunk_row + i) * width, i * width, length,
                     layer_.saved_at(direction_, kSavedR, position) + units_.begin);
      else
        update<false>((chunk_row + i) * width, i * width, length, nullptr);
    }
    const Lines output = io_.output;
    const Index column = direction_ * hidden + units_.begin;
    for (Index i = 0; i < live; ++i)
      write(output.at(step, row(i)), column, state_ + i * width, width);
    return live;
  }

  template <bool save>
  void update(Index input_at, Index at, Index length, float* saved) {
    const float *const x = input_sums_.data + input_at, *const h = hidden_sums_.data + at;
    const Index x_step = input_sums_.step, h_step = hidden_sums_.step;
    const Index plane = layer_.capacity * layer_.hidden;
    float* const state = state_ + at;
    const auto one = [&](Index i, Index count) INLINE_LAMBDA {
      const Floats previous = load(state + i, count);
      const Gates<Floats> gates =
          open_gates<Math>(load(x + i, count) + load(h + i, count),
                           load(x + x_step + i, count) + load(h + h_step + i, count),
                           load(x + 2 * x_step + i, count), load(h + 2 * h_step + i, count));
      store(state + i, next_state(gates, previous), count);
      if constexpr (save) {
        store(saved + kSavedR * plane + i, gates.r, count);
        store(saved + kSavedZ * plane + i, gates.z, count);
        store(saved + kSavedN * plane + i, gates.n, count);
        store(saved + kSavedHiddenN * plane + i, gates.hidden_n, count);
        store(saved + kSavedState * plane + i, previous, count);
      }
    };
    Index i = 0;
    for (; i + kLanes <= length; i += kLanes) one(i, kLanes);
    if (i < length) one(i, length - i);
  }

  const Layer& layer_;
  const Schedule schedule_;
  const Forward& io_;
  const Index members_;
  Barrier* const barrier_;
  const Range units_;
  const Index slice_floats_, chunk_rows_;
  Projector input_, hidden_;
  const Planes input_sums_, hidden_sums_;
  float *const state_, *const staged_;
  const float** const pointers_;
  float* const exchange_;
  Index turn_ = 0, direction_ = 0, steps_ = 0;
  Range ranks_ = {};
};

inline void scan_forward(const Layer& layer, const Forward& io, int threads) {
  const Team team(layer, threads);
  const Index exchange = team.members > 1 ? team.groups * 2 * team.slice_rows * layer.hidden : 0;
  Workers<ForwardWorker, Forward>(team, layer, io, exchange).run();
}

}  // namespace fastgru::FASTGRU_ISA
