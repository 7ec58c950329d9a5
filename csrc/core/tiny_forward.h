// Chooses between the scan and the tiny steps for a layer's forward pass, and runs the latter.
#pragma once

#include "tiny_step.h"

namespace fastgru::FASTGRU_ISA {

constexpr Index kTinyPositions = 4;  // no more than these do not repay the scan's planning
constexpr Index kTinyCachedWeights = 8 << 10;  // floats that stay in the first-level cache
constexpr Index kTinyLiveSteps = 8;            // fewer do not repay packing live weights

// One direction of one row, on packed weights. Each step's output is the next step's state.
FASTGRU_INLINE void scan_tiny_row(const Gru& gru, const Input& input, const Forward& io,
                                  TinyStep::Kernel kernel, const Weights& weights, Index direction,
                                  Index row) {
  static constexpr float kZeros[kTinyHidden] = {};
  const Schedule& schedule = input.schedule;
  const Index hidden = gru.hidden, steps = schedule.steps;
  const auto floats = [row](const Lines& lines, Index outer) INLINE_LAMBDA {
    return lines.first.floats() + outer * lines.outer_step + row * lines.row_step;
  };
  TinyStep step = {&weights, gru.features, hidden};
  step.state = io.h0 ? floats(io.h0, direction) : kZeros;
  step.plane_floats = schedule.capacity() * hidden;
  for (Index done = 0; done < steps; ++done) {
    const Index time = direction ? steps - 1 - done : done;
    if (schedule.is_reset(time, row)) step.state = kZeros;
    step.x = floats(input.x, time);
    step.output = floats(io.output, time) + direction * hidden;
    if (done + 1 == steps && io.h_n) step.copy = floats(io.h_n, direction);
    if (input.saved)
      step.saved = input.saved + direction * (kSavedState + 1) * step.plane_floats +
                   (schedule.start(time) + row) * hidden;
    kernel(step);
    step.state = step.output;
  }
}

// With frozen weights, what holds for one call holds for any with fewer steps or rows.
FASTGRU_INLINE bool suits_tiny_steps(const Gru& gru, const Input& input, const Forward& io) {
  const Schedule& schedule = input.schedule;
  if (gru.features > kTinyHidden || schedule.lengths || schedule.steps == 0) return false;
  if (input.decay || input.hold[0] || input.recurrent_mask || input.dropout_mask) return false;
  if (!input.x.first.plain() || !io.h0.first.plain() || !io.h_n.first.plain()) return false;
  const bool frozen = gru.weights->hidden.frozen.data;
  if (!frozen && schedule.steps < kTinyLiveSteps) return false;
  // The scan reads W_ih once for many steps, and W_hh once for all rows. That wins if the weights
  // overflow the cache. With one vector of units, it also hides a second row in the first's
  // latency.
  if (3 * round_up(gru.hidden, kLanes) * (gru.features + gru.hidden) > kTinyCachedWeights)
    return schedule.batch == 1 && (schedule.steps == 1 || 8 * gru.features <= gru.hidden);
  return schedule.batch <= (gru.hidden > kLanes ? 2 : 1) || schedule.capacity() <= kTinyPositions;
}

// Packs live weights, and shares the directions and rows among threads.
__attribute__((noinline)) inline Index scan_tiny_rows(const Gru& gru, const Input& input,
                                                      const Forward& io, TinyStep::Kernel kernel,
                                                      Threads threads, Arena memory) {
  const Index gates = 3 * round_up(gru.hidden, kLanes), batch = input.schedule.batch;
  const auto packed = [&](const Linear& linear, Index inputs) {
    if (linear.frozen.data) return linear;
    float* const strips = memory.take<float>(gates * Strips::vectors(Format::float32, inputs));
    float* strip = strips;
    for (Index unit = 0; unit < gru.hidden && strips; unit += kLanes)
      for (Index gate = 0; gate < 3; ++gate, strip += (1 + inputs) * kLanes)
        pack_strip(linear, gate * gru.hidden + unit, min(kLanes, gru.hidden - unit), false, strip);
    return Linear{.frozen = {strips}};
  };
  Weights weights[2];
  for (Index direction = 0; direction < gru.directions; ++direction)
    weights[direction] = {packed(gru.weights[direction].input, gru.features),
                          packed(gru.weights[direction].hidden, gru.hidden)};
  if (memory.only_measures()) return memory.bytes();

  const Index tasks = gru.directions * batch;
  const double work = tasks * input.schedule.steps * gates * (gru.features + gru.hidden + 48);
  const Threads parts = threads.at_most(tasks).for_work(work, kScanWorkPerThread);
  in_parallel(parts, work, [&](int part) {
    const Range own = share(tasks, part, parts.count);
    for (Index task = own.begin; task < own.end; ++task)
      scan_tiny_row(gru, input, io, kernel, weights[task / batch], task / batch, task % batch);
  });
  return memory.bytes();
}

inline Index layer_forward(const Gru& gru, const Input& input, const Forward& io, Threads threads,
                           Arena memory) {
  const TinyStep::Kernel kernel = tiny_kernel(gru);
  if (!kernel || !suits_tiny_steps(gru, input, io))
    return scan_forward(gru, input, io, threads, memory);
  if (gru.directions * input.schedule.batch != 1 || !gru.weights->hidden.frozen.data)
    return scan_tiny_rows(gru, input, io, kernel, threads, memory);
  // One stream on frozen weights may come in short pieces, so nothing is prepared for it.
  if (!memory.only_measures()) scan_tiny_row(gru, input, io, kernel, *gru.weights, 0, 0);
  return memory.bytes();
}

}  // namespace fastgru::FASTGRU_ISA
