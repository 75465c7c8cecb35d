// The operand formats of the micro-kernel in tile.h, one for each stored type. A format defines:
//   Act, narrow     the type of the left operand, and its conversion from float32; kRounded if that rounds to bfloat16
//   kDepth, kBytes  the terms in a step, and the bytes in a stored element
//   kPasses         the multiply-adds that a step takes: one for each term, or one for a pair
//   left, right     the operands of a pass: one row's terms broadcast to every lane, and kLanes outputs of the panel
#pragma once

#include "quantized.h"

namespace baton::BATON_ISA {

struct Floats {
  using Act = float;
  static constexpr bool kRounded = false;
  static BATON_INLINE void narrow(Act* to, Vec value) { store(to, value); }
  static BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
};

struct RoundedFloats : Floats {
  static constexpr bool kRounded = true;
  static BATON_INLINE void narrow(Act* to, Vec value) { store(to, round_to_bfloat16(value)); }
#if defined(BATON_PORTABLE)
  static BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return a * b + sum; }  // the product is exact
#endif
};

struct Float32 : Floats {
  static constexpr int kDepth = 1, kPasses = 1, kBytes = 4;
  static BATON_INLINE Vec left(const Act* terms, int) { return splat(*terms); }
  BATON_INLINE Vec right(const char* from, int) const { return load(from); }
};

// Adds the second term of each pair first, as AVX-512's `vdpbf16ps` does, so that every processor matches its bits.
template <class Left>
struct InPairs : Left {
  static constexpr int kDepth = 2, kPasses = 2;
  static BATON_INLINE Vec left(const float* terms, int pass) { return splat(terms[1 - pass]); }
};

template <Type T>
constexpr int kMantissaBits = T == Type::fp8_e4m3 ? 3 : 2;
template <Type T>
constexpr int kExponentBias = T == Type::fp8_e4m3 ? 7 : 15;

// Decodes an 8-bit code, whose value is exact in bfloat16. The cache never holds the codes of NaN and infinity.
template <Type T>
constexpr float byte_value(int code) {
  if (T == Type::int8) return float(int8_t(code));
  constexpr int kMantissa = kMantissaBits<T>, kBias = kExponentBias<T>;
  int exponent = (code & 0x7f) >> kMantissa, fraction = code & ((1 << kMantissa) - 1);
  float value = float(exponent ? fraction + (1 << kMantissa) : fraction);
  for (int power = 1; power < exponent; power++) value *= 2;
  value /= float(1 << (kBias - 1 + kMantissa));
  return code & 0x80 ? -value : value;
}

