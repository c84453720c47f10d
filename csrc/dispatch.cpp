#include "dispatch.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace leadout {

namespace kernel_sets {
extern const KernelSet portable, avx2, avx512bw, avx512, neon;
}

std::vector<const KernelSet*> usable_kernel_sets() {
  std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) sets.push_back(&kernel_sets::avx512);
    sets.push_back(&kernel_sets::avx512bw);
  }
  // Every processor with these two has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&kernel_sets::avx2);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&kernel_sets::neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.push_back(&kernel_sets::neon);
#endif
  sets.push_back(&kernel_sets::portable);
  return sets;
}

}  // namespace leadout
