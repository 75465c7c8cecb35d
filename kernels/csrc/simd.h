// The SIMD layer under every kernel: a vector of floats, and the operations that differ by instruction set.
// There are no scalar tail loops: a tail is padded and runs the same vector code as the rest.
//
// Every function here gives the same bits on every instruction set. So does a kernel that uses only these, provided
// that it sums across lanes with `Sum`, whose order does not depend on the vector width.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(BATON_AVX512_BF16)
#define BATON_AVX512
#endif

#if defined(__x86_64__)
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
constexpr float kRounder = 0x1.8p23f;  // adding it rounds to an integer, ties to even, and leaves that in the low bits

// Wraps a shared type, so that a container of it is instantiated in this namespace (see isa.cpp).
template <class T>
struct IsaLocal {
  T value;
};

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

// Loads up to `count` floats, and zeroes the other lanes.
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

BATON_INLINE void prefetch(const float* from, int count) {
  for (int at = 0; at < count; at += 16) __builtin_prefetch(from + at);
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
#elif defined(__x86_64__)
  // SSE2 has no FMA. In float64 the product is exact, and rounding the sum to odd avoids a double-rounding error.
  using Two = double __attribute__((vector_size(16)));
  using TwoBits = int64_t __attribute__((vector_size(16)));
  auto lower = [](Vec a, Vec b, Vec c) __attribute__((always_inline)) {
    Two product = _mm_cvtps_pd(a) * _mm_cvtps_pd(b), addend = _mm_cvtps_pd(c), sum = product + addend;
    Two added = sum - product, error = (product - (sum - added)) + (addend - added);
    auto below = [](Two x, Two y) { return TwoBits(_mm_cmplt_pd(x, y)); };
    TwoBits inexact = below(error, Two{}) | below(Two{}, error);
    TwoBits too_large = inexact & (below(error, Two{}) ^ below(sum, Two{}));
    return _mm_cvtpd_ps(Two((TwoBits(sum) + too_large) | (inexact & 1)));
  };
  return _mm_movelh_ps(lower(a, b, c), lower(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c)));
#else
  for (int lane = 0; lane < kLanes; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#endif
}

// `max` and `min` both return `b` in lanes where either operand is NaN.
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

// Rounds to nearest, ties to even. Magnitudes must be below 2^22.
BATON_INLINE Ints round_to_ints(Vec value) { return Ints(Bits(value + kRounder) - Bits(splat(kRounder))); }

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

// Returns every second lane of `a` and then of `b`, starting from lane `First`.
template <int First>
BATON_INLINE Ints alternate_lanes(Ints a, Ints b) {
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) -> Ints {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (2 * Lane + First)...);
#else
    return __builtin_shuffle(a, b, Ints{(2 * Lane + First)...});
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
// The order depends on the vector width, so use this only for exact sums. Others need `Sum`.
BATON_INLINE float lane_sum(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return a + b; });
}
// Reduces kLanes vectors at once, into a lane for each. It overwrites them, and is only for exact reductions.
template <int Count = kLanes, class Combine>
BATON_INLINE Ints reduce_each(Ints* vectors, Combine combine) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    BATON_UNROLL for (int at = 0; at < Count / 2; at++) {
      const Ints a = vectors[2 * at], b = vectors[2 * at + 1];
      vectors[at] = combine(alternate_lanes<0>(a, b), alternate_lanes<1>(a, b));
    }
    return reduce_each<Count / 2>(vectors, combine);
  }
}
BATON_INLINE float lane_max(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return max(a, b); });
}

BATON_INLINE bool any(Ints mask) {
#if defined(BATON_AVX512)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(BATON_AVX2)
  return _mm256_movemask_ps(Vec(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// A sum in 16 lanes, whatever the vector's width. Term `n` goes to lane `n % 16`, in ascending order, and at the
// end the upper half of the lanes is added to the lower until one is left.
struct Sum {
  static constexpr int kTerms = 16, kParts = kTerms / kLanes;
  Vec parts[kParts] = {};

  BATON_INLINE float total() {
    BATON_UNROLL for (int half = kParts / 2; half > 0; half /= 2) {
      BATON_UNROLL for (int part = 0; part < half; part++) parts[part] += parts[part + half];
    }
    return lane_sum(parts[0]);
  }
};

// Loads kLanes float16 values as float32.
BATON_INLINE Vec from_float16(const void* from) {
#if defined(BATON_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(BATON_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(BATON_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  Bits halves = __builtin_convertvector(load<uint16_t __attribute__((vector_size(2 * kLanes)))>(from), Bits);
  Bits size = halves & 0x7fff;
  Vec value = size < 0x400 ? __builtin_convertvector(Ints(size), Vec) * 0x1p-24f : Vec((size << 13) + (112 << 23));
  value = size < 0x7c00 ? value : Vec(size << 13 | 0x7f800000);
  return Vec(Bits(value) | (halves & 0x8000) << 16);
#endif
}

// Smaller magnitudes are flushed to zero in bfloat16, so that the product of two values is exact and never denormal.
constexpr float kSmallestBfloat16 = 0x1p-63f;

// Rounds to nearest, ties to even.
BATON_INLINE Vec round_to_bfloat16(Vec value) {
  Bits rounded = (Bits(value) + 0x7fff + (Bits(value) >> 16 & 1)) & 0xffff0000;
  return abs(value) >= kSmallestBfloat16 ? Vec(rounded) : value - value;  // +0, and NaN stays NaN
}

// 2^x for x below 127: exactly 1 at 0, and exactly 0 from -127 down. The relative error is 2e-7, or with
// `Rough`, for results that are rounded to bfloat16 anyway, 6e-5.
template <bool Rough = false>
BATON_INLINE Vec exp2(Vec x) {
#if defined(BATON_AVX512)
  Vec f = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  x = max(splat(-127), x);
  Vec shifted = x + kRounder, f = x - (shifted - kRounder);
#endif
  Vec series = splat(9.61812911e-3f);  // ln(2)^n / n!
  if constexpr (!Rough) series = fma(fma(splat(1.54035304e-4f), f, splat(1.33335581e-3f)), f, series);
  series = fma(series, f, splat(5.55041087e-2f));
  series = fma(series, f, splat(2.40226507e-1f));
  series = fma(series, f, splat(6.93147181e-1f));
  series = fma(series, f, splat(1));
#if defined(BATON_AVX512)
  return _mm512_maskz_scalef_ps(0xffff, series, x - f);
#else
  return series * Vec((Bits(shifted) + 127) << 23);  // the low bits of `shifted` are round(x)
#endif
}

BATON_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp2(min(splat(126), x * -kLog2E))); }

inline float inverse_rms(const float* x, int width, float eps) {
  Sum squares;
  for (int start = 0; start < width; start += Sum::kTerms) {
    BATON_UNROLL for (int part = 0; part < Sum::kParts; part++) {
      int at = start + part * kLanes;
      Vec value = load_first(x + at, width - at);
      squares.parts[part] = fma(value, value, squares.parts[part]);
    }
  }
  return 1.f / std::sqrt(squares.total() / float(width) + eps);
}

}  // namespace baton::BATON_ISA
