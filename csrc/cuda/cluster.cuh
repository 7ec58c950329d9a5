// Who computes what in the cluster kernel. A cluster walks 8 rows in one direction, a block owns
// kUnits of their hidden units, and a thread one pair of units in one row.
#pragma once

#include "walk.cuh"

namespace fastgru {

constexpr int kRows = 8;
constexpr int kPrefetchDistance = 6;  // steps; enough to hide a miss behind the shortest ones
static_assert(kUnits * kRows == 2 * kThreads);

// One step of a thread's row.
struct Step {
  unsigned position;
  bool live;
};

// A thread's place. A warp has 16 pairs of 2 rows, so that it reads and writes whole sectors.
struct Place : Cursor {
  unsigned rank;
  unsigned row, pair;  // within the block
  unsigned steps, length;
  bool in_batch;

  FASTGRU_INLINE explicit Place(const Layout& layout) {
    const unsigned first_row = block_x() / kBlocks * kRows;
    rank = block_x() % kBlocks;
    direction = block_y();
    row = thread_index() / kUnits * 2 + thread_index() % 2;
    pair = thread_index() % kUnits / 2;
    batch_row = first_row + row;
    unit = rank * kUnits + 2 * pair;
    in_batch = batch_row < layout.batch;
    // Packed rows are sorted, and have no dead positions to fill: stop with the tile's first.
    steps = layout.offsets ? length_of(layout, first_row) : layout.steps;
    length = in_batch ? length_of(layout, batch_row) : 0;
  }

  // The walk's step number `index`. Those past the walk's end are dead.
  FASTGRU_INLINE Step step(const Layout& layout, unsigned index, bool descending) const {
    const unsigned t = descending ? steps - 1 - index : index;
    const bool live = t < length && index < steps;
    unsigned offset = t * static_cast<unsigned>(layout.batch);
    if (layout.offsets && live) offset = layout.offsets[t];
    return {offset + batch_row, live};
  }

  // Whether the step has a position: a dead one has, unless the input is packed.
  FASTGRU_INLINE bool exists(const Layout& layout, Step step) const {
    return step.live || (in_batch && !layout.offsets);
  }

  FASTGRU_INLINE Packed load(const Element* from, bool there) const {
    return load_run<kPairWords>(from, unit, there);
  }

  FASTGRU_INLINE void store(Element* to, Pair values) const {
    const Packed packed = pack(values);
    if constexpr (kWholeRuns<kPairWords>) {
      if (has(0)) *reinterpret_cast<Packed*>(to) = packed;
    } else {
      if (has(0)) to[0] = packed.at[0];
      if (has(1)) to[1] = kPerWord == 2 ? packed.at[0] >> 16 : packed.at[kPairWords - 1];
    }
  }

  // Eight neighbouring pairs share a sector or two, so each fetches another slot for all of them.
  FASTGRU_INLINE unsigned prefetched_slot() const { return pair % 8; }

  FASTGRU_INLINE void prefetch_pair(const Element* from, bool there) const {
    if (there && has(0)) prefetch(from);
  }

  FASTGRU_INLINE bool has(unsigned which) const { return is_unit(unit + which); }

  // Padding has zero weights, but zero times an infinite state or gradient is NaN.
  FASTGRU_INLINE Packed operand(Pair values) const {
    return as_operand(pack({has(0) ? values.first : 0.0f, has(1) ? values.second : 0.0f}));
  }
};

FASTGRU_INLINE Word reset_at(const Layout& layout, Step step) {
  return layout.reset && step.live ? layout.reset[step.position] : 0;
}

}  // namespace fastgru
