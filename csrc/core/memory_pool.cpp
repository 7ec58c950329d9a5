#include "memory_pool.h"

#ifndef _WIN32
#include <pthread.h>
#include <sys/mman.h>
#endif

#include <algorithm>
#include <mutex>
#include <new>
#include <vector>

namespace fastgru {
namespace {

constexpr std::align_val_t kCacheLine{64};
#ifdef FASTGRU_SANITIZE
constexpr Index kMostKeptBytes = 0;  // exact allocations, so that an overrun shows
#else
constexpr Index kMostKeptBytes = Index{256} << 20;
#endif
constexpr Index kMostKeptBlocks = 64, kLargeBlock = 1 << 20;

using Block = PooledMemory::Block;

// The blocks that any thread has finished with, the most recent last.
class Spares {
 public:
  std::mutex mutex;

  Spares() { blocks_.reserve(kMostKeptBlocks + 1); }

  // Null if none fits.
  Block take(Index bytes, bool tight) {
    const std::lock_guard lock(mutex);
    auto best = blocks_.end();
    for (auto block = blocks_.begin(); block != blocks_.end(); ++block)
      if (block->bytes >= bytes && (best == blocks_.end() || block->bytes <= best->bytes))
        best = block;
    if (best == blocks_.end() || best->bytes > (tight ? 1.25 : 16.0) * bytes) {
      // A new block of working memory will serve in place of the large ones that it outgrows.
      for (Index i = blocks_.size(); !tight && i-- > 0;)
        if (blocks_[i].bytes < bytes && blocks_[i].bytes > std::max(bytes / 16, kLargeBlock))
          drop(i);
      return {};
    }
    const Block found = *best;
    blocks_.erase(best);
    bytes_ -= found.bytes;
    return found;
  }

  void give(Block block) {
    if (block.bytes > kMostKeptBytes) return operator delete(block.data, kCacheLine);
    const std::lock_guard lock(mutex);
    blocks_.push_back(block);
    bytes_ += block.bytes;
    while (bytes_ > kMostKeptBytes || std::ssize(blocks_) > kMostKeptBlocks) drop(0);
  }

 private:
  void drop(Index index) {
    operator delete(blocks_[index].data, kCacheLine);
    bytes_ -= blocks_[index].bytes;
    blocks_.erase(blocks_.begin() + index);
  }

  std::vector<Block> blocks_;
  Index bytes_ = 0;
};

Spares& spares = *new Spares;  // never destroyed: tensors and daemon threads may outlive statics

#ifndef _WIN32
void unlock_spares() { spares.mutex.unlock(); }
// A child would inherit the lock without the thread that holds it.
[[maybe_unused]] const int watching_forks =
    pthread_atfork([] { spares.mutex.lock(); }, unlock_spares, unlock_spares);
#endif

}  // namespace

PooledMemory::PooledMemory(Index bytes, bool outlives_call) {
  if (bytes < 0) throw std::bad_alloc();
  block_ = spares.take(bytes, outlives_call);
  if (block_.data) return;
  block_ = {operator new(bytes, kCacheLine), bytes};
  prefer_huge_pages(block_.data, bytes);
}

PooledMemory::~PooledMemory() { spares.give(block_); }

void prefer_huge_pages(void* data, Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  if (bytes < Index{2 * kHugePage}) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fastgru
