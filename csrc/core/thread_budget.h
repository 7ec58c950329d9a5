// Whether threads are worth using now, judged by the time that they have lately won or lost.
//
// On a busy machine a thread loses its core for milliseconds, and the others wait for it. A loss
// that uses up what threads had won sends calls to one thread, until it is small beside the work
// done since. So threads cost a few percent at most, and come back when the machine is free.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <span>

namespace fastgru {

using Duration = std::chrono::nanoseconds;
using namespace std::chrono_literals;

// What one thread would have taken, given how long each of several computed. Sorts `times`.
inline Duration time_alone(std::span<Duration> times) {
  std::ranges::sort(times);
  const Duration usual = times[(times.size() - 1) / 2];
  Duration total{};
  // Among short parts, one that took a time slice longer was interrupted.
  for (const Duration time : times) total += usual < 1ms && time > 2 * usual + 1ms ? usual : time;
  return total;
}

// Calls from several threads may overwrite each other's entries, which only delays a decision.
class ThreadBudget {
 public:
  bool allows_threads() const { return balance() > 0ns; }

  void record_with_threads(Duration taken, Duration alone) {
    // A loss counts double: where threads break even, one thread is the steadier.
    const Duration left = balance() + (alone - taken) * (taken > alone ? 2 : 1);
    set(std::clamp(left, -kMostDebt, kMostCredit));
  }

  void record_without_threads(Duration taken) {
    const Duration left = balance() + taken / kWorkPerDebt;
    set(left > 0ns ? kTrialCredit : left);
  }

 private:
  static constexpr Duration kTrialCredit = 1ms;  // covers waking the pool
  static constexpr Duration kMostCredit = 20ms;  // covers the hiccups of an idle machine
  static constexpr Duration kMostDebt = 200ms;   // a suspended process must not pay for hours
  static constexpr int kWorkPerDebt = 16;

  Duration balance() const { return balance_.load(std::memory_order_relaxed); }
  void set(Duration balance) { balance_.store(balance, std::memory_order_relaxed); }

  std::atomic<Duration> balance_{kTrialCredit};
};

}  // namespace fastgru
