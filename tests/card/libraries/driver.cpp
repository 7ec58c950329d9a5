// The driver's API, which Triton and the CUDA backend call. It refuses what NVIDIA's manual
// refuses.
#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "machine.h"

using namespace machine;

struct CUmod_st {
  int card;
  std::string cubin;
};

struct CUfunc_st {
  int card;
  std::string name;
  size_t binary;
  std::vector<unsigned> parameter_bytes;
  size_t static_shared, most_dynamic_shared;
};

namespace {

CUcontext context_of(int card) { return reinterpret_cast<CUcontext>(uintptr_t(card + 1)); }
int card_of(CUcontext context) { return int(reinterpret_cast<uintptr_t>(context)) - 1; }

// The section of that name, or null.
const Elf64_Shdr* section(const char* cubin, const std::string& name) {
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
  const char* names = cubin + sections[header->e_shstrndx].sh_offset;
  for (int index = 0; index < header->e_shnum; ++index) {
    if (name == names + sections[index].sh_name) return sections + index;
  }
  return nullptr;
}

// A kernel's `.nv.info` section is a list of records, with one for each parameter.
std::vector<unsigned> parameter_bytes(const char* cubin, const Elf64_Shdr& info) {
  struct Record {
    uint8_t format, kind;
    uint16_t payload_bytes;
    uint32_t unused;
    uint16_t ordinal, offset;
    uint32_t flags : 18, bytes : 14;
  };
  constexpr int kHeaderBytes = 4, kHasPayload = 4, kParameter = 0x17;
  std::vector<unsigned> sizes;
  for (size_t at = 0; at < info.sh_size;) {
    const auto& record = *reinterpret_cast<const Record*>(cubin + info.sh_offset + at);
    at += kHeaderBytes + (record.format == kHasPayload ? record.payload_bytes : 0);
    if (record.kind != kParameter) continue;
    if (sizes.size() <= record.ordinal) sizes.resize(record.ordinal + 1);
    sizes[record.ordinal] = record.bytes;
  }
  return sizes;
}

CUresult check_function(CUfunction function, size_t shared_bytes) {
  if (function->card != current_context()) {
    return CUresult(refuse(CUDA_ERROR_INVALID_HANDLE, function->name, "it is another context's"));
  }
  if (shared_bytes > function->most_dynamic_shared) {
    return CUresult(refuse(CUDA_ERROR_INVALID_VALUE, function->name, "too much shared memory"));
  }
  return CUDA_SUCCESS;
}

CUresult launch(CUfunction function, std::vector<unsigned> grid, std::vector<unsigned> block,
                unsigned shared_bytes, CUstream stream, bool cooperative, void** values) {
  if (const CUresult status = check_function(function, shared_bytes)) return status;
  const size_t blocks = size_t(grid[0]) * grid[1] * grid[2];
  const size_t threads = block[0] * block[1] * block[2];
  if (!blocks || grid[1] > 65535 || grid[2] > 65535 || !threads || threads > 1024) {
    return CUresult(refuse(CUDA_ERROR_INVALID_VALUE, function->name, "the grid or the block"));
  }
  if (cooperative && blocks > size_t(cards()[function->card].processors)) {
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  }
  std::vector<uint64_t> words;
  words.reserve(64);
  for (const unsigned bytes : function->parameter_bytes) {
    const size_t start = words.size();
    words.resize(start + (bytes + 7) / 8);
    std::memcpy(&words[start], *values++, bytes);
  }
  return CUresult(enqueue({"driver", function->name, stream, std::move(grid), std::move(block),
                           shared_bytes, cooperative, function->binary, std::move(words)}));
}

template <typename T, typename Value>
CUresult answer(T* out, Value value) {
  *out = value;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return answer(count, cards().size()); }

CUresult cuGetErrorString(CUresult, const char** text) {
  return answer(text, "the simulated card refuses");
}

CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* found) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(library, (name + std::string("_v2")).c_str());
  if (!*function) *function = dlsym(library, name);
  if (found)
    *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return size_t(index) < cards().size() ? answer(device, index) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice card) {
  return answer(value, attribute(card, which));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
  is_active(card) = true;
  return answer(context, context_of(card));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, is_active(card));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return answer(context, context_of(current_context()));
}

CUresult cuCtxGetDevice(CUdevice* card) {
  return contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : answer(card, current_context());
}

CUresult cuCtxSetCurrent(CUcontext context) {
  set_context(card_of(context));
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(card_of(context));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) cuCtxGetCurrent(context);
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  return answer(static_cast<CUdeviceptr*>(value), address);  // Triton asks only for this
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (fails("cuModuleLoadData")) return CUDA_ERROR_OUT_OF_MEMORY;
  if (std::memcmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
  const auto* header = static_cast<const Elf64_Ehdr*>(image);
  const size_t bytes = header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr);
  return answer(module, new CUmod_st{current_context(), {static_cast<const char*>(image), bytes}});
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ostringstream image;
  image << std::ifstream(path, std::ios::binary).rdbuf();
  return cuModuleLoadData(module, image.str().c_str());
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const char* cubin = module->cubin.data();
  const Elf64_Shdr* info = section(cubin, std::string(".nv.info.") + name);
  if (!info) return CUDA_ERROR_NOT_FOUND;
  // From sm_90 on, the section begins with a kilobyte that is the system's.
  const Elf64_Shdr* shared = section(cubin, std::string(".nv.shared.") + name);
  const size_t reserved = cards()[module->card].arch >= 90 ? 1024 : 0;
  const size_t fixed = shared && shared->sh_size > reserved ? shared->sh_size - reserved : 0;
  const size_t binary = std::hash<std::string>{}(module->cubin);
  tell_listener({.library = "load", .name = name, .binary = binary});
  return answer(function, new CUfunc_st{module->card, name, binary, parameter_bytes(cubin, *info),
                                        fixed, (48 << 10) - fixed});
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  if (which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) return answer(value, function->static_shared);
  return answer(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which >= CU_FUNC_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;  // Triton tries newer ones
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  const bool fits = function->static_shared + value <= size_t(cards()[function->card].shared_bytes);
  return fits ? answer(&function->most_dynamic_shared, value) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  *count = threads <= 1024;
  return check_function(function, shared_bytes);
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction function,
                                      const CUlaunchConfig* config) {
  const CUlaunchAttribute* cluster = config->attrs;
  if (config->numAttrs != 1 || cluster->id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const auto [x, y, z] = cluster->value.clusterDim;
  const Model& model = cards()[function->card];
  if (model.arch < 90 || !x || x > 8 || y != 1 || z != 1 || config->gridDimX % x) {
    return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  }
  *count = fails("cuOccupancyMaxActiveClusters") ? 0 : model.processors / x;
  return check_function(function, config->sharedMemBytes);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void** values, void**) {
  return launch(function, {x, y, z}, {block_x, block_y, block_z}, shared_bytes, stream, false,
                values);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned x, unsigned y, unsigned z,
                                   unsigned block_x, unsigned block_y, unsigned block_z,
                                   unsigned shared_bytes, CUstream stream, void** values) {
  return launch(function, {x, y, z}, {block_x, block_y, block_z}, shared_bytes, stream, true,
                values);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** values,
                          void**) {
  bool cooperative = false;
  for (const auto* each = config->attrs; each < config->attrs + config->numAttrs; ++each) {
    cooperative |= each->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && each->value.cooperative;
  }
  return launch(function, {config->gridDimX, config->gridDimY, config->gridDimZ},
                {config->blockDimX, config->blockDimY, config->blockDimZ}, config->sharedMemBytes,
                config->hStream, cooperative, values);
}
