// The cluster kernel's backward walk. Each step, every block multiplies the gate gradients of its
// own units by their weights, which gives one addend of the whole state's gradient, and sends each
// block its part.
#include "mailbox.cuh"
#include "product.cuh"

namespace fastgru {

// A block alone has twice as many warps as tiles of units, so two warps share a tile's sum.
constexpr int kSplit = kBlocks == 1 ? 2 : 1;
constexpr int kAddends = kBlocks * kSplit;
constexpr int kWarpTiles = kAddends / 2;
constexpr int kWarpSlices = 3 * kUnits / kSliceElements / kSplit;
static_assert(kAddends % 2 == 0);

// With two warps on each tensor core, two tiles keep it busy, and travel during the next two.
constexpr int kGroup = kWarpTiles == 4 && kThreads >= 256 ? 2 : kWarpTiles;

using Addends = PartialSums[kAddends];

struct Shared {
  Mailbox<Addends, sizeof(Addends)> addends;
  // Two in a cluster, where a warp may start a step while another still multiplies.
  Operand<3 * kUnits> gradients[kBuffers];
};

struct Inputs {
  Step step;
  Packed saved[kSavedSlots], grad_output;
  Word reset;
};

FASTGRU_INLINE Inputs fetch(const BackwardWalk& walk, const Place& place, unsigned index) {
  const Layout& layout = walk.layout;
  const Step later = place.step(layout, index + kPrefetchDistance, !place.direction);
  const Step step = place.step(layout, index, !place.direction);
  const unsigned slot = place.prefetched_slot();
  const bool of_saved = slot < kSavedSlots;
  place.prefetch_pair(
      of_saved ? place.at(walk.saved, layout, later.position, kSavedSlots) + slot * kHidden
               : place.at(walk.grad_output, layout, later.position, 1),
      later.live && (of_saved || walk.grad_output));
  Inputs inputs;
  inputs.step = step;
  const Element* saved = place.at(walk.saved, layout, step.position, kSavedSlots);
#pragma unroll
  for (int i = 0; i < kSavedSlots; ++i) {
    inputs.saved[i] = place.load(saved + i * kHidden, step.live);
  }
  inputs.grad_output = place.load(place.at(walk.grad_output, layout, step.position, 1),
                                  step.live && walk.grad_output);
  inputs.reset = reset_at(layout, step);
  return inputs;
}

// What a step can work out before its gradient arrives.
struct Slopes {
  Step step;
  Gates<Pair> gates;  // their gradients, for a gradient of one
  Pair state;         // the previous state's, by the direct path
  bool flows;
};

FASTGRU_INLINE Slopes slopes_of(const Inputs& inputs) {
  const Gates<Pair> gates = {unpack(inputs.saved[0]), unpack(inputs.saved[1]),
                             unpack(inputs.saved[2]), unpack(inputs.saved[3])};
  const bool flows = inputs.step.live && !inputs.reset;
  return {inputs.step, gate_gradients(gates, unpack(inputs.saved[4]), Pair{1.0f, 1.0f}),
          keep_if(flows, gates.z), flows};
}

// A lane's fragment of the transposed weights: units `unit` and `unit + 1` of the state, against
// the block's gate gradients from number `first` on.
FASTGRU_INLINE Words<4> transposed(const Element* w_hh, unsigned rank, unsigned unit,
                                   unsigned first) {
  const unsigned gate = first / kUnits, source = rank * kUnits + first % kUnits;
  const Element* from = w_hh + ((gate * kHidden + source) * kHidden + unit);
  Words<4> words{};
#pragma unroll
  for (int i = 0; i < 2 * kPerWord; ++i) {
    const Packed pair = load_run<kPairWords>(from + i * kHidden, unit, is_unit(source + i));
    const int word = i / kPerWord, shift = i % kPerWord * 16;
    words.at[2 * word] |= (kPerWord == 2 ? pair.at[0] & 0xffffu : pair.at[0]) << shift;
    words.at[2 * word + 1] |= (kPerWord == 2 ? pair.at[0] >> 16 : pair.at[kPairWords - 1]) << shift;
  }
  return words;
}

FASTGRU_INLINE void walk_backward(const BackwardWalk& walk) {
  const Layout& layout = walk.layout;
  const Place place(layout);
  Shared& shared = static_shared<Shared>();
  shared.addends.open();

  const unsigned first_tile = warp_index() / kSplit * kWarpTiles, part = warp_index() % kSplit;
  const Weights<kWarpTiles, kWarpSlices> weights([&](int tile, int slice) {
    return transposed(
        place.of(layout.w_hh), place.rank, (first_tile + tile) * kTileUnits + 2 * lane_group(),
        (part * kWarpSlices + slice) * kSliceElements + 2 * lane_in_group() * kPerWord);
  });

  // Waiting for one load waits for all, so each step's are used up before the next ones start.
  Inputs next = fetch(walk, place, 0);
  Slopes now = slopes_of(next);
  Pair grad_state =
      unpack(place.load(place.at(walk.grad_h_n, layout), walk.grad_h_n && place.in_batch)) +
      unpack(next.grad_output);
  next = fetch(walk, place, 1);

#pragma unroll 1
  for (unsigned index = 0; index < place.steps; ++index) {
    const Pair grad = keep_if(now.step.live, grad_state);
    const Pair slots[kGradientSlots] = {grad * now.gates.n, grad * now.gates.r, grad * now.gates.z,
                                        grad * now.gates.hidden_n};

    Operand<3 * kUnits>& operand = shared.gradients[index % kBuffers];
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      operand.pair(place.row, gate * kUnits + 2 * place.pair) = place.operand(slots[gate + 1]);
    }
    sync_block();  // all gate gradients are written

    PartialSums& addend = shared.addends.message(index)[place.rank * kSplit + part];
    weights.multiply<kGroup>(operand, part * kWarpSlices, [&](int which, Words<4> sums) {
      const unsigned tile = first_tile + which;
      shared.addends.send(index, tile / kBlockTiles, &addend.written(tile % kBlockTiles), sums);
    });

    // All this happens while the addends are under way.
    if (place.exists(layout, now.step)) {
      Element* row = place.at(walk.gate_grads, layout, now.step.position, kGradientSlots);
#pragma unroll
      for (int slot = 0; slot < kGradientSlots; ++slot) {
        place.store(row + slot * kHidden, slots[slot]);
      }
    }
    const bool flows = now.flows;
    const Pair direct =
        (now.step.live ? keep_if(flows, grad * now.state) : grad_state) + unpack(next.grad_output);
    now = slopes_of(next);
    next = fetch(walk, place, index + 2);

    grad_state = direct + keep_if(flows, total(shared.addends.receive(index), place));
  }

  if (walk.grad_h0 && place.in_batch) place.store(place.at(walk.grad_h0, layout), grad_state);
  shared.addends.close();
}

}  // namespace fastgru

FASTGRU_KERNEL(fastgru_cluster_backward, fastgru::BackwardWalk) {
  fastgru::walk_backward(arguments);
}
