// cuBLAS's handles, and the one product that fastgru calls directly.
#include <algorithm>

#include "machine.h"

using namespace machine;

namespace {

enum Status { kSuccess = 0, kAllocFailed = 3, kInvalidValue = 7, kExecutionFailed = 13 };

struct Handle {
  int card;
  void* stream = nullptr;
};

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) {
  if (fails("cublasCreate") || check_not_capturing("cublasCreate")) return kAllocFailed;
  *handle = new Handle{runtime_card()};
  return kSuccess;
}

int cublasSetStream_v2(Handle* handle, void* stream) {
  handle->stream = stream;
  return kSuccess;
}

int cublasGemmEx(Handle* handle, int transpose_a, int transpose_b, unsigned m, unsigned n,
                 unsigned k, void*, uint64_t a, int, unsigned lda, uint64_t b, int, unsigned ldb,
                 void*, uint64_t c, int, unsigned ldc, unsigned compute_type, int) {
  if (lda < std::max(1u, transpose_a ? k : m) || ldb < std::max(1u, transpose_b ? n : k) ||
      ldc < std::max(1u, m)) {
    return refuse(kInvalidValue, __func__, "a leading dimension is too small");
  }
  if (handle->card != runtime_card()) {
    return refuse(kExecutionFailed, __func__, "the handle is another card's");
  }
  Launch launch{"cublas", __func__, handle->stream};
  launch.arguments = {m, n, k, a, b, c, compute_type};
  return enqueue(launch) ? kExecutionFailed : kSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  *found = 1;
  return kSuccess;
}

}  // extern "C"
