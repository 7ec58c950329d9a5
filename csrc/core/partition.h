// How a scan is divided among threads.
//
// A task is one direction of a slice of the rows, through all steps. Groups of parts take tasks
// in turn and never wait for each other. The members of a group split the hidden units, so a step
// is phases with barriers between them. A thread runs each phase for all members that it claimed.
#pragma once

#include <new>

#include "product.h"

namespace fastgru::FASTGRU_ISA {

constexpr Index kCachedWeights = 160 << 10;    // floats that stay in a core's second-level cache
constexpr Index kScanWorkPerThread = 1 << 18;  // multiply-adds that repay waking a thread
constexpr Index kStepWorkPerMember = 1 << 16;  // and a step's that repay a barrier

class Partition {
 public:
  Index members, groups, slices, slice_rows, most_units;
  double work;    // in multiply-adds
  Threads parts;  // groups * members

  Partition(const Layer& layer, Threads most) : layer_(layer) {
    const Schedule& schedule = layer.schedule;
    const Index gates = 3 * round_up(layer.hidden, kLanes),
                weights = gates * layer.cost(layer.weights->hidden, layer.hidden);
    const Index all_weights = weights + gates * layer.cost(layer.weights->input, layer.features);
    // Reading a weight takes as long as using it for a few rows, and a gate as 48 weights.
    const double positions = schedule.positions();
    work = layer.directions *
           ((positions + 3 * schedule.steps) * all_weights + positions * 48 * gates);
    parts = most.for_work(work, kScanWorkPerThread);
    const Index threads = parts.count;

    // Rows are split first. Units are split where the rows run out, or where a thread would
    // otherwise stream all the weights from further away for a few rows.
    const Index reread = schedule.steps == 1 ? all_weights : weights;
    const Index fewest_rows = reread > 4 * kCachedWeights   ? 128
                              : reread > kCachedWeights     ? 16
                              : reread > kCachedWeights / 8 ? 4
                                                            : 1;
    const Index row_tasks = layer.directions * max(1, schedule.batch / fewest_rows);
    const double step_work = double(reread) * (min(schedule.batch, 2 * fewest_rows) + 3);
    const Index useful = parts.for_work(step_work, kStepWorkPerMember).count;
    const Index most_members = max(1, min(useful, gates / kPanelWidth));
    members = min(ceil_div(threads, row_tasks), most_members);
    while (threads % members && members < min(threads, most_members)) ++members;
    groups = min(threads / members, layer.directions * schedule.batch);
    parts.count = groups * members;
    most_units = min(layer.hidden, ceil_div(gates / kPanelWidth, members) * kLanes);

    // A slice is short enough for its state to stay in cache, and each group gets as many.
    slice_rows = min(schedule.batch, reread > kCachedWeights ? 256 : 64);
    const Index per_direction = groups % layer.directions ? groups : groups / layer.directions;
    slices = min(schedule.batch, round_up(ceil_div(schedule.batch, slice_rows), per_direction));
    if (!schedule.lengths) slice_rows = ceil_div(schedule.batch, slices);
  }

  Range units(int part) const { return share(layer_.hidden, part % members, members, kLanes); }

  // Calls run(direction, ranks) for each task of this part's group, one direction after the other.
  template <class Run>
  void for_each_task(int part, const Run& run) const {
    const Range tasks = share(layer_.directions * slices, part / members, groups);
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
    for (Index left = schedule.positions() * slice / slices; left > 0; ++rank)
      left -= schedule.lengths[rank];
    return rank;
  }

  const Layer& layer_;
};

// How many of `ranks` are live at `step`.
inline Index live_rows(const Schedule& schedule, Index step, Range ranks) {
  return min(schedule.live(step), ranks.end) - ranks.begin;
}

// Runs a scan with a Worker for each part, unless `memory` only measures. Members that reach no
// barrier need not wait for each other to start.
template <class Worker, class Io, class Shared>
void run_scan(Arena& memory, const Partition& partition, const Layer& layer, const Io& io,
              const Shared& shared, bool has_barriers) {
  const Slices slices(memory, partition.parts.count, [&](Arena& own) {
    own.take<Worker>(1);
    Worker(own, partition, 0, layer, io, shared);
  });
  if (memory.only_measures()) return;
  const int members = has_barriers ? partition.members : 1;
  in_groups(partition.parts, members, partition.work, [&](Claim& claim) {
    claim.for_each([&](int part) {
      Arena own(slices[part]);
      new (own.take<Worker>(1)) Worker(own, partition, part, layer, io, shared);
    });
    const auto each = [slices, &claim](const auto& phase) INLINE_LAMBDA {
      claim.for_each([&](int part) INLINE_LAMBDA { phase(*static_cast<Worker*>(slices[part])); });
    };
    partition.for_each_task(claim.first->index, [&](Index direction, Range ranks) {
      Worker::scan(layer, io, direction, ranks, claim, each);
    });
  });
}

}  // namespace fastgru::FASTGRU_ISA
