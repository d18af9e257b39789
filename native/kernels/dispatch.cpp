#include "kernels/dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace qiln {

extern const Kernels kernels_portable, kernels_avx2, kernels_avxvnni, kernels_avx512,
    kernels_avx512vbmi, kernels_neon, kernels_i8mm;

#if defined(__aarch64__) && defined(__APPLE__)
static bool has_feature(const char* name) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present;
}
#endif

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#ifdef QILN_WITH_avx2
  // The builtins also ask whether the system saves the wide registers, but know fewer features.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
#ifdef QILN_WITH_avx512
  if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni")) {
    if (__builtin_cpu_supports("avx512vbmi")) found.push_back(&kernels_avx512vbmi);
    found.push_back(&kernels_avx512);
  }
#endif
#ifdef QILN_WITH_avxvnni
  if (avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1))
    found.push_back(&kernels_avxvnni);
#endif
  if (avx2) found.push_back(&kernels_avx2);
#endif
#ifdef QILN_WITH_neon
#ifdef __APPLE__
  const bool dot_product = has_feature("hw.optional.arm.FEAT_DotProd");
  [[maybe_unused]] const bool i8mm = has_feature("hw.optional.arm.FEAT_I8MM");
#else
  const bool dot_product = getauxval(AT_HWCAP) >> 20 & 1;
  [[maybe_unused]] const bool i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
#endif
#ifdef QILN_WITH_i8mm
  if (dot_product && i8mm) found.push_back(&kernels_i8mm);
#endif
  if (dot_product) found.push_back(&kernels_neon);
#endif
  found.push_back(&kernels_portable);
  return found;
}

const std::vector<const Kernels*>& usable_kernels() {
  static const std::vector<const Kernels*> found = detect();
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
}

}  // namespace qiln
