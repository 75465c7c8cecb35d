// What this machine can do at best: how fast it reads memory, and how fast it multiplies and adds
// floats and 8-bit integers.
// Usage: roofline THREADS. Prints JSON. Build it with -march=native.
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = unsigned __attribute__((vector_size(kVectorBytes)));

constexpr size_t kLanes = kVectorBytes / sizeof(float);
constexpr size_t kBufferBytes = size_t{1} << 30;  // far beyond any cache
constexpr int kAccumulators = 14;                 // hides the latency, and fits in 16 registers
constexpr long kIterations = 10'000'000;

// Makes the compiler believe that the value is read and changed.
template <class T>
static void escape(T &value) {
  asm volatile("" : "+m"(value) : : "memory");
}

// Left alone, the scheduler may keep two short-lived threads on one core, and halve the figures.
static void move_to_own_core(int thread) {
  cpu_set_t allowed, own;
  sched_getaffinity(0, sizeof allowed, &allowed);
  CPU_ZERO(&own);
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &allowed) && seen++ == thread) CPU_SET(core, &own);
  sched_setaffinity(0, sizeof own, &own);
}

// Of a few runs, in ascending order.
template <class Work>
static std::vector<double> rates(double amount, int threads, Work work) {
  std::vector<double> rates;
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread)
      team.emplace_back([=] { move_to_own_core(thread), work(thread); });
    for (auto &member : team) member.join();
    rates.push_back(amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(rates.begin(), rates.end());
  return rates;
}

// Processors differ in how many cursors, and how much prefetch, fill their memory pipeline.
template <int kCursors, int kAhead>
static std::vector<double> bytes_per_second(const Words *buffer, int threads) {
  // An odd length keeps the cursors out of each other's cache sets.
  const size_t length = (kBufferBytes / kVectorBytes / threads / kCursors - 1000) | 1;
  return rates(double(length) * kCursors * threads * kVectorBytes, threads, [=](int thread) {
    const Words *first = buffer + length * kCursors * thread;
    Words seen{};
    for (size_t i = 0; i < length; ++i) {
      for (int cursor = 0; cursor < kCursors; ++cursor) {
        if (kAhead) __builtin_prefetch(first + cursor * length + i + kAhead / kVectorBytes);
        seen ^= first[cursor * length + i];
      }
    }
    Words result = seen;
    escape(result);
  });
}

// A multiplication and an addition count as two operations. A lane is 32 bits wide.
template <class Vector = Floats, class MultiplyAdd>
static double ops_per_second(int threads, double ops_per_lane, MultiplyAdd multiply_add) {
  return rates(ops_per_lane * kLanes * kAccumulators * kIterations * threads, threads, [=](int) {
    Vector seeds[kAccumulators + 1], sums[kAccumulators];
    for (auto &seed : seeds) seed = Vector(Floats{} + 0.3f);
    escape(seeds);
    const Vector x = seeds[kAccumulators];
#pragma GCC unroll 16
    for (int k = 0; k < kAccumulators; ++k) sums[k] = seeds[k];
    for (long i = 0; i < kIterations; ++i) {
#pragma GCC unroll 16
      for (int k = 0; k < kAccumulators; ++k) sums[k] = multiply_add(sums[k], x);
    }
#pragma GCC unroll 16
    for (int k = 0; k < kAccumulators; ++k) seeds[k] = sums[k];
    escape(seeds);
  }).back();
}

// Uses the fastest vector instruction that sums products of bytes, and returns 0 if there is none.
// The additions that must follow `vpmaddubsw` are left out, since other units can do them.
static double int8_ops_per_second([[maybe_unused]] int threads) {
#if defined(__AVX512VNNI__)
  return ops_per_second<__m512i>(threads, 8, [](auto sum, auto x) { return _mm512_dpbusd_epi32(sum, x, x); });
#elif defined(__AVX512BW__)
  return ops_per_second<__m512i>(threads, 8, [](auto sum, auto x) { return _mm512_maddubs_epi16(sum, x); });
#elif defined(__AVXVNNI__)
  return ops_per_second<__m256i>(threads, 8, [](auto sum, auto x) { return _mm256_dpbusd_avx_epi32(sum, x, x); });
#elif defined(__AVX2__)
  return ops_per_second<__m256i>(threads, 8, [](auto sum, auto x) { return _mm256_maddubs_epi16(sum, x); });
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  return ops_per_second<int32x4_t>(threads, 16, [](auto sum, auto x) { return vmmlaq_s32(sum, int8x16_t(x), int8x16_t(x)); });
#elif defined(__ARM_FEATURE_DOTPROD)
  return ops_per_second<int32x4_t>(threads, 8, [](auto sum, auto x) { return vdotq_s32(sum, int8x16_t(x), int8x16_t(x)); });
#else
  return 0;
#endif
}

int main(int argc, char **argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  void *memory = std::aligned_alloc(size_t{2} << 20, kBufferBytes);
  if (threads < 1 || !memory) return std::fputs("usage: roofline THREADS (needs 1 GiB)\n", stderr), 2;
  madvise(memory, kBufferBytes, MADV_HUGEPAGE);
  std::memset(memory, 0x5a, kBufferBytes);
  const auto *buffer = static_cast<const Words *>(memory);
  double best = 0, typical = 0;
  for (const auto &pattern : {
      bytes_per_second<1, 4096>(buffer, threads),
      bytes_per_second<2, 2048>(buffer, threads),
      bytes_per_second<4, 0>(buffer, threads),
      bytes_per_second<4, 1024>(buffer, threads),
      bytes_per_second<8, 0>(buffer, threads),
  }) {
    best = std::max(best, pattern.back()), typical = std::max(typical, pattern[pattern.size() / 2]);
  }
  const double float32 = ops_per_second(threads, 2, [](Floats sum, Floats x) { return sum * x + x; });
  double bfloat16 = 0;
#if defined(__AVX512BF16__)
  bfloat16 = ops_per_second(threads, 4, [](Floats sum, Floats x) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x); });
#endif
  const double flops = std::max(float32, bfloat16);
  std::printf("{\"bytes_per_second\": %.0f, \"flops_per_second\": %.0f, \"arithmetic\": \"%s\", "
              "\"int8_ops_per_second\": %.0f, \"typical_bytes_per_second\": %.0f}\n",
              best, flops, bfloat16 > float32 ? "bfloat16" : "float32", std::max(flops, int8_ops_per_second(threads)), typical);
}
