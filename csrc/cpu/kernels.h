// What the bindings and the kernels share. The kernels are compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "../gates.h"

namespace fastgru {

using Index = std::int64_t;

enum class Type { float32, bfloat16, float16 };

// Everything defined in this header is always inlined: an out-of-line copy built for one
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

// A line for each step (or direction) and row. Packed input has `starts`, a step's first position.
struct Lines {
  Line first;
  Index outer_step = 0, row_step = 0;
  const Index* starts = nullptr;

  FASTGRU_INLINE explicit operator bool() const { return first.data; }
  FASTGRU_INLINE Index offset(Index outer, Index row) const {
    return (starts ? starts[outer] * row_step : outer * outer_step) + row * row_step;
  }
  FASTGRU_INLINE Line at(Index outer, Index row) const { return first.from(offset(outer, row)); }
  FASTGRU_INLINE Line at_if_present(Index outer, Index row) const {
    return first.data ? at(outer, row) : Line{};
  }
};

// The rows ranked from the longest to the shortest, so that a step's live rows are its first ranks.
// Positions count live steps only, by step and then by rank. Dense input has no tables.
struct Schedule {
  Index steps, batch;
  const Index* order = nullptr;    // rank to row
  const Index* lengths = nullptr;  // by rank
  const Index* starts = nullptr;   // steps + 1 entries: each step's first position
  const bool* resets = nullptr;
  bool packed = false;

  FASTGRU_INLINE Index row(Index rank) const { return order ? order[rank] : rank; }
  FASTGRU_INLINE Index length(Index rank) const { return lengths ? lengths[rank] : steps; }
  FASTGRU_INLINE Index start(Index step) const { return starts ? starts[step] : step * batch; }
  FASTGRU_INLINE Index live(Index step) const { return start(step + 1) - start(step); }
  FASTGRU_INLINE bool is_reset(Index step, Index rank) const {
    return resets && resets[(packed ? starts[step] : step * batch) + row(rank)];
  }
};

enum class Format { float32, bfloat16, float16, int8 };  // a Type, or more
enum StripHeader { kStripBias, kStripScale, kStripSum, kStripHeaders };

// A frozen matrix, as `fastgru/backends/cpu/strips.py` packs it: a strip for each vector of units
// and then each gate. A strip has its header, of which floats have only the bias, and then a line
// for each input. In int8 a line has four inputs, and a lane holds one unit's weights for them.
struct Strips {
  const char* data = nullptr;
  Format format = Format::float32;

  static FASTGRU_INLINE Index per_lane(Format format) {
    return format == Format::float32 ? 1 : format == Format::int8 ? 4 : 2;
  }
  static FASTGRU_INLINE Index vectors(Format format, Index depth) {
    return (format == Format::int8 ? kStripHeaders : 1) + ceil_div(depth, per_lane(format));
  }
};

enum Operand { kInput, kState };

struct Weights {
  Matrix input, hidden;
  Line input_bias, hidden_bias;
  Strips frozen[2] = {};  // by operand, in the place of the rest
};

// Which of the processor's dot products a layer uses. Those in bfloat16 round their operands.
struct Dots {
  bool int8 = false, bfloat16 = false;
};

// The state is saved as it was before any decay. With the reset before the product, kSavedHiddenN
// holds that product's operand. kSavedRead, what the hidden products read, is there only where it
// differs from the state.
enum Saved { kSavedR, kSavedZ, kSavedN, kSavedHiddenN, kSavedState, kSavedRead };

// `Form` and `Multipliers` in `fastgru/backends/interface.py` define the step.
struct Layer {
  Schedule schedule;
  Index features, hidden, directions;
  Lines x;
  Weights weights[2];
  float* saved;    // (directions, planes(), capacity, hidden) by position; null in inference
  Index capacity;  // the positions of x, dead ones included
  bool reset_before = false, relu = false;
  Lines decay = {}, hold[2] = {};  // by step and row
  Lines recurrent_mask = {};       // by direction and row
  Lines dropout_mask = {};         // like the output, which it scales
  Dots dots = {};

  FASTGRU_INLINE bool frozen() const { return weights[0].frozen[kInput].data; }
  FASTGRU_INLINE Index depth(Operand operand) const {
    return operand == kInput ? features : hidden;
  }
  // The depth of a float32 product that would take as much time and memory.
  FASTGRU_INLINE Index cost(Operand operand) const {
    const Index per_lane = dots.bfloat16 ? 2 : Strips::per_lane(weights[0].frozen[operand].format);
    return ceil_div(depth(operand), per_lane);
  }
  FASTGRU_INLINE bool scales_state() const { return decay || recurrent_mask; }
  FASTGRU_INLINE bool plain() const { return !(reset_before || relu || hold[0] || scales_state()); }
  FASTGRU_INLINE Saved read_plane() const { return scales_state() ? kSavedRead : kSavedState; }
  FASTGRU_INLINE Index planes() const { return read_plane() + 1; }
  FASTGRU_INLINE float* saved_at(Index direction, int plane, Index position) const {
    return saved + ((direction * planes() + plane) * capacity + position) * hidden;
  }
};

struct Forward {
  Lines h0, output, h_n;
};

// The results are dense, and float32 but for the weight matrices'. Absent ones are not computed.
struct Backward {
  Lines grad_output, grad_h_n, grad_x, grad_h0;
  Weights grad_weights[2];
  // These are added to. Their lines have a value for each unit, or one for the sum of all.
  Lines grad_decay = {}, grad_hold[2] = {};
  // So many gradients follow each other in grad_weights, each of an equal run of rows.
  Index groups = 1;
};

enum Statistic { kLoss, kMaximum, kLogSum, kStatistics };

struct ClassWeights {
  const float* each = nullptr;  // null if every class weighs 1
  float mean = 1;
};

struct Loss {
  Matrix logits;
  const Index* classes;  // of each row; negative where it is masked
  float smoothing;
  float* statistics;  // (kStatistics, rows)
  ClassWeights class_weights = {};
};

// The loss of `hidden @ weight.T + bias`. Only the live rows are listed.
struct LinearLoss {
  Matrix hidden, weight;
  Line bias;
  const Index* classes;
  float smoothing;
  ClassWeights class_weights;
  const float* scales;  // of each row's loss, in the gradients
  float* losses;        // to fill, like the dense float32 gradients that are present
  Matrix grad_hidden, grad_weight;
  float* grad_bias;
};

struct Kernels {
  Index lanes;
  void (*layer_forward)(const Layer&, const Forward&, int threads);
  void (*layer_backward)(const Layer&, const Backward&, int threads);
  void (*loss_forward)(const Loss&, int threads);
  void (*loss_backward)(const Loss&, const float* scales, const Matrix& out, int threads);
  void (*linear_loss)(const LinearLoss&, int threads);
};

}  // namespace fastgru
