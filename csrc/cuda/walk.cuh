// The arguments of every walk, and where their elements lie. `backends/triton/layer.py` says more.
#pragma once

#include "pairs.cuh"

namespace fastgru {

constexpr int kHidden = FASTGRU_HIDDEN;
constexpr int kUnits = FASTGRU_UNITS;  // of a block. Those past kHidden are padding, held at zero.
constexpr int kPadded = kUnits * kBlocks;
constexpr int kSavedSlots = 5;
constexpr int kGradientSlots = 4;
static_assert(kUnits % 32 == 0 && kHidden <= kPadded);

// Every field of these three is 8 bytes wide.
struct Layout {
  long long steps, batch, directions;
  const long long* offsets;
  const long long* lengths;
  const unsigned char* reset;
  const Element* w_hh[2];
};

struct ForwardWalk {
  Layout layout;
  const Element* b_hh[2];
  const Element* h0;
  Element* gates;
  long long slots;
  Element* output;
  Element* h_n;
};

struct BackwardWalk {
  Layout layout;
  const Element* saved;
  const Element* grad_output;
  const Element* grad_h_n;
  Element* gate_grads;
  Element* grad_h0;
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

FASTGRU_INLINE unsigned length_of(const Layout& layout, unsigned row) {
  const long long length = layout.lengths ? layout.lengths[row] : layout.steps;
  return length < 0 ? 0 : length < layout.steps ? length : layout.steps;
}

// A thread's unit, or the first of its pair, in one row of the batch and one direction.
struct Cursor {
  unsigned direction, batch_row, unit;

  // In the first slot of a position of (positions, directions, slots, kHidden).
  template <class T>
  FASTGRU_INLINE T* at(T* tensor, const Layout& layout, unsigned position, unsigned slots) const {
    // Split so that a step costs one wide multiply-add: the rest is the same at every step.
    const unsigned stride = static_cast<unsigned>(layout.directions) * slots * kHidden * sizeof(T);
    const char* first =
        reinterpret_cast<const char*>(tensor + (direction * slots * kHidden + unit));
    return (T*)(first + static_cast<unsigned long long>(position) * stride);
  }

  // In a tensor of (directions, batch, kHidden).
  template <class T>
  FASTGRU_INLINE T* at(T* states, const Layout& layout) const {
    return states + (direction * layout.batch + batch_row) * kHidden + unit;
  }

  // Choosing, where an index would move the array to local memory.
  FASTGRU_INLINE const Element* of(const Element* const (&directions)[2]) const {
    return direction ? directions[1] : directions[0];
  }
};

}  // namespace fastgru
