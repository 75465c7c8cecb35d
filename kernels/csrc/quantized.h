// The formats for tile.h whose products are integers: int8 weights (W8A8) or int8 KV, by dynamically quantized rows.
//
// In W8A8, a row of activations gets the same Hadamard transform as the weights, and one scale of its own. Reduction order: a
// group's sum is an exact integer, with or without a dot-product instruction. Groups are scaled and added in order.
#pragma once

#if defined(BATON_NEON) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(BATON_AVX2)
#include <cpuid.h>
#endif

#include "hadamard.h"
#include "ops.h"

namespace baton::BATON_ISA {

// The accumulators are int32, stored in the bits of a `Vec` so that tile.h needs no second type.
struct Int8Weights {
  using Act = int8_t;
  static constexpr int kDepth = 4, kBytes = 1;
  static constexpr bool kRounded = true;
  static constexpr int kBias = 128;  // `right` returns each code plus this
  static BATON_INLINE Vec left(const Act* terms, int) { return Vec(Ints{} + load<int32_t>(terms)); }
  static BATON_INLINE void narrow(Act* to, Ints codes) {
#if defined(BATON_AVX512)  // GCC would convert lane by lane
    store(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(codes)));
#elif defined(BATON_NEON)
    store(to, vgetq_lane_s32(int32x4_t(vqtbl1q_u8(uint8x16_t(codes), uint8x16_t(Ints{} + 0x0c080400))), 0));
#elif defined(BATON_AVX2)
    __m256i bytes = _mm256_shuffle_epi8(__m256i(codes), _mm256_set1_epi32(0x0c080400));
    store(to, _mm256_extract_epi32(bytes, 0)), store(to + 4, _mm256_extract_epi32(bytes, 4));
#else
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    store(to, __builtin_convertvector(codes, Bytes));
#endif
  }
};

template <class Format>
constexpr bool kIsInteger = std::is_base_of_v<Int8Weights, Format>;

#if defined(BATON_AVX512) || defined(BATON_AVX2)

// `vpmaddwd`: multiplies int16 values, and adds the two products in each lane.
BATON_INLINE Ints multiply_halves(Ints a, Ints b) {
#if defined(BATON_AVX512)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
}

// Multiplies a step's even terms as int16, and then its odd ones, because `vpmaddubsw` on bytes would saturate.
struct Int8Plain : Int8Weights {
  using Act = int16_t;
  using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
  static constexpr int kPasses = 2;
  static BATON_INLINE void narrow(Act* to, Ints codes) {  // each step in the order 0, 2, 1, 3
#if defined(BATON_AVX512)
    store(to, _mm512_maskz_cvtepi32_epi16(0xffff, _mm512_maskz_shuffle_epi32(0xffff, __m512i(codes), _MM_PERM_DBCA)));
#else
    __m256i steps = _mm256_shuffle_epi8(__m256i(codes), _mm256_set1_epi64x(0x0d0c050409080100));
    store(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(steps, 0b1000)));
#endif
  }
  static BATON_INLINE Vec left(const Act* terms, int pass) { return Vec(Ints{} + load<int32_t>(terms + 2 * pass)); }
  BATON_INLINE Vec right(const char* from, int pass) const {
    return Vec(pass == 0 ? load<Halves>(from) & 0xff : load<Halves>(from) >> 8);
  }
  static BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    sum = Vec(Ints(sum) + multiply_halves(Ints(a), Ints(b)));
    asm("" : "+v"(sum));  // or GCC regroups the integer sums, and runs out of registers
    return sum;
  }
};

// VNNI is written in assembly, because a compiler flag would make the whole object require it.
struct Int8Dot : Int8Weights {
  static constexpr int kPasses = 1;
  BATON_INLINE Vec right(const char* from, int) const { return load(from); }
  static BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(BATON_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(b), "x"(a));
#endif
    return sum;
  }
};

