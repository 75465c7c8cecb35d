#include <stdexcept>

#if defined(__linux__) && defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "ops.h"

namespace baton {

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }
namespace avx512_amx { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace neon_i8mm { extern const Kernels kernels; }

// Only Linux is asked: Apple's cores run `smmla` no faster than `sdot`.
[[maybe_unused]] static bool has_matrix_unit() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kAmxInt8 = 1 << 25, kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d & kAmxInt8 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#elif defined(__linux__) && defined(__aarch64__)
  constexpr int kI8mm = 1 << 13;
  return getauxval(AT_HWCAP2) & kI8mm;
#else
  return false;
#endif
}

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (has_matrix_unit()) found.push_back(&avx512_amx::kernels);
    found.push_back(&avx512::kernels);
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
      // Intel's `vdpbf16ps` takes twice as long as the two multiply-adds that it replaces.
      found.insert(__builtin_cpu_is("intel") ? found.end() : found.begin(), &avx512_bf16::kernels);
    }
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2::kernels);
#elif defined(__aarch64__)
  if (has_matrix_unit()) found.push_back(&neon_i8mm::kernels);
  found.push_back(&neon::kernels);
#endif
  found.push_back(&portable::kernels);
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

}  // namespace baton
