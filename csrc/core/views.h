// Strided views of the caller's arrays.
#pragma once

#include <cstdint>

#include "../gates.h"

namespace fastgru {

using Index = std::int64_t;

enum class Type { float32, bfloat16, float16 };

// All that the kernels use from shared headers is always inlined: an out-of-line copy built for one
// instruction set could be the one that the linker keeps for all.
FASTGRU_INLINE Index min(Index a, Index b) { return a < b ? a : b; }
FASTGRU_INLINE Index max(Index a, Index b) { return a > b ? a : b; }
FASTGRU_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
FASTGRU_INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// One axis of a matrix: a stride in elements, or a table of offsets that gathers and scatters.
struct Axis {
  Index size, step;
  const Index* offsets = nullptr;

  FASTGRU_INLINE Index operator[](Index i) const { return offsets ? offsets[i] : i * step; }
  FASTGRU_INLINE bool dense() const { return !offsets && step == 1; }
};

// A strided line of numbers. Null data is an absent tensor.
struct Line {
  void* data = nullptr;
  Type type = Type::float32;
  Axis axis = {0, 1};

  FASTGRU_INLINE Line from(Index offset) const {
    return {static_cast<char*>(data) + offset * (type == Type::float32 ? 4 : 2), type, axis};
  }
  FASTGRU_INLINE bool plain() const { return type == Type::float32 && axis.dense(); }
  FASTGRU_INLINE float* floats() const { return static_cast<float*>(data); }
};

// A matrix is its first row and the axis that leads to the others.
struct Matrix {
  Line first;
  Axis rows = {0, 0};

  FASTGRU_INLINE Line row(Index i) const { return first.from(rows[i]); }
  FASTGRU_INLINE Index columns() const { return first.axis.size; }
  FASTGRU_INLINE Matrix transposed() const { return {{first.data, first.type, rows}, first.axis}; }
};

FASTGRU_INLINE Matrix dense(void* floats, Index rows, Index columns) {
  return {{floats, Type::float32, {columns, 1}}, {rows, columns}};
}

// A line for each step (or direction) and row. Packed input has `starts`, a step's first position.
struct Lines {
  Line first;
  Index outer_step = 0, row_step = 0;
  const Index* starts = nullptr;
  Index layer_step = 0;  // to the same lines of the next layer

  FASTGRU_INLINE explicit operator bool() const { return first.data; }
  FASTGRU_INLINE Index offset(Index outer, Index row) const {
    return (starts ? starts[outer] * row_step : outer * outer_step) + row * row_step;
  }
  FASTGRU_INLINE Line at(Index outer, Index row) const { return first.from(offset(outer, row)); }
  FASTGRU_INLINE Line at_if_present(Index outer, Index row) const {
    return first.data ? at(outer, row) : Line{};
  }
  FASTGRU_INLINE Lines of_layer(Index layer) const {
    return {first.data ? first.from(layer * layer_step) : first, outer_step, row_step, starts};
  }
};

}  // namespace fastgru
