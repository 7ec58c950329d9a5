// How the kernels run on the caller's threads. They start none of their own.
#pragma once

#include "views.h"

namespace fastgru {

// The signature of `torch_parallel_for`, which hands ranges to the threads that PyTorch can spare.
using ThreadPool = std::int32_t (*)(Index begin, Index end, Index grain,
                                    void (*run)(Index begin, Index end, void* context),
                                    void* context);

// Work is cut into at most `count` parts, on which alone the result depends. A single part runs at
// once, with no allocation, lock or system call.
struct Threads {
  Index count = 1;
  ThreadPool pool = nullptr;  // without one, the calling thread runs all parts
  bool always = false;        // else the pool is left alone while it loses time

  FASTGRU_INLINE Threads at_most(Index most) const {
    return {max(1, min(count, most)), pool, always};
  }
  // As many as get `least` of the work each.
  FASTGRU_INLINE Threads for_work(double work, Index least) const {
    return work >= double(count) * least ? *this : at_most(work / least);
  }
};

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

void run_parts(Threads parts, int members, double work, void (*body)(const void* closure, Claim&),
               const void* closure);

// Runs the parts in groups of `members`, which take about `work` multiply-adds in all. A
// thread calls body(claim) for each group in which it claims parts, so the result does not depend
// on how many threads there are. The body must not throw.
template <class Body>
FASTGRU_INLINE void in_groups(Threads parts, int members, double work, const Body& body) {
  const auto call = [](const void* own, Claim& claim) { (*static_cast<const Body*>(own))(claim); };
  if (parts.count > 1) return run_parts(parts, members, work, call, &body);
  const Claim::Part only = {0, nullptr};
  Claim claim = {&only, 1};
  call(&body, claim);
}

// Calls body(part) for parts that never wait for each other.
template <class Body>
FASTGRU_INLINE void in_parallel(Threads parts, double work, const Body& body) {
  in_groups(parts, 1, work, [&](Claim& claim) { body(claim.first->index); });
}

}  // namespace fastgru
