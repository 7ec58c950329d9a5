#include "runtime.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <new>
#include <stdexcept>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fastgru {
namespace {

// A forked child inherits OpenMP's record of its threads but not the threads, and would hang.
bool forked = false;
[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

constexpr std::align_val_t kCacheLine{64};
#ifdef FASTGRU_SANITIZE
constexpr std::size_t kMostKeptBytes = 0;  // exact allocations, so that an overrun shows
#else
constexpr std::size_t kMostKeptBytes = std::size_t{256} << 20;
#endif
constexpr std::size_t kMostKeptBlocks = 16, kLargeBlock = 1 << 20;

struct Block {
  void* data;
  std::size_t bytes;
};

// The blocks that a thread has finished with, the most recent last.
class Spares {
 public:
  Spares() { blocks_.reserve(kMostKeptBlocks + 1); }
  ~Spares() {
    while (!blocks_.empty()) drop(0);
  }

  Block take(std::size_t bytes) {
    auto best = blocks_.end();
    for (auto block = blocks_.begin(); block != blocks_.end(); ++block)
      if (block->bytes >= bytes && (best == blocks_.end() || block->bytes <= best->bytes))
        best = block;
    if (best == blocks_.end() || best->bytes / 16 > bytes) {
      // The new block will serve in place of the large ones that it outgrows.
      for (std::size_t i = blocks_.size(); i-- > 0;)
        if (blocks_[i].bytes < bytes && blocks_[i].bytes > std::max(bytes / 16, kLargeBlock))
          drop(i);
      void* data = operator new(bytes, kCacheLine);
      prefer_huge_pages(data, bytes);
      return {data, bytes};
    }
    const Block found = *best;
    blocks_.erase(best);
    bytes_ -= found.bytes;
    return found;
  }

  void give(Block block) {
    if (block.bytes > kMostKeptBytes) return operator delete(block.data, kCacheLine);
    blocks_.push_back(block);
    bytes_ += block.bytes;
    while (bytes_ > kMostKeptBytes || blocks_.size() > kMostKeptBlocks) drop(0);
  }

 private:
  void drop(std::size_t index) {
    operator delete(blocks_[index].data, kCacheLine);
    bytes_ -= blocks_[index].bytes;
    blocks_.erase(blocks_.begin() + index);
  }

  std::vector<Block> blocks_;
  std::size_t bytes_ = 0;
};

thread_local Spares spares;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

int available_threads([[maybe_unused]] int wanted) {
#ifdef _OPENMP
  if (wanted > 1 && !forked && !omp_in_parallel() && omp_get_max_active_levels() > 0)
    return std::min(wanted, omp_get_thread_limit());
#endif
  return 1;
}

void run_team(int threads, void (*body)(const void*, int), const void* closure) {
  bool whole = false;
#ifdef _OPENMP
  // A smaller team would leave a barrier waiting, so the runtime may not choose the size.
  const int dynamic = omp_get_dynamic();
  if (dynamic) omp_set_dynamic(0);
  // Spare threads join and return at once: libgomp would end those that a team leaves out.
#pragma omp parallel num_threads(std::max(threads, omp_get_max_threads()))
  if (omp_get_num_threads() >= threads && omp_get_thread_num() < threads) {
    if (omp_get_thread_num() == 0) whole = true;
    body(closure, omp_get_thread_num());
  }
  if (dynamic) omp_set_dynamic(dynamic);
#endif
  if (!whole) throw std::runtime_error("OpenMP started fewer threads than it was asked for");
}

void Barrier::reset(Barrier* barriers, Index count) {
  for (Index i = 0; i < count; ++i) new (barriers + i) Barrier;
}

void Barrier::wait(int members) {
  const int round = round_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) == members - 1) {
    arrived_.store(0, std::memory_order_relaxed);
    round_.fetch_add(1);
    round_.notify_all();
    return;
  }
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::microseconds(30);  // about what a wake-up costs
  do {
    for (int spin = 0; spin < 32; ++spin, relax())
      if (round_.load(std::memory_order_acquire) != round) return;
  } while (Clock::now() < deadline);
  round_.wait(round, std::memory_order_acquire);
}

Scratch::Scratch(Index bytes) {
  if (bytes < 0) throw std::bad_alloc();
  const Block block = bytes ? spares.take(bytes) : Block{nullptr, 0};
  data_ = block.data;
  bytes_ = block.bytes;
}

Scratch::~Scratch() {
  if (data_) spares.give({data_, bytes_});
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fastgru
