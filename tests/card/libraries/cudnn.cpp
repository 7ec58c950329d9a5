// As much of cuDNN as `nn.GRU` and `nn.LSTM` need to lay out their weights and to be called.
#include <algorithm>

#include "machine.h"

using namespace machine;

namespace {

constexpr int kSuccess = 0, kExecutionFailed = 5000, kLstm = 2;

struct Handle {
  void* stream = nullptr;
};

struct Tensor {
  int type, rows, columns;
};

// The weights are each direction's matrices, layer by layer, and then all biases in that order.
struct Rnn {
  unsigned type, math_type;
  size_t gates, directions, input, hidden, layers;

  size_t element_bytes() const { return type == 0 ? 4 : type == 1 ? 8 : 2; }
  size_t input_of(size_t cell) const { return cell < directions ? input : directions * hidden; }

  size_t matrix_offset(size_t cell, size_t matrix) const {
    const size_t of_input = std::min(matrix, gates);
    const size_t within = hidden * (of_input * input_of(cell) + (matrix - of_input) * hidden);
    return within + (cell ? matrix_offset(cell - 1, 2 * gates) : 0);
  }

  size_t bias_offset(size_t cell, size_t bias) const {
    return matrix_offset(layers * directions, 0) + (2 * gates * cell + bias) * hidden;
  }
};

template <typename T, typename Value>
int answer(T* out, Value value) {
  if (out) *out = value;
  return kSuccess;
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return CUDNN_VERSION; }

int cudnnGetProperty(int which, int* value) {
  const int parts[] = {CUDNN_VERSION / 10000, CUDNN_VERSION / 100 % 100, CUDNN_VERSION % 100};
  return answer(value, parts[which]);
}

int cudnnCreate(Handle** out) { return answer(out, new Handle); }
int cudnnSetStream(Handle* handle, void* stream) { return answer(&handle->stream, stream); }
int cudnnCreateRNNDescriptor(Rnn** out) { return answer(out, new Rnn); }
int cudnnCreateTensorDescriptor(Tensor** out) { return answer(out, new Tensor); }
int cudnnCreateRNNDataDescriptor(Tensor** out) { return answer(out, new Tensor); }
int cudnnCreateDropoutDescriptor(Tensor** out) { return answer(out, new Tensor); }
int cudnnDropoutGetStatesSize(Handle*, size_t* bytes) { return answer(bytes, 1); }

int cudnnSetRNNDescriptor_v8(Rnn* rnn, int, int cell, int, unsigned bidirectional, int,
                             unsigned type, int, unsigned math_type, unsigned input,
                             unsigned hidden, int, unsigned layers) {
  const size_t gates = cell == kLstm ? 4 : 3;
  return answer(rnn, Rnn{type, math_type, gates, 1 + bidirectional, input, hidden, layers});
}

int cudnnGetRNNWeightSpaceSize(Handle*, Rnn* rnn, size_t* bytes) {
  return answer(bytes, rnn->bias_offset(rnn->layers * rnn->directions, 0) * rnn->element_bytes());
}

int cudnnGetRNNWeightParams(Handle*, Rnn* rnn, unsigned cell, size_t, char* weights, unsigned index,
                            Tensor* matrix, char** matrix_address, Tensor* bias,
                            char** bias_address) {
  const int type = rnn->type, rows = rnn->hidden;
  answer(matrix, Tensor{type, rows, index < rnn->gates ? int(rnn->input_of(cell)) : rows});
  answer(bias, Tensor{type, rows, 1});
  answer(matrix_address, weights + rnn->matrix_offset(cell, index) * rnn->element_bytes());
  return answer(bias_address, weights + rnn->bias_offset(cell, index) * rnn->element_bytes());
}

int cudnnGetTensorNdDescriptor(Tensor* tensor, int, int* type, int* rank, int* sizes,
                               int* strides) {
  std::ranges::copy(std::vector{1, tensor->rows, tensor->columns}, sizes);
  std::ranges::copy(std::vector{tensor->rows * tensor->columns, tensor->columns, 1}, strides);
  answer(rank, 3);
  return answer(type, tensor->type);
}

int cudnnGetRNNTempSpaceSizes(Handle*, Rnn*, int, Tensor*, size_t* work, size_t* reserve) {
  answer(work, 1);
  return answer(reserve, 1);
}

int cudnnRNNForward(Handle* handle, Rnn* rnn) {
  runtime_card();
  Launch launch{"cudnn", __func__, handle->stream};
  launch.arguments = {rnn->type, rnn->math_type};
  return enqueue(launch) ? kExecutionFailed : kSuccess;
}

}  // extern "C"
