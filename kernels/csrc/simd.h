// The thin layer that kernels are written over: a register of floats, and what differs by instruction set.
// A tail is padded and runs the same vector code as the rest.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(BATON_AVX512_BF16)
#define BATON_AVX512
#endif

#if defined(BATON_AVX512) || defined(BATON_AVX2)
#include <immintrin.h>
#elif defined(BATON_NEON)
#include <arm_neon.h>
#endif

#define BATON_INLINE inline __attribute__((always_inline))
#define BATON_UNROLL _Pragma("GCC unroll 32")

namespace baton::BATON_ISA {

#if defined(BATON_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(BATON_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(BATON_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kLog2E = 1.44269504088896340736f;

template <class T = Vec>
BATON_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
BATON_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The first `count` floats, and zero in the other lanes.
BATON_INLINE Vec load_first(const float* from, int count) {
  if (count >= kLanes) return load(from);
  Vec value{};
  for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
  return value;
}

BATON_INLINE void store_first(float* to, Vec value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

BATON_INLINE Vec splat(float value) { return value - Vec{}; }

BATON_INLINE Ints lane_indices() {
  Ints indices;
  for (int lane = 0; lane < kLanes; lane++) indices[lane] = lane;
  return indices;
}

BATON_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(BATON_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(BATON_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(BATON_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both give `b` where either is NaN.
BATON_INLINE Vec max(Vec a, Vec b) {
#if defined(BATON_AVX512)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(BATON_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
BATON_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

BATON_INLINE Vec abs(Vec value) { return Vec(Bits(value) & 0x7fffffff); }

// Exchanges each lane with the one whose index differs in the bit `Distance`.
template <int Distance>
BATON_INLINE Vec swap_lanes(Vec value) {
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) -> Vec {
#if defined(__clang__)
    return __builtin_shufflevector(value, value, (Lane ^ Distance)...);
#else
    return __builtin_shuffle(value, Ints{(Lane ^ Distance)...});
#endif
  }(std::make_index_sequence<kLanes>());
}

// Folds the upper half of the lanes onto the lower until one is left.
template <int Half = kLanes / 2, class Combine>
BATON_INLINE float reduce(Vec value, Combine combine) {
  if constexpr (Half == 0) {
    return value[0];
  } else {
    return reduce<Half / 2>(combine(value, swap_lanes<Half>(value)), combine);
  }
}
BATON_INLINE float lane_sum(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return a + b; });
}
BATON_INLINE float lane_max(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return max(a, b); });
}

// 2^x for x below 127: exactly 1 at 0, and exactly 0 from -127 down. The relative error is 2e-7, or with
// `Rough`, for results that are rounded to bfloat16 anyway, 6e-5.
template <bool Rough = false>
BATON_INLINE Vec exp2(Vec x) {
  constexpr float kRounder = 12582912.f + 127;  // adding it leaves round(x) + 127 in the low bits
  x = max(splat(-127), x);
  Vec shifted = x + kRounder;
  Vec f = x - (shifted - kRounder);
  Vec series = splat(9.61812911e-3f);  // ln(2)^n / n!
  if constexpr (!Rough) series = fma(fma(splat(1.54035304e-4f), f, splat(1.33335581e-3f)), f, series);
  series = fma(series, f, splat(5.55041087e-2f));
  series = fma(series, f, splat(2.40226507e-1f));
  series = fma(series, f, splat(6.93147181e-1f));
  return fma(series, f, splat(1)) * Vec(Bits(shifted) << 23);
}

BATON_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp2(min(splat(126), x * -kLog2E))); }

// 1 / rms of `width` floats. Each lane sums its squares in order, and then the lanes are folded.
inline float inverse_rms(const float* x, int width, float eps) {
  Vec squares{};
  for (int at = 0; at < width; at += kLanes) {
    Vec value = load_first(x + at, width - at);
    squares = fma(value, value, squares);
  }
  return 1.f / std::sqrt(lane_sum(squares) / float(width) + eps);
}

}  // namespace baton::BATON_ISA
