// Threads and working memory for the kernels, compiled once for all instruction sets.
#pragma once

#include <atomic>
#include <cstddef>

#include "kernels.h"

namespace fastgru {

// How many of the `wanted` threads a team started from here would have.
int available_threads(int wanted);

void run_team(int threads, void (*body)(const void* closure, int thread), const void* closure);

// Calls body(thread) on each of `threads` threads, which run at the same time. The body must not
// throw, so it does not allocate.
template <class Body>
FASTGRU_INLINE void in_parallel(int threads, const Body& body) {
  if (threads == 1) return body(0);
  run_team(
      threads,
      [](const void* closure, int thread) { (*static_cast<const Body*>(closure))(thread); }, &body);
}

// Spins for a few microseconds and then sleeps, so that a thread without a core can get one.
class alignas(64) Barrier {
 public:
  static void reset(Barrier* barriers, Index count);
  void wait(int members);

 private:
  std::atomic<int> arrived_{0}, round_{0};
};

// Uninitialised memory on a cache line, for the life of this object. A thread keeps a bounded
// amount between calls, since touching fresh pages can take longer than the kernel that uses them.
class Scratch {
 public:
  explicit Scratch(Index bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  FASTGRU_INLINE T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  std::size_t bytes_;
};

// Asks for huge pages behind a large buffer that is about to be written whole.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace fastgru
