#include "matrix.h"

#include <algorithm>
#include <cmath>

namespace fastgru::c {
namespace {

static_assert(FASTGRU_FLOAT32 == int(Format::float32) && FASTGRU_INT8 == int(Format::int8) &&
              FASTGRU_BFLOAT16 == int(Format::bfloat16) && FASTGRU_FLOAT16 == int(Format::float16));

constexpr float kLargestByte = 127;

template <class Value, class Test>
bool all_pass(const void* values, Index count, const Test& test) {
  return std::all_of(static_cast<const Value*>(values), static_cast<const Value*>(values) + count,
                     test);
}

// The kernels rely on what `freeze` guarantees of the weights that it stores.
fastgru_status check_values(const fastgru_matrix& matrix, Index rows, Index inputs) {
  const Index count = rows * inputs;
  if (matrix.dtype == FASTGRU_FLOAT32) return kOk;
  if (matrix.dtype != FASTGRU_INT8) {
    const int infinity = matrix.dtype == FASTGRU_FLOAT16 ? 0x7c00 : 0x7f80;
    const auto is_finite = [&](std::uint16_t bits) { return (bits & infinity) != infinity; };
    if (all_pass<std::uint16_t>(matrix.weight, count, is_finite)) return kOk;
    return bad("a weight is not finite in 16 bits");
  }
  if (!all_pass<std::int8_t>(matrix.weight, count, [](int value) { return value >= -127; }))
    return bad("an int8 weight must be at least -127");
  if (!all_pass<float>(matrix.scale, rows, [](float x) { return std::isfinite(x) && x >= 0; }))
    return bad("a scale must be finite and not negative");
  return kOk;
}

// The bits of the nearest 16-bit float, with ties to even. Too large a value gives infinity.
std::uint16_t to_16_bits(float value, int dtype) {
  const int fraction_bits = dtype == FASTGRU_FLOAT16 ? 10 : 7;
  const int least_exponent = dtype == FASTGRU_FLOAT16 ? -14 : -126;
  const double size = std::abs(value);
  const int exponent = std::max(std::ilogb(size), least_exponent);
  // The significand's leading bit carries into the exponent, which denormal numbers leave at 0.
  const Index bits = (Index(exponent - least_exponent) << fraction_bits) +
                     std::lrint(std::scalbn(size, fraction_bits - exponent));
  const Index infinity = 0x7fff >> fraction_bits << fraction_bits;
  return std::signbit(value) << 15 | min(bits, infinity);
}

// Float32 weights in fewer bits. They equal those of `Stored.of` in Python, which has to work
// without the C++ code.
class RoundedMatrix {
 public:
  fastgru_matrix matrix;

  RoundedMatrix(const fastgru_matrix& given, Index rows, Index inputs) : matrix(given) {
    const float* const weights = static_cast<const float*>(given.weight);
    matrix.dtype = given.round_to;
    if (matrix.dtype == FASTGRU_INT8) {
      bytes_.resize(rows * inputs), scales_.resize(rows);
      for (Index row = 0; row < rows; ++row)
        scales_[row] = to_bytes(weights + row * inputs, inputs, &bytes_[row * inputs]);
      matrix.weight = bytes_.data(), matrix.scale = scales_.data();
    } else {
      halves_.resize(rows * inputs);
      for (Index i = 0; i < rows * inputs; ++i) halves_[i] = to_16_bits(weights[i], matrix.dtype);
      matrix.weight = halves_.data();
    }
  }

 private:
  // Returns the row's scale.
  static float to_bytes(const float* row, Index inputs, std::int8_t* bytes) {
    float largest = 0;
    for (Index i = 0; i < inputs; ++i) largest = std::max(largest, std::abs(row[i]));
    const float scale = largest / kLargestByte;
    for (Index i = 0; i < inputs && scale > 0; ++i)
      bytes[i] = std::lrint(std::clamp(row[i] / scale, -kLargestByte, kLargestByte));
    return scale;
  }

  std::vector<std::int8_t> bytes_;
  std::vector<float> scales_;
  std::vector<std::uint16_t> halves_;
};

bool is_dtype(int dtype) { return dtype >= FASTGRU_FLOAT32 && dtype <= FASTGRU_INT8; }

}  // namespace

fastgru_status check_sizes(Index inputs, Index units) {
  if (min(inputs, units) < 1)
    return bad("there must be at least one input, and one unit or output");
  if (max(inputs, units) > FASTGRU_MAX_SIZE) return too_large("a size is past FASTGRU_MAX_SIZE");
  return kOk;
}

fastgru_status PackedMatrix::pack(const fastgru_matrix& matrix, Index gates, Index units,
                                  Index inputs) {
  const Index rows = gates * units;
  if (!matrix.weight) return bad("a weight matrix is NULL");
  if (!is_dtype(matrix.dtype) || !is_dtype(matrix.round_to)) return bad("a dtype is unknown");
  if ((matrix.dtype == FASTGRU_INT8) != bool(matrix.scale))
    return bad("int8 weights need their scales, and other weights have none");
  if (max(matrix.dtype, matrix.round_to) == FASTGRU_INT8 && inputs > FASTGRU_MAX_INT8_INPUTS)
    return too_large("an int8 matrix has more than FASTGRU_MAX_INT8_INPUTS inputs");
  if (matrix.round_to) {
    if (matrix.dtype != FASTGRU_FLOAT32) return bad("only float32 weights can be rounded");
    if (!all_pass<float>(matrix.weight, rows * inputs, [](float x) { return std::isfinite(x); }))
      return bad("only finite weights can be rounded");
    RoundedMatrix rounded(matrix, rows, inputs);
    rounded.matrix.round_to = 0;
    return pack(rounded.matrix, gates, units, inputs);
  }
  if (const fastgru_status status = check_values(matrix, rows, inputs); status.code) return status;

  const StoredMatrix stored = {.values = matrix.weight,
                               .format = Format(matrix.dtype),
                               .hidden = units,
                               .inputs = inputs,
                               .bias = matrix.bias,
                               .scale = matrix.scale,
                               .gates = gates};
  const InstructionSet& set = instruction_sets().front();
  memory_.resize(packed_bytes(set, stored) + kSlack);
  strips_ = fastgru::pack(set, stored, on_cache_line(memory_.data()));
  return kOk;
}

}  // namespace fastgru::c
