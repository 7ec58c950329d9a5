// Packs frozen weights, and runs a linear layer. Packing needs only the width of a vector.
#include <cstring>

#include "kernels.h"

namespace fastgru {
namespace {

constexpr Index kFewestSparseWeights = 3 * 64 * 64 + 1;     // tiny layers are faster dense
constexpr Index kMostSparseInputs = kBlockInputs * 0xffff;  // blocks are numbered in 16 bits

// `Value` is an integer as wide as a weight.
template <class Value>
class Packer {
 public:
  Packer(const StoredMatrix& matrix, Index lanes)
      : matrix_(matrix),
        lanes_(lanes),
        strips_(matrix.gates * ceil_div(matrix.hidden, lanes)),
        blocks_(ceil_div(matrix.inputs, kBlockInputs)),
        dense_length_(Strips::vectors(matrix.format, matrix.inputs)),
        sparse_{std::int32_t(matrix.hidden), std::int32_t(matrix.inputs), std::int32_t(strips_)} {
    if (matrix.gates * matrix.hidden * matrix.inputs < kFewestSparseWeights ||
        matrix.inputs > kMostSparseInputs)
      return;
    Index kept = 0;
    for (Index strip = 0; strip < strips_; ++strip) {
      const Index own = kept_blocks(strip);
      kept += own;
      sparse_.blocks += round_up(own, SparseStrips::blocks_a_step(matrix.format));
    }
    // A kept block takes longer than a dense one, and more so if it shares its vector.
    is_sparse_ = (lanes > kBlockUnits ? 4 : 3) * kept <= 2 * strips_ * blocks_ &&
                 sparse_.layout(matrix.format, lanes).end < strips_ * dense_length_;
  }

  Index bytes() const {
    const Index vectors =
        is_sparse_ ? sparse_.layout(matrix_.format, lanes_).end : strips_ * dense_length_;
    return vectors * lanes_ * sizeof(float);
  }

  Strips pack(float* memory) const {
    std::memset(memory, 0, bytes());
    if (is_sparse_)
      pack_sparse(memory);
    else
      pack_dense(memory);
    return {memory, matrix_.format, is_sparse_};
  }

 private:
  static constexpr bool kIsInt8 = sizeof(Value) == 1;
  static constexpr Index kTogether = kIsInt8 ? 4 : 1;  // the inputs in a line

  // A strip's first row of the matrix, and how many it has.
  Index first_row(Index strip) const {
    return strip % matrix_.gates * matrix_.hidden + strip / matrix_.gates * lanes_;
  }
  Index width(Index strip) const {
    return min(lanes_, matrix_.hidden - strip / matrix_.gates * lanes_);
  }
  const Value* row(Index strip, Index lane) const {
    return static_cast<const Value*>(matrix_.values) + (first_row(strip) + lane) * matrix_.inputs;
  }
  Value& place(float* lines, Index k, Index lane) const {
    Value* const values = reinterpret_cast<Value*>(lines);
    return values[(k / kTogether * lanes_ + lane) * kTogether + k % kTogether];
  }

  // Calls visit(lane, k) for each weight of the block that starts at `first_lane`.
  template <class Visit>
  void for_block(Index strip, Index first_lane, Index block, const Visit& visit) const {
    for (Index lane = first_lane; lane < min(width(strip), first_lane + kBlockUnits); ++lane)
      for (Index k = block * kBlockInputs; k < min(matrix_.inputs, (block + 1) * kBlockInputs); ++k)
        visit(lane, k);
  }

  bool is_kept(Index strip, Index first_lane, Index block) const {
    Value bits = 0;
    for_block(strip, first_lane, block, [&](Index lane, Index k) { bits |= row(strip, lane)[k]; });
    return kIsInt8 ? bits : Value(bits << 1);  // a mask turns negative weights into -0.0
  }

  Index kept_blocks(Index strip) const {
    Index most = 0;
    for (Index first_lane = 0; first_lane < lanes_; first_lane += kBlockUnits) {
      Index kept = 0;
      for (Index block = 0; block < blocks_; ++block) kept += is_kept(strip, first_lane, block);
      most = max(most, kept);
    }
    return most;
  }

