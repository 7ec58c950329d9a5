// A thread's floating-point mode: its rounding, its traps, and what it does with denormal numbers.
#pragma once

#include "views.h"

namespace fastgru {

// kFlushingMode rounds to nearest, traps nothing, and takes denormal numbers as zero.
// kExceptionFlags are the bits of the same register that record what has happened.
#if defined(__x86_64__)
constexpr unsigned kFlushingMode = 0x9fc0, kExceptionFlags = 0x3f;
FASTGRU_INLINE unsigned read_float_register() { return __builtin_ia32_stmxcsr(); }
FASTGRU_INLINE void write_float_register(unsigned bits) { __builtin_ia32_ldmxcsr(bits); }
#elif defined(__aarch64__)
constexpr unsigned kFlushingMode = 1 << 24, kExceptionFlags = 0;
FASTGRU_INLINE unsigned read_float_register() {
  std::uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
FASTGRU_INLINE void write_float_register(unsigned bits) {
  asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{bits}));
}
#else
constexpr unsigned kFlushingMode = 0, kExceptionFlags = 0;
FASTGRU_INLINE unsigned read_float_register() { return 0; }
FASTGRU_INLINE void write_float_register(unsigned) {}
#endif

FASTGRU_INLINE unsigned float_mode() { return read_float_register() & ~kExceptionFlags; }

// Gives this thread a mode for the life of the object. If it has that mode, nothing is written.
//
// Frozen weights always run in kFlushingMode. A state that fades in silence would otherwise reach
// denormal numbers, which are many times slower, and the bits would depend on the caller's mode.
class ScopedFloatMode {
 public:
  FASTGRU_INLINE explicit ScopedFloatMode(unsigned mode, bool applies = true)
      : before_(applies ? read_float_register() : mode),
        changes_((before_ & ~kExceptionFlags) != mode) {
    if (changes_) write_float_register(mode | (before_ & kExceptionFlags));
  }
  FASTGRU_INLINE ~ScopedFloatMode() {
    if (changes_) write_float_register(before_);
  }
  ScopedFloatMode(const ScopedFloatMode&) = delete;

 private:
  const unsigned before_;
  const bool changes_;
};

}  // namespace fastgru