template <Type T>
struct ByteTables {
  float value[256];
  alignas(64) uint8_t low[128], high[128];  // the two bytes of each magnitude as bfloat16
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

template <class Left>
struct DecodedPairs : InPairs<Left> {
  static constexpr int kBytes = 4;
  BATON_INLINE Vec right(const char* from, int pass) const { return load(from + pass * sizeof(Vec)); }
};

template <Type T, class Left>
struct Bytes : InPairs<Left> {
  using Decoded = DecodedPairs<Left>;
  static constexpr int kBytes = 1;
  BATON_INLINE Vec right(const char* from, int pass) const {
#if defined(BATON_PORTABLE)
    Vec values;
    for (int lane = 0; lane < kLanes; lane++) values[lane] = kByteTables<T>.value[uint8_t(from[2 * lane + 1 - pass])];
    return values;
#else
    using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
    Shorts pairs = load<Shorts>(from);
    if (T == Type::int8) {
#if defined(BATON_AVX512)
      Ints wide = Ints(_mm512_maskz_cvtepi16_epi32(0xffff, __m256i(pairs)));
#elif defined(BATON_AVX2)
      Ints wide = Ints(_mm256_cvtepi16_epi32(__m128i(pairs)));
#else
      Ints wide = vmovl_s16(pairs);
#endif
      return __builtin_convertvector(pass == 0 ? wide >> 8 : wide << 24 >> 24, Vec);
    }
    // An fp8 code, moved to the top of a float16, is its value times a power of two.
    Shorts halves = pass == 0 ? pairs : pairs << 8;
    halves = T == Type::fp8_e5m2 ? halves & int16_t(0xff00) : halves >> 1 & int16_t(0xbf80);
    return T == Type::fp8_e5m2 ? from_float16(&halves) : from_float16(&halves) * 256.f;
#endif
  }
};

#if defined(BATON_AVX512_BF16)

struct Bfloat16Dot {
  using Act = uint16_t;
  static constexpr bool kRounded = true;
  static constexpr int kDepth = 2, kPasses = 1;
  static BATON_INLINE void narrow(Act* to, Vec value) {
    __mmask16 kept = _mm512_cmp_ps_mask(abs(value), splat(kSmallestBfloat16), _CMP_NLT_UQ);
    store(to, _mm512_maskz_cvtneps_pbh(kept, value));
  }
  static BATON_INLINE Vec left(const Act* terms, int) { return Vec(_mm512_set1_epi32(load<int32_t>(terms))); }
  static BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};

struct Bfloat16 : Bfloat16Dot {
  static constexpr int kBytes = 2;
  BATON_INLINE Vec right(const char* from, int) const { return load(from); }
};

// Duplicates each fp8 code, then looks up the low byte of its bfloat16 in one copy and the high byte in the other.
template <Type T>
struct BytesAsBfloat16 : Bfloat16Dot {
  using Decoded = Bfloat16;
  static constexpr int kBytes = 1;
  static constexpr __mmask64 kLow = 0x5555555555555555;
  const __m512i low0 = load<__m512i>(kByteTables<T>.low), low1 = load<__m512i>(kByteTables<T>.low + 64);
  const __m512i high0 = load<__m512i>(kByteTables<T>.high), high1 = load<__m512i>(kByteTables<T>.high + 64);
  const __m512i duplicate = __m512i(Bits(lane_indices()) * 0x02020202 + 0x01010000);

  BATON_INLINE Vec right(const char* from, int) const {
    __m512i codes = _mm512_maskz_permutexvar_epi8(~0ull, duplicate, _mm512_castsi256_si512(load<__m256i>(from)));
    __m512i bytes = _mm512_mask2_permutex2var_epi8(low0, codes, kLow, low1);
    bytes = _mm512_mask2_permutex2var_epi8(high0, bytes, ~kLow, high1);
    return Vec(Bits(bytes) | (Bits(codes) & 0x80008000));
  }
};

#else

struct Bfloat16 : InPairs<RoundedFloats> {
  static constexpr int kBytes = 2;
  BATON_INLINE Vec right(const char* from, int pass) const {
    return Vec(pass == 0 ? load<Bits>(from) & 0xffff0000 : load<Bits>(from) << 16);
  }
};

template <Type T>
using BytesAsBfloat16 = Bytes<T, RoundedFloats>;

#endif

// Calls `use` with the format that reads this cache.
template <class Use>
void with_format(const Cache& cache, bool dot_product, Use use) {
  auto bytes = [&]<Type T>() {
    if (cache.compute != Type::bfloat16) return use(Bytes<T, Floats>());
    if constexpr (T == Type::int8) {
      dot_product ? use(Int8Dot()) : use(Int8Plain());
    } else {
      use(BytesAsBfloat16<T>());
    }
  };
  switch (cache.type) {
    case Type::float32: return use(Float32());
    case Type::bfloat16: return use(Bfloat16());
    case Type::int8: return bytes.template operator()<Type::int8>();
    case Type::fp8_e4m3: return bytes.template operator()<Type::fp8_e4m3>();
    case Type::fp8_e5m2: return bytes.template operator()<Type::fp8_e5m2>();
    case Type::grouped: return;  // only weights are group-quantized
  }
}

}  // namespace baton::BATON_ISA
