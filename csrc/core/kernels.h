// What the rest of the core shares with the kernels, which are compiled for each instruction set.
#pragma once

#ifdef FASTGRU_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

#include "core.h"

namespace fastgru {

// Hands out consecutive buffers of a workspace, on cache lines. Without one it only measures.
class Arena {
 public:
  FASTGRU_INLINE explicit Arena(void* workspace) : block_(static_cast<char*>(workspace)) {}

  template <class T>
  FASTGRU_INLINE T* take(Index count) {
    T* const buffer = block_ ? reinterpret_cast<T*>(block_ + bytes_) : nullptr;
    bytes_ += round_up(count * sizeof(T), 64);
#ifdef FASTGRU_SANITIZE
    bytes_ += 64;  // a poisoned gap, so that an overrun shows
    if (block_) __asan_poison_memory_region(buffer, block_ + bytes_ - (char*)buffer);
    if (block_) __asan_unpoison_memory_region(buffer, count * sizeof(T));
#endif
    return buffer;
  }
  FASTGRU_INLINE Index bytes() const { return bytes_; }
  FASTGRU_INLINE bool only_measures() const { return !block_; }

 private:
  char* block_;
  Index bytes_ = 0;
};

// A private slice of the workspace for each of several parts, large enough for layout(arena).
class Slices {
 public:
  template <class Layout>
  FASTGRU_INLINE Slices(Arena& memory, Index parts, const Layout& layout) {
    Arena measured(nullptr);
    layout(measured);
    stride_ = round_up(measured.bytes(), 128);
    first_ = memory.take<char>(parts * stride_);
  }
  FASTGRU_INLINE void* operator[](Index part) const { return first_ + part * stride_; }

 private:
  char* first_;
  Index stride_;
};

// The state is saved as it was before any decay. With the reset before the product, kSavedHiddenN
// holds that product's operand. kSavedRead, what the hidden products read, is there only where it
// differs from the state.
enum Saved { kSavedR, kSavedZ, kSavedN, kSavedHiddenN, kSavedState, kSavedRead };

// One layer, as a stack of its own. `saved` is (directions, planes(), capacity, hidden).
struct Layer : Gru, Input {
  FASTGRU_INLINE bool paired() const {
    return round_to_bfloat16 && set.bfloat16_dots && !weights->input.frozen.data;
  }
  // The K of a float32 product that would take as much time and memory.
  FASTGRU_INLINE Index cost(const Linear& linear, Index inputs) const {
    return paired() ? ceil_div(inputs, 2) : linear.frozen.cost(inputs);
  }
  FASTGRU_INLINE bool scales_state() const { return decay || recurrent_mask; }
  FASTGRU_INLINE bool plain() const { return !(reset_before || relu || hold[0] || scales_state()); }
  FASTGRU_INLINE Saved read_plane() const { return scales_state() ? kSavedRead : kSavedState; }
  FASTGRU_INLINE Index planes() const { return read_plane() + 1; }
  FASTGRU_INLINE Index plane_floats() const { return schedule.capacity() * hidden; }
  FASTGRU_INLINE float* saved_at(Index direction, int plane, Index position) const {
    return saved + (direction * planes() + plane) * plane_floats() + position * hidden;
  }
};

// Given an Arena that only measures, a kernel returns the bytes that it needs, and does no more.
// `scales` has each row's factor in the gradient. `linear_loss` takes live rows only.
struct Kernels {
  Index lanes;
  Index (*linear_forward)(const FrozenLinear&, const Matrix&, float* output, Threads, Arena);
  Index (*layer_forward)(const Gru&, const Input&, const Forward&, Threads, Arena);
  TinyStep::Kernel (*tiny_kernel)(const Gru&);  // null unless the layer is tiny
  Index (*layer_backward)(const Layer&, const Backward&, Threads, Arena);
  void (*loss_forward)(const Loss&, Threads);
  void (*loss_backward)(const Loss&, const Line& scales, const Matrix& out, Threads);
  Index (*linear_loss)(const LinearLoss&, float* scales, float* losses, Threads, Arena);
};

}  // namespace fastgru
