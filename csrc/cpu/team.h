// How a scan is divided among threads.
//
// A task is one direction of a slice of the rows, through all steps. Groups of threads take tasks
// in turn and never wait for each other. The members of a group split the hidden units, and meet
// at a barrier once a step.
#pragma once

#include "product.h"

namespace fastgru::FASTGRU_ISA {

constexpr Index kCachedWeights = 160 << 10;    // floats that stay in a core's second-level cache
constexpr Index kScanWorkPerThread = 1 << 18;  // multiply-adds that repay waking a thread
constexpr Index kStepWorkPerMember = 1 << 16;  // and a step's that repay a barrier

class Team {
 public:
  Index members, groups, slices, slice_rows, most_units;

  Team(const Layer& layer, int most_threads) : layer_(layer) {
    const Schedule& schedule = layer.schedule;
    const Index gates = 3 * round_up(layer.hidden, kLanes), weights = gates * layer.hidden;
    // Reading a weight takes as long as using it for a few rows, and a gate as 48 weights.
    const double work = double(schedule.start(schedule.steps) + 3 * schedule.steps) *
                        layer.directions * gates * (layer.features + layer.hidden + 48);
    const Index threads = work >= double(most_threads) * kScanWorkPerThread
                              ? most_threads
                              : max(1, work / kScanWorkPerThread);

    // Rows are split first. Units are split where the rows run out, or where a thread would
    // otherwise stream all the weights from further away for a few rows.
    const Index reread = schedule.steps == 1 ? gates * (layer.hidden + layer.features) : weights;
    const Index fewest_rows = reread > 4 * kCachedWeights   ? 128
                              : reread > kCachedWeights     ? 16
                              : reread > kCachedWeights / 8 ? 4
                                                            : 1;
    const Index row_tasks = layer.directions * max(1, schedule.batch / fewest_rows);
    const double step_work = double(reread) * (min(schedule.batch, 2 * fewest_rows) + 3);
    const Index useful =
        step_work < double(threads) * kStepWorkPerMember ? step_work / kStepWorkPerMember : threads;
    const Index most_members = max(1, min(useful, gates / kPanelWidth));
    members = min(ceil_div(threads, row_tasks), most_members);
    while (threads % members && members < min(threads, most_members)) ++members;
    groups = min(threads / members, layer.directions * schedule.batch);
    most_units = min(layer.hidden, ceil_div(gates / kPanelWidth, members) * kLanes);

    // A slice is short enough for its state to stay in cache, and each group gets as many.
    slice_rows = min(schedule.batch, reread > kCachedWeights ? 256 : 64);
    const Index per_direction = groups % layer.directions ? groups : groups / layer.directions;
    slices = min(schedule.batch, round_up(ceil_div(schedule.batch, slice_rows), per_direction));
    if (!schedule.lengths) slice_rows = ceil_div(schedule.batch, slices);
  }

  int threads() const { return groups * members; }
  Range units(int thread) const { return share(layer_.hidden, thread % members, members, kLanes); }

  // Calls run(direction, ranks) for each task of this thread's group, one direction after the
  // other.
  template <class Run>
  void for_each_task(int thread, const Run& run) const {
    const Range tasks = share(layer_.directions * slices, thread / members, groups);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index begin = cut(task % slices), end = cut(task % slices + 1);
      if (begin == end) continue;
      const Index rows = even_block(end - begin, slice_rows);  // short rows make a slice longer
      for (Index rank = begin; rank < end; rank += rows)
        run(task / slices, Range{rank, min(end, rank + rows)});
    }
  }

 private:
  // The first rank of a slice, such that all slices have about as many live steps.
  Index cut(Index slice) const {
    const Schedule& schedule = layer_.schedule;
    if (!schedule.lengths || slice == slices) return schedule.batch * slice / slices;
    Index rank = 0;
    for (Index left = schedule.start(schedule.steps) * slice / slices; left > 0; ++rank)
      left -= schedule.lengths[rank];
    return rank;
  }

  const Layer& layer_;
};

// How many of `ranks` are live at `step`.
inline Index live_rows(const Schedule& schedule, Index step, Range ranks) {
  return min(schedule.live(step), ranks.end) - ranks.begin;
}

// Hands out consecutive parts of a block, on cache lines. With no block it measures one.
class Carver {
 public:
  explicit Carver(char* block) : block_(block) {}

  template <class T>
  T* take(Index count) {
    T* part = block_ ? reinterpret_cast<T*>(block_ + bytes_) : nullptr;
    bytes_ += round_up(count * sizeof(T), 64);
    return part;
  }
  Index bytes() const { return bytes_; }

 private:
  char* block_;
  Index bytes_ = 0;
};

// Builds a Worker on each of the team's threads from its own memory, and gives it its tasks.
template <class Worker, class... Arguments>
void run_workers(const Team& team, const Arguments&... arguments) {
  Carver measure(nullptr);
  Worker(team, 0, measure, nullptr, arguments...);
  const Index barrier_bytes = team.groups * sizeof(Barrier);
  const Index own_bytes = round_up(measure.bytes(), 128);
  const Scratch memory(barrier_bytes + own_bytes * team.threads());
  if (team.members > 1) Barrier::reset(memory.as<Barrier>(), team.groups);
  in_parallel(team.threads(), [&](int thread) {
    Carver own(memory.as<char>() + barrier_bytes + own_bytes * thread);
    Worker worker(team, thread, own, memory.as<Barrier>() + thread / team.members, arguments...);
    team.for_each_task(thread, [&](Index direction, Range ranks) { worker.run(direction, ranks); });
  });
}

}  // namespace fastgru::FASTGRU_ISA
