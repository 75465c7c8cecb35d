// The ways to multiply unpacked levels by a strip's codes, for the micro-kernel of grouped.h. All give the same integers.
//
// A policy's `add` accumulates four int8 products in each lane, and `total` gives the int32 sums after kPart terms.
// With kUnsigned, weights are biased so that the lowest level is zero, and the sum starts from the correction for that.
#pragma once

#include "quantized.h"

namespace baton::BATON_ISA {

using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));

struct InLanes {
  static constexpr bool kInHalves = false, kInFloats = false;
  static constexpr int kPart = Grouping::kStrip;
  static BATON_INLINE Ints total(Ints sum) { return sum; }
  static BATON_INLINE Vec scaled(Ints sum, float scale) { return __builtin_convertvector(sum, Vec) * scale; }
};

// Sums in the low bits of a float that starts as kRounder times the strip's scale, which is a power of two. One unit of
// that float is worth the scale, so subtracting its start both converts the sum and scales it, exactly.
template <class Dot>
struct InFloats : Dot {
  static constexpr bool kInFloats = true;
  static BATON_INLINE Vec scaled(Ints sum, float start) { return Vec(sum) - start; }
};

#if defined(BATON_AVX512) || defined(BATON_AVX2)

BATON_INLINE Shorts sum_pairs(Ints unsigned_bytes, Ints bytes) {
#if defined(BATON_AVX512)
  return Shorts(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(bytes)));
#else
  return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(bytes)));
#endif
}

BATON_INLINE Ints sum_halves(Shorts halves) { return multiply_halves(Ints(halves), Ints(Shorts{} + 1)); }

// Accumulates in int16, for levels so small that each half of a sum of `Part` terms fits. On the way it may wrap around.
template <int Part>
struct SmallLevels : InLanes {
  static constexpr bool kUnsigned = true, kInHalves = true;
  static constexpr int kPart = Part;
  static BATON_INLINE Ints add(Ints sum, Ints weights, Ints terms) {
    using Wrapping = uint16_t __attribute__((vector_size(sizeof(Vec))));
    sum = Ints(Wrapping(sum) + Wrapping(sum_pairs(weights, terms)));
    asm("" : "+v"(sum));  // or GCC regroups the integer sums, and runs out of registers
    return sum;
  }
  static BATON_INLINE Ints total(Ints sum) { return sum_halves(Shorts(sum)); }
};

// Moves each weight's sign to its activation, so that `vpmaddubsw` cannot saturate.
struct AnyLevels : InLanes {
  static constexpr bool kUnsigned = false;
  static BATON_INLINE Ints add(Ints sum, Ints weights, Ints terms) {
#if defined(BATON_AVX512)
    __m512i sizes = _mm512_maskz_abs_epi8(~0ull, __m512i(weights)), own = __m512i(terms);
    own = _mm512_mask_sub_epi8(own, _mm512_movepi8_mask(__m512i(weights)), __m512i{}, own);
#else
    __m256i sizes = _mm256_abs_epi8(__m256i(weights)), own = _mm256_sign_epi8(__m256i(terms), __m256i(weights));
#endif
    sum += sum_halves(sum_pairs(Ints(sizes), Ints(own)));
    asm("" : "+v"(sum));
    return sum;
  }
};

struct DotProduct : InLanes {
  static constexpr bool kUnsigned = true;
  static BATON_INLINE Ints add(Ints sum, Ints weights, Ints terms) {
    return Ints(Int8Dot::multiply_add(Vec(terms), Vec(weights), Vec(sum)));
  }
};

#else

struct AnyLevels : InLanes {
  static constexpr bool kUnsigned = false;
  static BATON_INLINE Ints add(Ints sum, Ints weights, Ints terms) {
    auto even = [](Ints bytes) { return Shorts(Bits(bytes) << 8) >> 8; };
    Ints pairs = Ints(even(weights) * even(terms) + (Shorts(weights) >> 8) * (Shorts(terms) >> 8));
    return sum + (pairs >> 16) + (Ints(Bits(pairs) << 16) >> 16);
  }
};
template <int Part>
using SmallLevels = AnyLevels;

#if defined(BATON_NEON)
struct DotProduct : AnyLevels {
  static BATON_INLINE Ints add(Ints sum, Ints weights, Ints terms) {
    return Ints(Int8Dot::multiply_add(Vec(terms), Vec(weights), Vec(sum)));
  }
};
#else
using DotProduct = AnyLevels;
#endif
#endif

}  // namespace baton::BATON_ISA
