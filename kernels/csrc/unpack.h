// Turns one block of one panel of grouped weights (layout in ops.h) into bytes and floats. Nothing is lost.
#pragma once

#include "ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

using Octets = uint8_t __attribute__((vector_size(sizeof(Vec))));

// Each index is below 16, and `table` has its 16 bytes again and again.
BATON_INLINE Octets from_table(Octets table, Octets indices) {
#if defined(BATON_AVX512)
  return Octets(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(BATON_AVX2)
  return Octets(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(BATON_NEON)
  return vqtbl1q_u8(table, indices);
#else
  for (int at = 0; at < 16; at++) indices[at] = table[indices[at]];
  return indices;
#endif
}

// kLanes numbers of `Bytes` each, as 32-bit integers.
template <class Small>
BATON_INLINE Ints widened(const char* from) {
#if defined(BATON_AVX2)  // where GCC would convert lane by lane
  if (sizeof(Small) == 2) return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
  return Ints(std::is_signed_v<Small> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif defined(BATON_AVX512)
  if (sizeof(Small) == 2) return Ints(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
  __m128i bytes = load<__m128i>(from);
  return Ints(std::is_signed_v<Small> ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes) : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#else
  typedef Small Several __attribute__((vector_size(sizeof(Small) * kLanes)));
  Several several;
  std::memcpy(&several, from, sizeof several);
  return __builtin_convertvector(several, Ints);
#endif
}

// Calls `use(index of the vector, its floats)` for `rows` rows of 16 numbers.
template <class Use>
BATON_INLINE void each_number(Number type, const char* from, int rows, Use use) {
  auto each = [&](auto convert) __attribute__((always_inline)) {
    for (int row = 0; row < rows; row++) {
      BATON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes, from += kLanes * size_of(type)) {
        use(row, lane, convert(from));
      }
    }
  };
  switch (type) {
    case Number::none: return;
    case Number::int8: return each([](const char* at) { return __builtin_convertvector(widened<int8_t>(at), Vec); });
    case Number::uint8: return each([](const char* at) { return __builtin_convertvector(widened<uint8_t>(at), Vec); });
    case Number::float16: return each([](const char* at) { return from_float16(at); });
    case Number::bfloat16: return each([](const char* at) { return Vec(Bits(widened<uint16_t>(at)) << 16); });
    case Number::float32: return each([](const char* at) { return load(at); });
  }
}

// Gives each code's level, plus a bias.
class Levels {
  Octets table, shift;

 public:
  Levels(const Grouping& grouping, int bias) : shift(Octets{} + uint8_t(grouping.lowest + bias)) {
    for (size_t at = 0; at < sizeof table; at += 16) {
      store(reinterpret_cast<char*>(&table) + at, grouping.first_levels ? grouping.first_levels : 0x0706050403020100);
      store(reinterpret_cast<char*>(&table) + at + 8, grouping.first_levels ? grouping.last_levels : 0x0f0e0d0c0b0a0908);
    }
    table += grouping.first_levels ? Octets{} + uint8_t(bias) : shift;
  }

  // Of one step of a strip, for the kLanes outputs from `lane` on.
  template <int Width>
  BATON_INLINE Ints at(const char* strip, int step, int lane) const {
    auto row = [=](int index) __attribute__((always_inline)) { return load<Bits>(strip + 4 * (index * kPanel + lane)); };
    Bits four = Width == 8 ? row(step) : row(step / 2) >> step % 2 * 4 & 0x0f0f0f0f;
    if constexpr (Width == 5 || Width == 6) {
      constexpr int kMore = Width - 4;
      const int place = step * kMore % 8;
      Bits more = row(4 + step * kMore / 8);
      four |= (place > 4 ? more >> (place - 4) : more << (4 - place)) & 0x10101010 * ((1 << kMore) - 1);
    }
    return Ints(Width == 4 ? from_table(table, Octets(four)) : Octets(four) + shift);
  }
};

// Calls `use.operator()<bits>()`.
template <class Use>
BATON_INLINE void with_width(int bits, Use use) {
  if (bits == 4) use.template operator()<4>();
  if (bits == 5) use.template operator()<5>();
  if (bits == 6) use.template operator()<6>();
  if (bits == 8) use.template operator()<8>();
}

// A weight is scale * level + offset.
struct alignas(64) Unpacked {
  static constexpr int kSteps = Grouping::kBlock / 4, kStepBytes = 4 * kPanel, kMostGroups = Grouping::kBlock / 16;
  int8_t codes[kSteps][kPanel][4];  // each level plus a bias
  float scales[kMostGroups][kPanel], offsets[kMostGroups][kPanel];

  [[gnu::noinline]] void unpack_codes(int bits, const char* from, int strips, Levels levels) {
    with_width(bits, [&]<int Width>() __attribute__((always_inline)) {
      for (int strip = 0; strip < strips; strip++, from += Width * kStepBytes) {
        BATON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
          Ints steps[8];
          BATON_UNROLL for (int step = 0; step < 8; step++) steps[step] = levels.at<Width>(from, step, lane);
          BATON_UNROLL for (int step = 0; step < 8; step++) store(codes[8 * strip + step][lane], steps[step]);
        }
      }
    });
  }

  [[gnu::noinline]] void unpack_numbers(const Grouping& grouping, const char* from, int strips) {
    const int groups = grouping.size == Grouping::kStrip ? strips : 2 * strips;
    from += strips * grouping.strip_bytes();
    const char* own_offsets = from + groups * kPanel * size_of(grouping.scales);
    Vec of_block[2][kPanel / kLanes] = {};
    each_number(grouping.blocks, own_offsets + groups * kPanel * size_of(grouping.offsets),
                1 + grouping.has_block_offsets(), [&](int row, int lane, Vec value) { of_block[row][lane / kLanes] = value; });
    each_number(grouping.scales, from, groups, [&](int group, int lane, Vec scale) {
      store(&scales[group][lane], of_block[0][lane / kLanes] * scale);
    });
    const bool zero_points = !grouping.has_block_offsets();
    each_number(grouping.offsets, own_offsets, groups, [&](int group, int lane, Vec offset) {
      store(&offsets[group][lane], (zero_points ? -load(&scales[group][lane]) : of_block[1][lane / kLanes]) * offset);
    });
  }
};

}  // namespace baton::BATON_ISA
