// The interface of the core: GRUs and losses on a CPU, with no Python and no PyTorch.
//
// The core owns no memory and no threads. Given a null `workspace`, a function only returns the
// bytes that it needs there, aligned to 64. Sizes are not checked: the caller vouches for them.
#pragma once

#include <span>

#include "float_mode.h"
#include "packed.h"
#include "threads.h"

namespace fastgru {

struct Kernels;

// One build of the kernels, and which of its optional instructions they may use.
struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  Index lanes;  // the floats in a vector
  bool int8_dots = false, bfloat16_dots = false;
};

// Those that this processor runs, the best first.
std::span<const InstructionSet> instruction_sets();

// A dense matrix of (gates * hidden, inputs) as PyTorch lays it out, with an optional bias for each
// row. In int8 each row has a scale too, and no value is -128.
struct StoredMatrix {
  const void* values;
  Format format;
  Index hidden, inputs;
  const float *bias, *scale = nullptr;
  Index gates = 3;  // 1 for a linear layer, whose outputs are then `hidden`
};

// Packs a matrix for `set` alone, into `packed_bytes` of memory. Both read the values, since a
// matrix with enough blocks of zeros is packed without them.
Index packed_bytes(const InstructionSet& set, const StoredMatrix& matrix);
Strips pack(const InstructionSet& set, const StoredMatrix& matrix, void* memory);

// A linear layer, packed with one gate. Running it changes nothing here.
struct FrozenLinear {
  Index outputs, inputs;
  InstructionSet set;
  Strips weights;
};

// Fills the dense (rows, outputs) `output` with `x @ weight.T + bias`. It may not overlap `x`.
Index linear_forward(const FrozenLinear& layer, const Matrix& x, float* output, Threads threads,
                     void* workspace);

// Live weights, which each run packs for itself, or in their place the strips that `pack` made.
struct Linear {
  Matrix weight;
  Line bias;
  Strips frozen;
};

// Those of one layer and direction.
struct Weights {
  Linear input, hidden;
};

// A stack of layers. Running it changes nothing here, so threads may share one.
struct Gru {
  Index layers = 1, directions = 1, features, hidden;
  bool reset_before = false, relu = false;
  bool round_to_bfloat16 = false;  // the operands of live products, if `set` has such dot products
  InstructionSet set;
  const Weights* weights;  // for each layer and then each direction; all live or all frozen
};

// The rows ranked from the longest to the shortest, so that a step's live rows are its first ranks.
// Positions count live steps only, by step and then by rank. Rows of equal length need no tables.
struct Schedule {
  Index steps, batch;
  const Index* order = nullptr;    // rank to row
  const Index* lengths = nullptr;  // by rank
  const Index* starts = nullptr;   // steps + 1 entries: each step's first position
  const bool* resets = nullptr;
  bool packed = false;

  // Fills the tables for rows of these lengths, in memory for `2 * batch + steps + 1` entries.
  void rank_rows(const Index* row_lengths, Index* tables);

  FASTGRU_INLINE Index row(Index rank) const { return order ? order[rank] : rank; }
  FASTGRU_INLINE Index length(Index rank) const { return lengths ? lengths[rank] : steps; }
  FASTGRU_INLINE Index start(Index step) const { return starts ? starts[step] : step * batch; }
  FASTGRU_INLINE Index live(Index step) const { return start(step + 1) - start(step); }
  FASTGRU_INLINE Index positions() const { return start(steps); }
  // The positions of the input, padding included.
  FASTGRU_INLINE Index capacity() const { return packed ? positions() : steps * batch; }
  FASTGRU_INLINE bool is_reset(Index step, Index rank) const {
    return resets && resets[(packed ? starts[step] : step * batch) + row(rank)];
  }
};

// What forward and backward both read. `Multipliers` in `fastgru/backends/interface.py` defines
// the optional factors.
struct Input {
  Schedule schedule;
  Lines x;                         // by step and row
  float* saved = nullptr;          // `saved_floats` that forward fills for backward
  Lines decay = {}, hold[2] = {};  // by step and row; `hold` for each direction
  Lines recurrent_mask = {};       // by direction and row
  Lines dropout_mask = {};         // like the output; it scales what a layer passes up
};

