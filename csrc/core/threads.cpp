// Runs a kernel's parts on as many of the pool's threads as turn up, which may be just the caller.
#include "threads.h"

#include <cmath>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "float_mode.h"
#include "thread_budget.h"

namespace fastgru {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Duration kSpin = 30us;     // about what a wake-up costs
constexpr Duration kPatience = 1ms;  // with a thread that has not claimed its part

// One for each factor of 8 in work, since a delay that ruins a short call is nothing to a long one.
ThreadBudget& budget_for(double work) {
  static ThreadBudget budgets[16];
  return budgets[std::min(std::ilogb(work + 1) / 3, 15)];
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct Slot {
  Claim::Part part;
  std::atomic<bool> claimed{false};
  Duration computed{};                        // by the thread whose range begins here
  alignas(64) std::atomic<Index> arrived{0};  // parts at all barriers of the group that begins here
};

}  // namespace

struct Job {
  void (*body)(const void*, Claim&);
  const void* closure;
  int members;
  std::vector<Slot> slots;
  unsigned mode = float_mode();  // the caller's, as after `torch.set_flush_denormal`
  alignas(64) std::atomic<int> sleepers{0};
  std::mutex mutex;
  std::condition_variable progress;

  // Adds the free parts of [begin, end) to the claim, and returns how many there were.
  int take(Claim& claim, int begin, int end) {
    const int before = claim.count;
    for (int index = begin; index < end; ++index) {
      Slot& slot = slots[index];
      if (slot.claimed.load(std::memory_order_relaxed) || slot.claimed.exchange(true)) continue;
      slot.part = {index, claim.first};
      claim.first = &slot.part;
      ++claim.count;
    }
    return claim.count - before;
  }

  // Counts `parts` of the claim as arrived. Returns whether the others did within `patience`.
  bool arrive(Claim& claim, int parts, Duration patience) {
    std::atomic<Index>& arrived = slots[claim.first->index / members * members].arrived;
    const auto complete = [&] { return arrived.load() >= claim.arrivals; };
    if (arrived.fetch_add(parts) + parts >= claim.arrivals) {
      if (!sleepers.load()) return true;
      const std::lock_guard lock(mutex);  // a sleeper is past its check once this is free
      progress.notify_all();
      return true;
    }
    const Clock::time_point start = Clock::now();
    Duration waited{};
    while (!complete() && waited <= patience) {
      if (waited > kSpin) {
        std::unique_lock lock(mutex);
        ++sleepers;
        progress.wait_for(lock, kPatience, complete);
        --sleepers;
      }
      for (int spin = 0; spin < 32 && !complete(); ++spin) relax();
      if (waited > kSpin || !complete()) waited = Clock::now() - start;
    }
    claim.idle_nanoseconds += waited.count();
    return complete();
  }

  // One thread's work: the parts of its range, and then any that are left.
  static void run(Index begin, Index end, void* context) noexcept {
    Job& job = *static_cast<Job*>(context);
    const Clock::time_point start = Clock::now();
    const ScopedFloatMode mode(job.mode);
    const int members = job.members, parts = job.slots.size();
    Duration idle{};
    for (int passed = 0; passed < parts; passed += members) {
      const int first = (begin / members * members + passed) % parts, last = first + members;
      Claim claim = {.arrivals = members};
      if (!job.take(claim, max(first, begin), min(last, end)) && !job.take(claim, first, last))
        continue;
      // A group starts when all its parts are claimed. Those of late threads are taken over.
      if (claim.count < members && !job.arrive(claim, claim.count, kPatience))
        job.arrive(claim, job.take(claim, first, last), Duration::max());
      if (claim.count < members) claim.job = &job;
      job.body(job.closure, claim);
      idle += Duration(claim.idle_nanoseconds);
      job.slots[begin].computed = Clock::now() - start - idle;
    }
  }
};

void Claim::wait_for_group() {
  arrivals += job->members;
  job->arrive(*this, count, Duration::max());
}

void run_parts(Threads parts, int members, double work, void (*body)(const void*, Claim&),
               const void* closure) {
  Job job{body, closure, members, std::vector<Slot>(parts.count)};
  ThreadBudget& budget = budget_for(work);
  const Clock::time_point start = Clock::now();
  if (!parts.pool || !(parts.always || budget.allows_threads()) ||
      parts.pool(0, parts.count, 1, Job::run, &job) != 0) {
    Job::run(0, parts.count, &job);
    return budget.record_without_threads(job.slots[0].computed);
  }
  const Duration taken = Clock::now() - start;
  std::vector<Duration> times;
  times.reserve(parts.count);
  for (const Slot& slot : job.slots)
    if (slot.computed > 0ns) times.push_back(slot.computed);
  if (!times.empty()) budget.record_with_threads(taken, time_alone(times));
}

}  // namespace fastgru
