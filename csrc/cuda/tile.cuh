// Who computes what. A cluster walks 8 rows in one direction, a block owns kUnits of their hidden
// units, and a thread one pair of units in one row. Units past kHidden are padding, held at zero.
#pragma once

#include "pairs.cuh"

namespace fastgru {

constexpr int kHidden = FASTGRU_HIDDEN;
constexpr int kRows = 8;
constexpr int kUnits = 2 * kThreads / kRows;
constexpr int kPadded = kUnits * kBlocks;
constexpr int kSavedSlots = 5;
constexpr int kPrefetchDistance = 6;  // steps; enough to hide a miss behind the shortest ones
static_assert(kUnits % 32 == 0 && kHidden <= kPadded);

// The arguments of both kernels start with this. Every field of theirs is 8 bytes wide.
struct Layout {
  long long steps, batch, directions;
  const long long* offsets;
  const long long* lengths;
  const unsigned char* reset;
  const Element* w_hh[2];
};

FASTGRU_INLINE bool is_unit(unsigned unit) { return kHidden == kPadded || unit < kHidden; }

// Whether every run of N words in a row of kHidden elements is aligned, and whole or absent.
template <int N>
constexpr bool kWholeRuns = kHidden % (N * kPerWord) == 0;

// N words at `from`, element `first` of a row. Zeros past the row's end, or if it is not `there`.
template <int N>
FASTGRU_INLINE Words<N> load_run(const Element* from, unsigned first, bool there) {
  Words<N> words{};
  if constexpr (kWholeRuns<N>) {
    if (there && is_unit(first)) words = *reinterpret_cast<const Words<N>*>(from);
  } else {
#pragma unroll
    for (int i = 0; i < N * kPerWord; ++i) {
      if (there && is_unit(first + i)) words.at[i / kPerWord] |= Word{from[i]} << i % kPerWord * 16;
    }
  }
  return words;
}

// One step of a thread's row.
struct Step {
  unsigned position;
  bool live;
};

// A thread's place. A warp has 16 pairs of 2 rows, so that it reads and writes whole sectors.
struct Place {
  unsigned rank, direction;
  unsigned row, pair;        // within the block
  unsigned batch_row, unit;  // within the layer; the pair's first unit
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

  static FASTGRU_INLINE unsigned length_of(const Layout& layout, unsigned row) {
    const long long length = layout.lengths ? layout.lengths[row] : layout.steps;
    return length < 0 ? 0 : length < layout.steps ? length : layout.steps;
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

  // The thread's pair in the step's first slot of (positions, directions, slots, kHidden).
  template <class T>
  FASTGRU_INLINE T* at(T* tensor, const Layout& layout, Step step, unsigned slots) const {
    // Split so that a step costs one wide multiply-add: the rest is the same at every step.
    const unsigned stride = static_cast<unsigned>(layout.directions) * slots * kHidden * sizeof(T);
    const char* first =
        reinterpret_cast<const char*>(tensor + (direction * slots * kHidden + unit));
    return (T*)(first + static_cast<unsigned long long>(step.position) * stride);
  }

  // The thread's pair in a tensor of (directions, batch, kHidden).
  template <class T>
  FASTGRU_INLINE T* at(T* states, const Layout& layout) const {
    return states + (direction * layout.batch + batch_row) * kHidden + unit;
  }

  // Choosing, where an index would move the array to local memory.
  FASTGRU_INLINE const Element* of(const Element* const (&directions)[2]) const {
    return direction ? directions[1] : directions[0];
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
