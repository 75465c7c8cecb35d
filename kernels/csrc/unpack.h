// Losslessly unpacks one block of one panel of group-quantized weights (layout in ops.h) into int8 and float32.
#pragma once

#include "ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

using Octets = uint8_t __attribute__((vector_size(sizeof(Vec))));

// Looks up each byte of `indices`, which are below 16. `table` repeats its 16 bytes across the vector.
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

// Repeats 16 bytes across a vector.
BATON_INLINE Octets repeated(uint64_t first, uint64_t last) {
  uint64_t __attribute__((vector_size(sizeof(Vec)))) words;
  BATON_UNROLL for (int at = 0; at < kLanes / 2; at++) words[at] = at % 2 ? last : first;
  return Octets(words);
}

// Loads kLanes integers of type `Small` as int32.
template <class Small>
BATON_INLINE Ints load_ints(const char* from) {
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

// Converts `rows` rows of 16 numbers to float32, and calls `use(row, first lane, values)` for each vector.
template <class Use>
BATON_INLINE void each_number(Number type, const char* from, int rows, Use use) {
  auto each = [&](auto convert) __attribute__((always_inline)) {
    for (int row = 0; row < rows; row++) {
      BATON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes, from += row_bytes(type) / (kPanel / kLanes)) {
        use(row, lane, convert(from));
      }
    }
  };
  switch (type) {
    case Number::none: return;
    case Number::uint4:
      for (int row = 0; row < rows; row += 2, from += kPanel) {
        BATON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
          const Ints pair = load_ints<uint8_t>(from + lane);
          use(row, lane, __builtin_convertvector(pair & 15, Vec));
          use(row + 1, lane, __builtin_convertvector(pair >> 4, Vec));
        }
      }
      return;
    case Number::int8: return each([](const char* at) { return __builtin_convertvector(load_ints<int8_t>(at), Vec); });
    case Number::uint8: return each([](const char* at) { return __builtin_convertvector(load_ints<uint8_t>(at), Vec); });
    case Number::float16: return each([](const char* at) { return from_float16(at); });
    case Number::bfloat16: return each([](const char* at) { return Vec(Bits(load_ints<uint16_t>(at)) << 16); });
    case Number::float32: return each([](const char* at) { return load(at); });
  }
}

// Decodes packed codes to their levels, plus a bias.
class Levels {
  // A nibble holds two 2-bit codes. `table` gives the level of the lower one, and `upper_table` that of the other.
  Octets table, upper_table, shift;

 public:
  Levels(const Grouping& grouping, int bias) : shift(Octets{} + uint8_t(grouping.lowest + bias)) {
    const Octets nibbles = repeated(0x0706050403020100, 0x0f0e0d0c0b0a0908);
    const Octets levels =
        grouping.first_levels ? repeated(grouping.first_levels, grouping.last_levels) + uint8_t(bias) : nibbles + shift;
    table = grouping.bits == 2 ? from_table(levels, nibbles & 3) : levels;
    upper_table = from_table(levels, nibbles >> 2);
  }

  // Returns the four levels of one step of a strip, for each of the kLanes outputs from `lane` on.
  template <int Width>
  BATON_INLINE Ints at(const char* strip, int step, int lane) const {
    auto row = [=](int index) __attribute__((always_inline)) { return load<Bits>(strip + 4 * (index * kPanel + lane)); };
    if constexpr (Width == 2) {
      return Ints(from_table(step % 2 ? upper_table : table, Octets(row(step / 4) >> step / 2 % 2 * 4 & 0x0f0f0f0f)));
    }
    if constexpr (Width == 3) {
      if (step < 6) return Ints(from_table(table, Octets(row(step / 2) >> step % 2 * 3 & 0x07070707)));
      return Ints(from_table(table, Octets((row(step - 6) >> 6 & 0x03030303) | (row(2) >> (step - 2) & 0x04040404))));
    }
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

// Turns `bits` into a template argument: calls `use.operator()<bits>()`.
template <class Use>
BATON_INLINE void with_width(int bits, Use use) {
  if (bits == 2) use.template operator()<2>();
  if (bits == 3) use.template operator()<3>();
  if (bits == 4) use.template operator()<4>();
  if (bits == 5) use.template operator()<5>();
  if (bits == 6) use.template operator()<6>();
  if (bits == 8) use.template operator()<8>();
}

// One unpacked block, in which a weight is scale * level + offset.
struct alignas(64) Unpacked {
  static constexpr int kSteps = Grouping::kBlock / 4, kStepBytes = 4 * kPanel, kMaxGroups = Grouping::kBlock / 16;
  int8_t codes[kSteps][kPanel][4];  // each level plus a bias
  float scales[kMaxGroups][kPanel], offsets[kMaxGroups][kPanel];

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
    const char* group_offsets = from + groups * row_bytes(grouping.scales);
    Vec per_block[2][kPanel / kLanes] = {};
    each_number(grouping.blocks, group_offsets + groups * row_bytes(grouping.offsets),
                1 + grouping.has_block_offsets(), [&](int row, int lane, Vec value) { per_block[row][lane / kLanes] = value; });
    each_number(grouping.scales, from, groups, [&](int group, int lane, Vec scale) {
      store(&scales[group][lane], per_block[0][lane / kLanes] * scale);
    });
    const bool zero_points = !grouping.has_block_offsets();
    each_number(grouping.offsets, group_offsets, groups, [&](int group, int lane, Vec offset) {
      store(&offsets[group][lane], (zero_points ? -load(&scales[group][lane]) : per_block[1][lane / kLanes]) * offset);
    });
  }
};

}  // namespace baton::BATON_ISA
