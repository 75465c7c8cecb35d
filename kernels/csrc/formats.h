// How a panel of each stored type is multiplied. A format says:
//   Act, narrow     the type of the left operand, and how floats become it
//   kDepth, kBytes  terms in a step, and bytes in a stored element
//   kPasses         multiply-adds that a step takes: one for each term, or one for the pair
//   left, right     the operands of a pass: one row's terms in every lane, and kLanes outputs of the panel
#pragma once

#include "ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

struct FloatArithmetic {
  using Act = float;
  static BATON_INLINE void narrow(Act* to, Vec value) { store(to, value); }
  static BATON_INLINE Vec left(const Act* terms, int pass) { return splat(terms[pass]); }
  static BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
};

struct Float32 : FloatArithmetic {
  static constexpr int kDepth = 1, kPasses = 1, kBytes = 4;
  BATON_INLINE Vec right(const char* from, int) const { return load(from); }
};

// The value of an 8-bit code. Each is exact in bfloat16. The codes of NaN and infinity are never written.
template <Type T>
constexpr float byte_value(int code) {
  if (T == Type::int8) return float(int8_t(code));
  constexpr int kMantissa = T == Type::fp8_e4m3 ? 3 : 2, kBias = T == Type::fp8_e4m3 ? 7 : 15;
  int exponent = (code & 0x7f) >> kMantissa, fraction = code & ((1 << kMantissa) - 1);
  float value = float(exponent ? fraction + (1 << kMantissa) : fraction);
  for (int power = 1; power < exponent; power++) value *= 2;
  value /= float(1 << (kBias - 1 + kMantissa));
  return code & 0x80 ? -value : value;
}

template <Type T>
struct ByteTables {
  float value[256];
  alignas(64) uint8_t low[128], high[128];  // the bytes of the magnitude as bfloat16
  constexpr ByteTables() : value(), low(), high() {
    for (int code = 0; code < 256; code++) value[code] = byte_value<T>(code);
    for (int code = 0; code < 128; code++) {
      low[code] = uint8_t(std::bit_cast<uint32_t>(value[code]) >> 16);
      high[code] = uint8_t(std::bit_cast<uint32_t>(value[code]) >> 24);
    }
  }
};
template <Type T>
inline constexpr ByteTables<T> kByteTables;

template <Type T>
struct BytesAsFloat : FloatArithmetic {
  using Decoded = Float32;
  static constexpr int kDepth = 1, kPasses = 1, kBytes = 1;
  BATON_INLINE Vec right(const char* from, int) const {
    // An fp8 code, moved to the top of a float16, is its value times a power of two.
    [[maybe_unused]] auto as_halves = [](auto codes) {
      return T == Type::fp8_e5m2 ? codes << 8 : (codes << 7) & int16_t(0xbf80);
    };
    [[maybe_unused]] auto rescaled = [](Vec value) { return T == Type::fp8_e5m2 ? value : value * 256.f; };
#if defined(BATON_AVX512)
    __m128i codes = load<__m128i>(from);
    if (T == Type::int8) return __builtin_convertvector(Ints(_mm512_maskz_cvtepi8_epi32(0xffff, codes)), Vec);
    return rescaled(_mm512_maskz_cvtph_ps(0xffff, __m256i(as_halves(__v16hi(_mm256_cvtepi8_epi16(codes))))));
#elif defined(BATON_AVX2)
    __m128i codes = _mm_cvtsi64_si128(load<int64_t>(from));
    if (T == Type::int8) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes));
    return rescaled(_mm256_cvtph_ps(__m128i(as_halves(__v8hi(_mm_cvtepi8_epi16(codes))))));
#elif defined(BATON_NEON)
    int16x4_t codes = vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))));
    if (T == Type::int8) return vcvtq_f32_s32(vmovl_s16(codes));
    return rescaled(vcvt_f32_f16(vreinterpret_f16_s16(as_halves(codes))));
#else
    Vec values;
    for (int lane = 0; lane < kLanes; lane++) values[lane] = kByteTables<T>.value[uint8_t(from[lane])];
    return values;
#endif
  }
};

#if defined(BATON_AVX512_BF16)

struct PairArithmetic {
  using Act = uint16_t;
  static constexpr int kDepth = 2, kPasses = 1;
  static BATON_INLINE void narrow(Act* to, Vec value) { store(to, _mm512_cvtneps_pbh(value)); }
  static BATON_INLINE Vec left(const Act* terms, int) { return Vec(_mm512_set1_epi32(load<int32_t>(terms))); }
  static BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};

struct Bfloat16 : PairArithmetic {
  static constexpr int kBytes = 2;
  BATON_INLINE Vec right(const char* from, int) const { return load(from); }
};

// Doubles each code, then looks up the low byte of its bfloat16 in one copy and the high byte in the other.
template <Type T>
struct BytesAsBfloat16 : PairArithmetic {
  using Decoded = Bfloat16;
  static constexpr int kBytes = 1;
  static constexpr __mmask64 kLow = 0x5555555555555555;
  const __m512i low0 = load<__m512i>(kByteTables<T>.low), low1 = load<__m512i>(kByteTables<T>.low + 64);
  const __m512i high0 = load<__m512i>(kByteTables<T>.high), high1 = load<__m512i>(kByteTables<T>.high + 64);
  const __m512i doubling = __m512i(Bits(lane_indices()) * 0x02020202 + 0x01010000);

  BATON_INLINE Vec right(const char* from, int) const {
    __m512i codes = _mm512_maskz_permutexvar_epi8(~0ull, doubling, _mm512_castsi256_si512(load<__m256i>(from)));
    __m512i bytes = T == Type::int8 ? _mm512_maskz_abs_epi8(~0ull, codes) : codes;
    bytes = _mm512_mask2_permutex2var_epi8(low0, bytes, kLow, low1);
    bytes = _mm512_mask2_permutex2var_epi8(high0, bytes, ~kLow, high1);
    return Vec(Bits(bytes) | (Bits(codes) & 0x80008000));
  }
};

#else

// Without a bfloat16 instruction the left operand stays float32, and the two terms are added in turn.
struct Bfloat16 : FloatArithmetic {
  static constexpr int kDepth = 2, kPasses = 2, kBytes = 2;
  BATON_INLINE Vec right(const char* from, int pass) const {
    return Vec(pass == 0 ? load<Bits>(from) << 16 : load<Bits>(from) & 0xffff0000);
  }
};

template <Type T>
using BytesAsBfloat16 = BytesAsFloat<T>;

#endif

// Calls `use` with the format in which this instruction set keeps the cache.
template <class Use>
void with_format(const Cache& cache, Use use) {
  auto bytes = [&]<Type T>() {
    cache.compute == Type::bfloat16 ? use(BytesAsBfloat16<T>()) : use(BytesAsFloat<T>());
  };
  switch (cache.type) {
    case Type::float32: return use(Float32());
    case Type::bfloat16: return use(Bfloat16());
    case Type::int8: return bytes.template operator()<Type::int8>();
    case Type::fp8_e4m3: return bytes.template operator()<Type::fp8_e4m3>();
    case Type::fp8_e5m2: return bytes.template operator()<Type::fp8_e5m2>();
  }
}

}  // namespace baton::BATON_ISA
