// The runtime's API, which PyTorch calls. Whatever is copied from a card to the host is zero.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "machine.h"

using namespace machine;

namespace {

std::mutex mutex;
auto& pinned = *new std::map<const char*, size_t, std::greater<>>;  // sizes, by first byte
thread_local cudaStream_t next_stream;                              // of a launch with <<< >>>
char opaque;  // its address serves for each handle that has no state

template <typename T, typename Value>
cudaError_t answer(T* out, Value value) {
  if (out) *out = T(value);
  return cudaSuccess;
}

int nothing() { return 0; }

unsigned long long capture_on(cudaStream_t handle) {
  const Stream* stream = created_stream(handle);
  return stream ? stream->capture : 0;
}

cudaError_t launch_aten(cudaStream_t stream) {
  runtime_card();
  return cudaError_t(enqueue({"aten", "aten", stream}));
}

}  // namespace

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_VERSION); }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorSimulated"; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the simulated card refuses";
}

// PyTorch insists on finding functions that it never calls here.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  cuGetProcAddress(name, function, CUDA_VERSION, 0, nullptr);
  if (!*function) *function = reinterpret_cast<void*>(nothing);
  return answer(found, cudaDriverEntryPointSuccess);
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* found) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDA_VERSION, flags, found);
}

// Cards

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, cards().size()); }
cudaError_t cudaGetDevice(int* card) { return answer(card, std::max(0, current_context())); }

cudaError_t cudaSetDevice(int card) {
  if (size_t(card) >= cards().size()) return cudaErrorInvalidDevice;
  set_context(card);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int card) {
  return answer(value, attribute(card, which));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, false); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int card) {
  const auto ask = [card](cudaDeviceAttr which) { return attribute(card, which); };
  *out = {.totalGlobalMem = cards().at(card).memory,
          .maxThreadsDim = {1024, 1024, 64},
          .maxGridSize = {INT32_MAX, 65535, 65535}};
  std::strcpy(out->name, cards()[card].name);
  out->major = ask(cudaDevAttrComputeCapabilityMajor);
  out->minor = ask(cudaDevAttrComputeCapabilityMinor);
  out->multiProcessorCount = ask(cudaDevAttrMultiProcessorCount);
  out->warpSize = ask(cudaDevAttrWarpSize);
  out->maxThreadsPerBlock = ask(cudaDevAttrMaxThreadsPerBlock);
  out->maxThreadsPerMultiProcessor = ask(cudaDevAttrMaxThreadsPerMultiProcessor);
  out->regsPerBlock = out->regsPerMultiprocessor = ask(cudaDevAttrMaxRegistersPerBlock);
  out->sharedMemPerBlock = ask(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = ask(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = ask(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->maxBlocksPerMultiProcessor = 16;
  out->l2CacheSize = 4 << 20;
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (const int status = check_not_capturing("cudaMalloc")) return cudaError_t(status);
  return (*address = allocate(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* address) {
  runtime_card();
  release(address);
  return cudaError_t(wait_for_card("cudaFree"));
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes();
  return answer(total, cards()[runtime_card()].memory);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  if (const int status = check_not_capturing("cudaHostAlloc")) return cudaError_t(status);
  const std::lock_guard lock(mutex);
  *address = std::malloc(bytes);
  pinned[static_cast<char*>(*address)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  const std::lock_guard lock(mutex);
  pinned.erase(static_cast<char*>(address));
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  const std::lock_guard lock(mutex);
  const auto below = pinned.lower_bound(static_cast<const char*>(address));
  const bool is_pinned = below != pinned.end() && address < below->first + below->second;
  const int card = card_holding(uint64_t(address));
  const cudaMemoryType on_host = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  *out = {card == kNone ? on_host : cudaMemoryTypeDevice, std::max(0, card)};
  out->devicePointer = out->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void*, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  if (card_holding(uint64_t(to)) == kNone) {
    std::memset(to, 0, bytes);
    tell_listener({"read", __func__});
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaError_t(wait_for_card("cudaMemcpy"));
}

// Streams, events and graphs

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return answer(stream, new Stream{runtime_card()});
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaError_t(wait_for_card(__func__)); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaError_t(wait_for_card(__func__)); }
cudaError_t cudaDeviceSynchronize() { return cudaError_t(wait_for_card(__func__)); }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaError_t(check_not_capturing(__func__)); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return answer(out, &opaque); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return answer(ms, 1); }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return answer(mode, std::exchange(capture_mode, *mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!created_stream(stream)) return cudaErrorStreamCaptureUnsupported;
  begin_capture(created_stream(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!capture_on(stream)) return cudaErrorIllegalState;
  end_capture(created_stream(stream));
  return answer(graph, &opaque);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, capture_on(stream) != 0);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  answer(id, capture_on(stream));
  answer(graph, &opaque);
  answer(dependencies, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  return answer(count, 1);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t, unsigned long long) {
  return answer(out, &opaque);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t, unsigned long long) {
  return answer(out, &opaque);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) {
  runtime_card();
  return cudaError_t(enqueue({"graph", __func__, stream}));
}

// PyTorch's own kernels

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {.maxThreadsPerBlock = 1024, .numRegs = 32};
  const int arch = cards()[runtime_card()].arch;
  out->ptxVersion = out->binaryVersion = arch == 89 ? 86 : arch;  // the wheel has no code for sm_89
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int,
                                                                   size_t, unsigned) {
  return answer(count, 1);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_aten(stream);
}

// The calls that nvcc writes for <<< >>>.
extern "C" {

void* __cudaRegisterFatBinary(void*) { return &opaque; }
cudaError_t __cudaGetKernel(void** kernel, void* function) { return answer(kernel, function); }

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return answer(&next_stream, stream);
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return answer(stream, next_stream);
}

cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_aten(stream);
}

}  // extern "C"
