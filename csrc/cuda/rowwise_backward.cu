// The rowwise kernel's backward walk. Each step, the lanes of a unit write its gate gradients, and
// multiply all of them by the transposed weights, which gives the earlier state's gradient.
//
// There are three gradients to read for each unit, so a lane reads only a slice of them and sums it
// for four units: its own, and those of the lanes whose numbers differ in bits 2 and 3.
#include "rowwise.cuh"

namespace fastgru {

constexpr int kSlices = 4 * kSplit;
constexpr int kQuads = (kHidden + 4 * kSlices - 1) / (4 * kSlices);  // of a gate, for each lane

using Inputs = Chunk<kSavedSlots + 1>;  // and the output's gradient

struct Shared {
  Vector gradients[2][3];  // a warp may write the next while another still reads
  Inputs chunk;
};

FASTGRU_INLINE void walk_backward(const BackwardWalk& walk) {
  const Layout& layout = walk.layout;
  const Row row(layout);
  Shared& shared = static_shared<Shared>();
  const unsigned slice = lane_index() / 4 % kSlices;

  Quad weights[4][3 * kQuads];
#pragma unroll
  for (int mate = 0; mate < 4; ++mate) {
    const unsigned unit = row.unit ^ 4 * mate;
    const Element* column = row.of(layout.w_hh) + (4 * slice * kHidden + unit);
#pragma unroll
    for (int i = 0; i < 3 * kQuads; ++i) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const unsigned source = 4 * kSlices * (i % kQuads) + k;
        const bool there = is_unit(unit) && is_unit(source + 4 * slice);
        weights[mate][i].at[k] =
            there ? to_float(column[(i / kQuads * kHidden + source) * kHidden]) : 0.0f;
      }
    }
  }

  const auto saved = [&](unsigned position, int plane) {
    if (plane < kSavedSlots) {
      return row.load(row.at(walk.saved, layout, position, kSavedSlots) + plane * kHidden);
    }
    return row.load(row.at(walk.grad_output, layout, position, 1), walk.grad_output);
  };
  float grad_state = to_float(row.load(row.at(walk.grad_h_n, layout), walk.grad_h_n));
  for (unsigned first = 0; first < row.length; first += Inputs::kSteps) {
    const unsigned count = shared.chunk.stage(layout, row, first, !row.direction, saved);
#pragma unroll 2
    for (unsigned index = 0; index < count; ++index) {
      const Step step = shared.chunk.steps[index];
      const auto input = [&](int plane) { return shared.chunk.inputs[index][plane][row.unit]; };
      const Gates<float> gates = {input(0), input(1), input(2), input(3)};
      // Padding has zero weights, but zero times an infinite gradient is NaN.
      const float grad = row.present ? grad_state + input(5) : 0.0f;
      const Gates<float> grads = gate_gradients(gates, input(4), grad);
      const float slots[kGradientSlots] = {grads.n, grads.r, grads.z, grads.hidden_n};
      Vector(&gradients)[3] = shared.gradients[index % 2];
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) gradients[gate].places[row.place] = slots[gate + 1];
      sync_block();  // all gate gradients are written

      Element* out = row.at(walk.gate_grads, layout, step.position, kGradientSlots);
#pragma unroll
      for (int slot = 0; slot < kGradientSlots; ++slot)
        row.store(out + slot * kHidden, slots[slot]);

      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 3 * kQuads; ++i) {
        const Quad values = gradients[i / kQuads].quads[i % kQuads * kSlices + slice];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
#pragma unroll
          for (int mate = 0; mate < 4; ++mate) sums[mate] += weights[mate][i].at[k] * values.at[k];
        }
      }
      const float sum = add_parts((sums[0] + from_lane(sums[1], 4)) +
                                  (from_lane(sums[2], 8) + from_lane(sums[3], 12)));
      grad_state = step.reset ? 0.0f : grad * gates.z + sum;
    }
  }
  if (walk.grad_h0) row.store(row.at(walk.grad_h0, layout), grad_state);
  row.clear_dead(walk.gate_grads, layout, kGradientSlots);
}

}  // namespace fastgru

FASTGRU_KERNEL(fastgru_rowwise_backward, fastgru::BackwardWalk) {
  fastgru::walk_backward(arguments);
}
