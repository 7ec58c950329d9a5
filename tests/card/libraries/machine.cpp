#include "machine.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

namespace machine {
namespace {

// tests/card/__init__.py names these by their index.
constexpr Model kModels[] = {
    {"NVIDIA H100 80GB HBM3", 90, 132, 227 << 10, 2048, 80ul << 30},
    {"NVIDIA H100 80GB HBM3", 90, 132, 227 << 10, 2048, 80ul << 30},
    {"NVIDIA GeForce RTX 4090", 89, 128, 99 << 10, 1536, 24ul << 30},
    {"Tesla T4", 75, 40, 64 << 10, 1024, 15ul << 30},
};
constexpr size_t kCount = std::size(kModels);

// Each card's addresses lie in a range that Linux leaves unmapped.
constexpr uint64_t kFirstAddress = 1ul << 44, kAddressesPerCard = 1ul << 43, kPage = 2ul << 20;
constexpr int kRelaxedCapture = 2, kLongestStallSeconds = 600;

std::mutex mutex;
auto& allocations = *new std::map<uint64_t, size_t>;  // PyTorch frees memory after exit()
size_t next_offset[kCount], used_bytes[kCount];
bool active[kCount];
std::atomic<int> captures;
std::atomic<bool> stalled;

bool is_named(const char* variable, const std::string& name) {
  const char* value = std::getenv(variable);
  return value && name == value;
}

template <typename T>
std::string json(const std::vector<T>& numbers) {
  std::string text;
  for (T number : numbers) text += (text.empty() ? "" : ",") + std::to_string(number);
  return "[" + text + "]";
}

}  // namespace

thread_local std::vector<int> contexts;
thread_local int capture_mode;

const std::vector<Model>& cards() {
  static const auto* visible = [] {
    const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
    if (!chosen) return new std::vector<Model>(kModels, kModels + kCount);
    auto* found = new std::vector<Model>;
    std::istringstream list(chosen);
    for (size_t index; list >> index && index < kCount; list.ignore()) {
      found->push_back(kModels[index]);
    }
    return found;
  }();
  return *visible;
}

int attribute(int card, int which) {
  const Model& model = cards().at(card);
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return model.arch / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return model.arch % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return model.processors;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return model.threads_per_processor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return model.shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return model.shared_bytes + (model.arch >= 80 ? 1024 : 0);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return 64 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    default:
      return 1;
  }
}

int current_context() { return contexts.empty() ? kNone : contexts.back(); }

void set_context(int card) {
  if (!contexts.empty()) contexts.pop_back();
  if (card == kNone) return;
  contexts.push_back(card);
  active[card] = true;
}

int runtime_card() {
  if (contexts.empty()) set_context(0);
  return contexts.back();
}

bool& is_active(int card) { return active[card]; }

void* allocate(size_t bytes) {
  const std::lock_guard lock(mutex);
  const int card = runtime_card();
  if (bytes > free_bytes()) return nullptr;
  const uint64_t address = kFirstAddress + card * kAddressesPerCard + next_offset[card];
  next_offset[card] += (bytes / kPage + 1) * kPage;
  used_bytes[card] += allocations[address] = bytes;
  return reinterpret_cast<void*>(address);
}

void release(void* address) {
  const std::lock_guard lock(mutex);
  if (auto found = allocations.extract(uint64_t(address))) {
    used_bytes[card_holding(found.key())] -= found.mapped();
  }
}

size_t free_bytes() { return cards()[runtime_card()].memory - used_bytes[runtime_card()]; }

int card_holding(uint64_t address) {
  const uint64_t card = (address - kFirstAddress) / kAddressesPerCard;
  return card < kCount ? int(card) : kNone;
}

Stream* created_stream(void* handle) {
  return uint64_t(handle) > uint64_t(CU_STREAM_PER_THREAD) ? static_cast<Stream*>(handle) : nullptr;
}

void begin_capture(Stream* stream) {
  static std::atomic<unsigned long long> begun;
  stream->capture = ++begun;
  ++captures;
}

void end_capture(Stream* stream) {
  stream->capture = 0;
  --captures;
}

int refuse(int status, const std::string& who, const char* why) {
  std::fprintf(stderr, "The simulated card refuses %s: %s\n", who.c_str(), why);
  return status;
}

int check_not_capturing(const char* who) {
  if (!captures || capture_mode == kRelaxedCapture) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, who, "a graph is being captured");
}

int check_stream(void* handle, const std::string& who) {
  const Stream* stream = created_stream(handle);
  if (stream && stream->card != current_context()) {
    return refuse(CUDA_ERROR_INVALID_HANDLE, who, "the stream is another card's");
  }
  if (!stream && captures) {
    return refuse(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, who, "the default stream, during a capture");
  }
  return CUDA_SUCCESS;
}

void tell_listener(const Launch& launch) {
  const char* path = std::getenv("SIMULATED_CARD_LOG");
  if (!path) return;
  const Stream* stream = created_stream(launch.stream);
  std::ostringstream line;
  line << std::boolalpha << "[\"" << launch.library << "\",\"" << launch.name << "\"," << getpid()
       << ',' << current_context() << ',' << uint64_t(stream) << ',' << (stream && stream->capture)
       << ',' << json(launch.grid) << ',' << json(launch.block) << ',' << launch.shared_bytes << ','
       << launch.cooperative << ',' << launch.binary << ',' << json(launch.arguments) << "]\n";
  std::ofstream(path, std::ios::app) << line.str();
}

int enqueue(const Launch& launch) {
  if (const int status = check_stream(launch.stream, launch.name)) return status;
  for (const uint64_t word : launch.arguments) {
    if (const int card = card_holding(word); card != kNone && card != current_context()) {
      return refuse(CUDA_ERROR_ILLEGAL_ADDRESS, launch.name, "an argument is on another card");
    }
  }
  if (is_named("SIMULATED_CARD_STALLS", launch.name)) stalled = true;
  tell_listener(launch);
  return CUDA_SUCCESS;
}

int wait_for_card(const char* who) {
  if (stalled) {
    sleep(kLongestStallSeconds);
    return refuse(CUDA_ERROR_LAUNCH_TIMEOUT, who, "a kernel has stalled");
  }
  return check_not_capturing(who);
}

bool fails(const char* function) { return is_named("SIMULATED_CARD_FAILS", function); }

}  // namespace machine
