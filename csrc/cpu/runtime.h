// Threads and working memory for the kernels, compiled once for all instruction sets.
#pragma once

#include <cstddef>

#include "kernels.h"

namespace fastgru {

// The signature of `torch_parallel_for`, which hands ranges to the threads that PyTorch can spare.
using ThreadPool = std::int32_t (*)(Index begin, Index end, Index grain,
                                    void (*run)(Index begin, Index end, void* context),
                                    void* context);

// The kernels start no threads. Unless `always`, they leave the pool alone while it loses time.
void use_thread_pool(ThreadPool pool, bool always);

struct Job;

// The parts of one group that a thread has claimed. That is one part if the whole team turned up.
struct Claim {
  struct Part {
    int index;
    const Part* next;
  };
  const Part* first = nullptr;
  int count = 0;
  Job* job = nullptr;  // null if no other thread has a part of the group
  Index arrivals = 0;  // that the group has made once this thread is past its latest barrier
  Index idle_nanoseconds = 0;

  template <class Phase>
  FASTGRU_INLINE void for_each(const Phase& phase) const {
    for (const Part* part = first; part; part = part->next) phase(part->index);
  }
  // Returns when all parts of the group have finished the phases before it.
  FASTGRU_INLINE void barrier() {
    if (job) wait_for_group();
  }
  void wait_for_group();
};

void run_parts(int parts, int members, double work, void (*body)(const void* closure, Claim&),
               const void* closure);

// Runs `parts` parts, in groups of `members`, which take about `work` multiply-adds in all. A
// thread calls body(claim) for each group in which it claims parts, so the result does not depend
// on how many threads there are. The body must not throw.
template <class Body>
FASTGRU_INLINE void in_groups(int parts, int members, double work, const Body& body) {
  const auto call = [](const void* own, Claim& claim) { (*static_cast<const Body*>(own))(claim); };
  if (parts > 1) return run_parts(parts, members, work, call, &body);
  const Claim::Part only = {0, nullptr};
  Claim claim = {&only, 1};
  call(&body, claim);
}

// Calls body(part) for parts that never wait for each other.
template <class Body>
FASTGRU_INLINE void in_parallel(int parts, double work, const Body& body) {
  in_groups(parts, 1, work, [&](Claim& claim) { body(claim.first->index); });
}

// Uninitialised memory on a cache line, for the life of this object. The process keeps a bounded
// amount between calls, since touching fresh pages can take longer than the kernel that uses them.
class Scratch {
 public:
  // Memory that outlives the call takes no spare block that is much larger than it needs.
  explicit Scratch(Index bytes, bool outlives_call = false);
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