  void pack_header(Index strip, float* header) const {
    for (Index lane = 0, at = first_row(strip); lane < width(strip); ++lane, ++at) {
      if (matrix_.bias) header[kStripBias * lanes_ + lane] = matrix_.bias[at];
      if (!kIsInt8) continue;
      header[kStripScale * lanes_ + lane] = matrix_.scale[at];
      std::int32_t sum = 0;
      for (Index k = 0; k < matrix_.inputs; ++k) sum += row(strip, lane)[k];
      std::memcpy(header + kStripSum * lanes_ + lane, &sum, sizeof sum);
    }
  }

  void pack_dense(float* memory) const {
    for (Index strip = 0; strip < strips_; ++strip) {
      float* const header = memory + strip * dense_length_ * lanes_;
      float* const lines = header + Strips::headers(matrix_.format) * lanes_;
      pack_header(strip, header);
      for (Index lane = 0; lane < width(strip); ++lane) {
        const Value* const values = row(strip, lane);
        for (Index k = 0; k < matrix_.inputs; ++k) place(lines, k, lane) = values[k];
      }
    }
  }

  void pack_sparse(float* memory) const {
    const SparseStrips::Layout layout = sparse_.layout(matrix_.format, lanes_);
    const Index abreast = ceil_div(lanes_, kBlockUnits);
    auto* const starts = reinterpret_cast<std::int32_t*>(memory + layout.starts * lanes_);
    auto* const columns = reinterpret_cast<std::uint16_t*>(memory + layout.columns * lanes_);
    float* const lines = memory + layout.lines * lanes_;
    std::memcpy(memory, &sparse_, sizeof sparse_);
    for (Index i = 0; i < sparse_.blocks * abreast; ++i) columns[i] = blocks_;
    for (Index strip = 0; strip < strips_; ++strip) {
      pack_header(strip, memory + (1 + strip * Strips::headers(matrix_.format)) * lanes_);
      starts[strip + 1] =
          starts[strip] + round_up(kept_blocks(strip), SparseStrips::blocks_a_step(matrix_.format));
      for (Index side = 0; side < abreast; ++side)
        for (Index block = 0, at = starts[strip]; block < blocks_; ++block) {
          if (!is_kept(strip, side * kBlockUnits, block)) continue;
          for_block(strip, side * kBlockUnits, block, [&](Index lane, Index k) {
            place(lines, at * kBlockInputs + k % kBlockInputs, lane) = row(strip, lane)[k];
          });
          columns[at++ * abreast + side] = block;
        }
    }
  }

  const StoredMatrix& matrix_;
  const Index lanes_, strips_;
  const Index blocks_, dense_length_;  // along a row, and of a strip in vectors
  SparseStrips sparse_;
  bool is_sparse_ = false;
};

template <class Use>
auto with_packer(const InstructionSet& set, const StoredMatrix& matrix, const Use& use) {
  if (matrix.format == Format::int8) return use(Packer<std::int8_t>(matrix, set.lanes));
  if (matrix.format == Format::float32) return use(Packer<std::uint32_t>(matrix, set.lanes));
  return use(Packer<std::uint16_t>(matrix, set.lanes));
}

}  // namespace

Index packed_bytes(const InstructionSet& set, const StoredMatrix& matrix) {
  return with_packer(set, matrix, [](const auto& packer) { return packer.bytes(); });
}

Strips pack(const InstructionSet& set, const StoredMatrix& matrix, void* memory) {
  return with_packer(set, matrix,
                     [&](const auto& packer) { return packer.pack(static_cast<float*>(memory)); });
}

Index linear_forward(const FrozenLinear& layer, const Matrix& x, float* output, Threads threads,
                     void* workspace) {
  const ScopedFloatMode mode(kFlushingMode);
  return layer.set.kernels->linear_forward(layer, x, output, threads, Arena(workspace));
}

}  // namespace fastgru