// The states are by direction and row, and optional. Results are dense and of the input's type.
struct Forward {
  Lines h0, output, h_n;
};

// The results are dense, and float32 but for the weight matrices'. Absent ones are not computed.
struct Backward {
  Lines grad_output, grad_h_n, grad_x, grad_h0;
  const Weights* grad_weights = nullptr;
  // These are added to. Their lines have a value for each unit, or one for the sum of all.
  Lines grad_decay = {}, grad_hold[2] = {};
  // So many gradients follow each other in grad_weights, each of an equal run of rows.
  Index groups = 1;
};

Index saved_floats(const Gru& gru, const Input& input);
Index forward(const Gru& gru, const Input& input, const Forward& io, Threads threads,
              void* workspace);
Index backward(const Gru& gru, const Input& input, const Backward& io, Threads threads,
               void* workspace);

// One step of one row of a tiny layer, on packed weights and dense floats. The new state goes to
// `output` and, unless that is null, to `copy`, which may be `state`.
struct TinyStep {
  using Kernel = void (*)(const TinyStep&);

  const Weights* weights;
  Index features, hidden;
  const float *x, *state;
  float *output, *copy = nullptr, *saved = nullptr;
  Index plane_floats = 0;
};

// A plan to keep for a stream that comes one step of one row at a time, with no per-step options.
// It gives the bits of `forward` and needs no workspace. It is false unless the layers are tiny.
class StepPlan {
 public:
  StepPlan() = default;
  explicit StepPlan(const Gru& gru);

  FASTGRU_INLINE explicit operator bool() const { return kernel_; }
  // `state` is (layers, hidden), and is updated in place.
  FASTGRU_INLINE void operator()(const Gru& gru, const float* x, float* state,
                                 float* output) const {
    const ScopedFloatMode mode(kFlushingMode);
    const Index hidden = gru.hidden;
    kernel_({gru.weights, gru.features, hidden, x, state, output, state});
    for (Index layer = 1; layer < gru.layers; ++layer, state += hidden)
      kernel_({gru.weights + layer, hidden, hidden, state, state + hidden, output, state + hidden});
  }

 private:
  TinyStep::Kernel kernel_ = nullptr;
};

enum class Reduction { none, sum, mean };

// `Targets` in `fastgru/backends/loss_interface.py` describes these.
struct Labels {
  Index rows, steps;
  const Index *classes, *lengths = nullptr;
  const float* class_weights = nullptr;
  Index ignore_index = -100;
  float smoothing = 0;
  Reduction reduction = Reduction::mean;
};

// Labels whose `classes` are -1 at each masked row.
struct Targets : Labels {
  Index live = 0;
  float divisor = 1, mean_class_weight = 1;

  // `table` receives the classes. Throws std::out_of_range unless each live one is in range.
  Targets(const Labels& labels, Index class_count, Index* table);
};

enum Statistic { kLoss, kMaximum, kLogSum, kStatistics };

struct Loss {
  Matrix logits;
  Targets targets;
  float* statistics;  // (kStatistics, rows), which forward fills for backward
};

// The loss of `hidden @ weight.T + bias`, and those of its dense float32 gradients that are
// present.
struct LinearLoss {
  Matrix hidden, weight;
  Line bias;
  Targets targets;
  Matrix grad_hidden, grad_weight;
  float* grad_bias;
};

// `result` and `grad` are float32, with one value or, without reduction, one for each row.
void loss_forward(const InstructionSet& set, const Loss& loss, float* result, Threads threads);
void loss_backward(const InstructionSet& set, const Loss& loss, const Line& grad,
                   const Matrix& grad_logits, Threads threads);
Index linear_loss(const InstructionSet& set, const LinearLoss& layer, const Line& grad,
                  float* result, Threads threads, void* workspace);

}  // namespace fastgru