inline bool has_dot_product() {
#if defined(BATON_AVX512)
  return __builtin_cpu_supports("avx512vnni");
#else
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;  // AVX-VNNI
#endif
}

#else

struct Int8Plain : Int8Weights {
  static constexpr int kPasses = 4;
  static BATON_INLINE Vec left(const Act* terms, int pass) { return Vec(Ints{} + terms[pass]); }
  BATON_INLINE Vec right(const char* from, int pass) const { return Vec(load<Bits>(from) >> 8 * pass & 0xff); }
  static BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return Vec(Ints(sum) + Ints(a) * Ints(b)); }
};

#if defined(BATON_NEON)

// Clang 14 cannot enable `sdot` or `smmla` for one statement, so they are encoded from the numbers of their registers.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lv\\n, \\n\n.endr");

struct Int8Dot : Int8Weights {
  static constexpr int kPasses = 1, kBias = 0;
  BATON_INLINE Vec right(const char* from, int) const { return Vec(load<Bits>(from) ^ 0x80808080); }
  static BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__ARM_FEATURE_DOTPROD)
    return Vec(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
#else
    asm(".inst 0x4e809400 | .L%0 | (.L%1 << 5) | (.L%2 << 16)" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
#endif
  }
};

inline bool has_dot_product() {
#if defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

#else

using Int8Dot = Int8Plain;
inline bool has_dot_product() { return false; }

#endif
#endif

// Magnitudes compare as their bits do, and NaN is above them all.
BATON_INLINE Ints larger_magnitude(Ints peak, Vec value) {
  Ints size = Ints(abs(value));
  return size > peak ? size : peak;
}

// Returns the scale that takes the largest of these magnitudes to 127, or NaN if any is not finite.
BATON_INLINE float int8_scale(Ints peak) { return std::max(lane_max(Vec(peak)) / 127, 1e-30f) + lane_sum(Vec(peak) * 0.f); }

// Rounds values that are already divided by their scale to even, and writes them. Returns the codes.
template <class Format>
BATON_INLINE Vec write_codes(typename Format::Act* to, Vec value) {
  Vec shifted = max(value, splat(-127)) + kRounder;  // NaN becomes a number
  Format::narrow(to, Ints(shifted));
  return shifted - kRounder;
}

// Hadamard-transforms each group of a row into `out`, in registers and in the order of hadamard.h. Returns the row's scale.
template <class Values>
BATON_INLINE float hadamard_row(Values values, int width, float* out) {
  constexpr int kVecs = kGroupTerms / kLanes, kLevels = std::countr_zero(unsigned(kVecs));
  const float scale = 1 / std::sqrt(float(kGroupTerms));
  Ints peak{};
  for (int start = 0; start < width; start += kGroupTerms) {
    Vec group[kVecs];
    BATON_UNROLL for (int at = 0; at < kVecs; at++) group[at] = butterflies(values(start + at * kLanes) * scale, kGroupTerms);
    BATON_UNROLL for (int level = 0; level < kLevels; level++) {
      BATON_UNROLL for (int at = 0; at < kVecs; at++) {
        if (at >> level & 1) continue;
        const Vec low = group[at], high = group[at | 1 << level];
        group[at] = low + high, group[at | 1 << level] = low - high;
      }
    }
    BATON_UNROLL for (int at = 0; at < kVecs; at++) {
      peak = larger_magnitude(peak, group[at]);
      store(out + start + at * kLanes, group[at]);
    }
  }
  return int8_scale(peak);
}

// Writes one group's codes, and returns their sum.
template <class Format>
BATON_INLINE int quantize_group(const float* x, float inverse_scale, typename Format::Act* codes) {
  Vec total{};
  BATON_UNROLL for (int at = 0; at < kGroupTerms; at += kLanes) total += write_codes<Format>(codes + at, load(x + at) * inverse_scale);
  return int(lane_sum(total));
}

}  // namespace baton::BATON_ISA
