// The cluster kernel's forward walk. Each step, every block multiplies the whole state by the
// weights of its own units, opens their gates, and sends its part of the new state to all blocks.
#include "mailbox.cuh"
#include "product.cuh"

namespace fastgru {

// Two warps share a tile of units: each has all three gates, and half of the sum.
constexpr int kHalfSlices = kPadded / kSliceElements / 2;

using StateMailbox = Mailbox<Operand<kPadded>, kRows * kPadded * sizeof(Element)>;

struct Shared {
  StateMailbox states;
  // Two in a cluster, where a warp may start a step while another still reads the last one's.
  PartialSums sums[kBuffers][3][2];
};

struct Inputs {
  Step step;
  Packed r, z, n;
  Word reset;
};

FASTGRU_INLINE Inputs fetch(const ForwardWalk& walk, const Place& place, unsigned index) {
  const Layout& layout = walk.layout;
  const Step later = place.step(layout, index + kPrefetchDistance, place.direction);
  const Step step = place.step(layout, index, place.direction);
  const unsigned slot = place.prefetched_slot();
  place.prefetch_pair(place.at(walk.gates, layout, later.position, walk.slots) + slot * kHidden,
                      later.live && slot < 3);
  const Element* row = place.at(walk.gates, layout, step.position, walk.slots);
  return {step, place.load(row, step.live), place.load(row + kHidden, step.live),
          place.load(row + 2 * kHidden, step.live), reset_at(layout, step)};
}

FASTGRU_INLINE void publish(StateMailbox& states, const Place& place, unsigned index, Pair state) {
  const Packed own = place.operand(state);
  if constexpr (kBlocks == 1) {
    states.message(index).pair(place.row, place.unit) = own;
  } else {
    // The lanes that make up 16 bytes of a row pool them, and share out the blocks to send to.
    constexpr unsigned kPool = 4 / kPairWords;
    const unsigned member = place.pair % kPool;
    Words<4> pooled;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned lane = thread_index() % 32 - 2 * member + i / kPairWords * 2;
      pooled.at[i] = shuffle(own.at[i % kPairWords], lane);
    }
    Packed& first = states.message(index).pair(place.row, place.unit - 2 * member);
#pragma unroll
    for (unsigned base = 0; base < kBlocks; base += kPool) {
      if (base + member < kBlocks) states.send(index, base + member, &first, pooled);
    }
  }
}

FASTGRU_INLINE void walk_forward(const ForwardWalk& walk) {
  const Layout& layout = walk.layout;
  const Place place(layout);
  Shared& shared = static_shared<Shared>();
  shared.states.open();

  const unsigned tile = warp_index() / 2, half = warp_index() % 2;
  const Weights<3, kHalfSlices> weights([&](int gate, int slice) {
    const unsigned unit = place.rank * kUnits + tile * kTileUnits + 2 * lane_group();
    const unsigned first =
        (half * kHalfSlices + slice) * kSliceElements + 2 * lane_in_group() * kPerWord;
    const Element* from =
        place.of(layout.w_hh) + (unit * kHidden + first) + gate * kHidden * kHidden;
    const Words<2> even = load_run<2>(from, first, is_unit(unit));
    const Words<2> odd = load_run<2>(from + kHidden, first, is_unit(unit + 1));
    return Words<4>{{even.at[0], odd.at[0], even.at[1], odd.at[1]}};
  });
  const Element* b_hh = place.of(walk.b_hh);
  Pair bias[3];
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) {
    bias[gate] = unpack(place.load(b_hh + gate * kHidden + place.unit, b_hh));
  }

  Pair state = unpack(place.load(place.at(walk.h0, layout), walk.h0 && place.in_batch));
  Inputs next = fetch(walk, place, 0);
  publish(shared.states, place, 0, state);

#pragma unroll 1
  for (unsigned index = 0; index < place.steps; ++index) {
    const Inputs now = next;
    next = fetch(walk, place, index + 1);

    auto& sums = shared.sums[index % kBuffers];
    weights.multiply<3>(shared.states.receive(index), half * kHalfSlices,
                        [&](int gate, Words<4> words) { sums[gate][half].written(tile) = words; });
    sync_block();  // both halves of every sum are written

    // Rows do not mix in the product, so a reset can drop its result afterwards.
    Pair hidden[3];
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      hidden[gate] = keep_if(!now.reset, total(sums[gate], place)) + bias[gate];
    }
    const Pair before = keep_if(!now.reset, state);
    const Gates<Pair> gates = open_gates<Math>(unpack(now.r) + hidden[0], unpack(now.z) + hidden[1],
                                               unpack(now.n), hidden[2]);
    const Pair after = next_state(gates, before);
    state = now.step.live ? after : state;
    publish(shared.states, place, index + 1, state);

    // These go out while the state is under way.
    if (place.exists(layout, now.step)) {
      place.store(place.at(walk.output, layout, now.step.position, 1),
                  keep_if(now.step.live, state));
    }
    if (now.step.live && walk.slots == kSavedSlots) {
      Element* saved = place.at(walk.gates, layout, now.step.position, kSavedSlots);
      const Pair slots[kSavedSlots] = {gates.r, gates.z, gates.n, gates.hidden_n, before};
#pragma unroll
      for (int slot = 0; slot < kSavedSlots; ++slot) {
        place.store(saved + slot * kHidden, slots[slot]);
      }
    }
  }

  if (place.in_batch) place.store(place.at(walk.h_n, layout), state);
  shared.states.receive(place.steps);  // unused, but it must land before the block leaves
  shared.states.close();
}

}  // namespace fastgru

FASTGRU_KERNEL(fastgru_cluster_forward, fastgru::ForwardWalk) { fastgru::walk_forward(arguments); }
