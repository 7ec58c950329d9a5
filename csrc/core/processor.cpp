// Asks the processor, or the system, which builds of the kernels can run.
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include <vector>

#include "kernels.h"

namespace fastgru {

// clang-format off
namespace baseline { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
// clang-format on

static std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
  const auto add = [&](const char* name, const Kernels& kernels, bool int8, bool bfloat16) {
    sets.push_back({name, &kernels, kernels.lanes, int8, bfloat16});
  };
#if defined(__x86_64__)
  // `__builtin_cpu_supports` would do, but zig's always says no.
  const auto ask = [](unsigned leaf, unsigned subleaf) {
    struct {
      unsigned a, b, c, d;
    } answer = {};
    __get_cpuid_count(leaf, subleaf, &answer.a, &answer.b, &answer.c, &answer.d);
    return answer;
  };
  const auto has = [](unsigned found, unsigned wanted) { return (found & wanted) == wanted; };
  const auto basic = ask(1, 0), extended = ask(7, 0), newer = ask(7, 1);
  unsigned saved_registers = 0;  // a bit for each kind that the system keeps for a thread
  if (has(basic.c, bit_OSXSAVE)) asm volatile("xgetbv" : "=a"(saved_registers) : "c"(0) : "edx");
  const bool has_avx2 =
      has(saved_registers, 0x6) && has(basic.c, bit_FMA | bit_F16C) && has(extended.b, bit_AVX2);
  if (has_avx2 && has(saved_registers, 0xe0) &&
      has(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
    add("avx512", avx512::kernels, has(extended.c, bit_AVX512VNNI), has(newer.a, bit_AVX512BF16));
  if (has_avx2) add("avx2", avx2::kernels, has(newer.a, 1 << 4), false);  // AVX-VNNI
  add("baseline", baseline::kernels, false, false);
#elif defined(__ARM_FEATURE_DOTPROD)
  add("neon", baseline::kernels, true, false);
#elif defined(__aarch64__) && defined(__linux__)
  add("neon", baseline::kernels, getauxval(AT_HWCAP) & HWCAP_ASIMDDP, false);
#elif defined(__aarch64__)
  add("neon", baseline::kernels, false, false);
#else
  add("baseline", baseline::kernels, false, false);
#endif
  return sets;
}

std::span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

}  // namespace fastgru
