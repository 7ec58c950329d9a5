// The rowwise kernel's forward walk. Each step, the lanes of a unit multiply the whole state by the
// weights of its three gates, open them, and write its new state.
#include "rowwise.cuh"

namespace fastgru {

constexpr int kQuads = (kHidden + 4 * kSplit - 1) / (4 * kSplit);  // of the state, for each lane

struct Shared {
  Vector states[2];  // a warp may write the next while another still reads
  Chunk<3> chunk;
};

FASTGRU_INLINE Quad load_quad(const Element* from, unsigned first, bool there) {
  Quad quad;
  if constexpr (kWholeRuns<2 * kPairWords>) {
    const auto words = load_run<2 * kPairWords>(from, first, there);
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.at[i] = to_float(words.at[i / kPerWord] >> i % kPerWord * 16);
  } else {  // packing these into words first would spill
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.at[i] = there && is_unit(first + i) ? to_float(from[i]) : 0.0f;
  }
  return quad;
}

FASTGRU_INLINE void walk_forward(const ForwardWalk& walk) {
  const Layout& layout = walk.layout;
  const Row row(layout);
  Shared& shared = static_shared<Shared>();

  Quad weights[3][kQuads];
  float bias[3];
  const Element* b_hh = row.of(walk.b_hh);
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) {
    const unsigned line = gate * kHidden + row.unit;
    bias[gate] = to_float(row.load(b_hh + line, b_hh && row.part == 0));
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const unsigned first = 4 * (i * kSplit + row.part);
      const Element* from = row.of(layout.w_hh) + (line * kHidden + first);
      weights[gate][i] = load_quad(from, first, row.present);
    }
  }

  float state = to_float(row.load(row.at(walk.h0, layout), walk.h0));
  shared.states[0].places[row.place] = state;

  const auto projected = [&](unsigned position, int gate) {
    return row.load(row.at(walk.gates, layout, position, walk.slots) + gate * kHidden);
  };
  static_assert(Chunk<3>::kSteps % 2 == 0, "each chunk starts on the first buffer");
  for (unsigned first = 0; first < row.length; first += Chunk<3>::kSteps) {
    const unsigned count = shared.chunk.stage(layout, row, first, row.direction, projected);
#pragma unroll 2
    for (unsigned index = 0; index < count; ++index) {
      const Step step = shared.chunk.steps[index];
      const auto& staged = shared.chunk.inputs[index];
      const float inputs[3] = {staged[0][row.unit], staged[1][row.unit], staged[2][row.unit]};

      // Two chains a gate, as each addition waits for the last.
      float sums[3][2] = {{bias[0]}, {bias[1]}, {bias[2]}};
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const Quad values = shared.states[index % 2].quads[i * kSplit + row.part];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
#pragma unroll
          for (int gate = 0; gate < 3; ++gate) {
            sums[gate][k % 2] += weights[gate][i].at[k] * values.at[k];
          }
        }
      }
      float hidden[3];
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        hidden[gate] = add_parts(step.reset ? bias[gate] : sums[gate][0] + sums[gate][1]);
      }
      const float before = step.reset ? 0.0f : state;
      const Gates<float> gates =
          open_gates<Math>(inputs[0] + hidden[0], inputs[1] + hidden[1], inputs[2], hidden[2]);
      state = next_state(gates, before);
      // Padding has zero weights, but zero times an infinite state is NaN.
      shared.states[1 - index % 2].places[row.place] = row.present ? state : 0.0f;

      row.store(row.at(walk.output, layout, step.position, 1), state);
      if (walk.slots == kSavedSlots) {
        Element* saved = row.at(walk.gates, layout, step.position, kSavedSlots);
        const float slots[kSavedSlots] = {gates.r, gates.z, gates.n, gates.hidden_n, before};
#pragma unroll
        for (int slot = 0; slot < kSavedSlots; ++slot) {
          row.store(saved + slot * kHidden, slots[slot]);
        }
      }
      sync_block();  // the new state is written
    }
  }
  row.store(row.at(walk.h_n, layout), state);
  row.clear_dead(walk.output, layout, 1);
}

}  // namespace fastgru

FASTGRU_KERNEL(fastgru_rowwise_forward, fastgru::ForwardWalk) { fastgru::walk_forward(arguments); }
