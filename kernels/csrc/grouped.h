// The GEMM of linear.h for group-quantized weights (layout in ops.h, `Grouping`).
//
// Each strip of 32 activations is quantized to int8 with a scale of its own, so the dot product over a run of 16 or 32
// terms is an exact integer, however it is computed. Reduction order: runs are added in ascending order, as
//   sum = fma(integer dot product * strip's scale, group's scale, sum)
//   sum = fma(sum of the run's activation codes * strip's scale, group's offset, sum)    if there are offsets
#pragma once

#include "quantized.h"
#include "tile.h"
#include "unpack.h"

namespace baton::BATON_ISA {

using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));

// The `Dot` policies below accumulate four int8 products in each lane. With kUnsigned, weights are biased so that the
// lowest level is zero, and the accumulator starts from the correction for that bias.
struct InLanes {
  static constexpr bool kInHalves = false;
  static BATON_INLINE Ints total(Ints sum) { return sum; }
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

// Accumulates in int16, for levels so small that each half of a run's sum fits. Intermediate sums may wrap around.
struct SmallLevels {
  static constexpr bool kUnsigned = true, kInHalves = true;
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

// 32 quantized activations of one row.
struct Strip {
  int8_t codes[Grouping::kStrip];
  float scale;
  // For each run: with offsets, its codes' sum times the scale; otherwise where its integer sum starts.
  union {
    float sum;
    int32_t start;
  } runs[2];
};

class GroupedMatmul {
  static constexpr int kStrips = Grouping::kBlock / Grouping::kStrip;
  static constexpr int kPanels = kVecsPerPanel == 1 ? 2 : 1, kVecs = kPanels * kVecsPerPanel;  // of a tile
  static constexpr int kRows = std::min(6, (kRegisters - 4) / kVecs - 1);
  static constexpr int kFewRows = std::min(4, kRows);  // memory-bound: unpacking codes ahead does not pay
  static constexpr int kFarBytes = 8192;

  // One block of a tile's panels. So that memory is read at an even rate, each step prefetches a little of the next.
  struct Block {
    Unpacked right[kPanels];
    Levels levels;
    int strips, size, bits;
    const char *packed, *ahead;
    size_t panel_bytes, step_bytes;
    Block(const Grouping& grouping, int bias) : levels(grouping, bias), size(grouping.size), bits(grouping.bits) {}
  };
  using Tiles = void (*)(const Strip*, int rows, Block&, float* sums);

  // The micro-kernel. With a code `Width` it decodes packed codes on the fly; with 0 it reads unpacked ones.
  template <class Dot, bool Offsets, int Run, int R, int Width = 0>
  [[gnu::noinline]] static void tile(const Strip* left, Block& block, float* sums) {
    const auto& right = block.right;
    const int strips = block.strips, size = block.size;
    const Levels levels = block.levels;
    const char *packed = block.packed, *ahead = block.ahead;
    const size_t panel_bytes = block.panel_bytes, step_bytes = block.step_bytes;
    auto each = [](auto visit) __attribute__((always_inline)) {
      BATON_UNROLL for (int row = 0; row < R; row++) {
        BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) visit(row, vec, vec / kVecsPerPanel, vec % kVecsPerPanel * kLanes);
      }
    };
    Vec totals[R][kVecs];
    each([&](int row, int vec, int, int) { totals[row][vec] = load(sums + row * kTaskColumns + vec * kLanes); });
    for (size_t index = 0; index < size_t(strips); index++, packed += Width * Unpacked::kStepBytes) {
      const Strip* strip = left + index;
      BATON_UNROLL for (int run = 0; run < Grouping::kStrip / Run; run++) {
        const size_t group = Run == 16 && size == 16 ? 2 * index + run : index;
        Ints integers[R][kVecs];
        each([&](int row, int vec, int, int) {
          integers[row][vec] = Ints{} + (Offsets || !Dot::kUnsigned ? 0 : strip[row * kStrips].runs[run].start);
        });
        BATON_UNROLL for (int step = run * Run / 4; step < (run + 1) * Run / 4; step++, ahead += step_bytes) {
          BATON_UNROLL for (int panel = 0; panel < kPanels; panel++) __builtin_prefetch(ahead + panel * panel_bytes);
          each([&](int row, int vec, int panel, int lane) {
            Ints weights = Width ? levels.at<Width>(packed + panel * panel_bytes, step, lane)
                                 : load<Ints>(right[panel].codes[8 * index + step][lane]);
            Ints terms = Ints{} + load<int32_t>(strip[row * kStrips].codes + 4 * step);
            integers[row][vec] = Dot::add(integers[row][vec], weights, terms);
          });
        }
        each([&](int row, int vec, int panel, int lane) {
          const Strip& own = strip[row * kStrips];
          Vec scaled = __builtin_convertvector(Dot::total(integers[row][vec]), Vec) * own.scale;
          Vec sum = fma(scaled, load(&right[panel].scales[group][lane]), totals[row][vec]);
          if (Offsets) sum = fma(splat(own.runs[run].sum), load(&right[panel].offsets[group][lane]), sum);
          totals[row][vec] = sum;
        });
        if (Run == 16) asm volatile("" ::: "memory");  // or GCC mixes the two runs, and runs out of registers
      }
    }
    each([&](int row, int vec, int, int) { store(sums + row * kTaskColumns + vec * kLanes, totals[row][vec]); });
    block.ahead = ahead;
  }

  template <class Dot, bool Offsets, int Run>
  static void tiles(const Strip* left, int rows, Block& block, float* sums) {
    if (rows == 1) return with_width(block.bits, [&]<int Width>() { tile<Dot, Offsets, Run, 1, Width>(left, block, sums); });
    if (rows <= kFewRows && block.bits == 4) {
      return with_rows<kFewRows>(rows, [&]<int R>() { tile<Dot, Offsets, Run, R, 4>(left, block, sums); });
    }
    for (int panel = 0; panel < kPanels; panel++) {
      block.right[panel].unpack_codes(block.bits, block.packed + panel * block.panel_bytes, block.strips, block.levels);
    }
    for (int row = 0, tiles_left = ceil_div(rows, kRows); row < rows; tiles_left--) {
      int count = ceil_div(rows - row, tiles_left);
      with_rows<kRows>(count, [&]<int R>() {
        tile<Dot, Offsets, Run, R>(left + row * kStrips, block, sums + row * kTaskColumns);
      });
      row += count;
    }
  }

  const Matrix& matrix;
  const int block_rows;
  const Grouping& grouping = matrix.grouping;
  const bool offsets = grouping.offsets != Number::none;
  const int all_strips = ceil_div(matrix.inputs, Grouping::kStrip), blocks = ceil_div(all_strips, kStrips);
  const int largest = std::max(grouping.highest, -grouping.lowest);
  // The run length affects the bits, so it is the same on every processor. 16 lets levels up to 32 be summed in int16.
  const int run = grouping.size == 16 || (largest > 16 && largest <= 32) ? 16 : 32;
  Tiles multiply_block;
  int bias;
  bool in_halves;

  template <class Dot>
  void choose() {
    bias = Dot::kUnsigned ? -grouping.lowest : 0, in_halves = Dot::kInHalves;
    if (offsets) multiply_block = run == 16 ? tiles<Dot, true, 16> : tiles<Dot, true, 32>;
    if (!offsets) multiply_block = run == 16 ? tiles<Dot, false, 16> : tiles<Dot, false, 32>;
  }

 public:
  GroupedMatmul(const Matrix& matrix, int block_rows) : matrix(matrix), block_rows(block_rows) {
    bool can_bias = !offsets || grouping.lowest == 0;  // a strip has no room for both sum and start
    if (can_bias && matrix.dot_product) {
      choose<DotProduct>();
    } else {
      can_bias && largest * run <= 512 ? choose<SmallLevels>() : choose<AnyLevels>();
    }
  }

  // Packed activations are laid out as [block][row][strip].
  size_t left_bytes() const { return size_t(blocks) * block_rows * kStrips * sizeof(Strip); }

  template <class Values>
  BATON_INLINE void prepare(char* left, int row, Values values, float*) const {
    constexpr int kParts = Grouping::kStrip / kLanes;
    for (int index = 0; index < all_strips; index++) {
      Strip& strip = reinterpret_cast<Strip*>(left)[(index / kStrips * block_rows + row) * kStrips + index % kStrips];
      Vec x[kParts], peak{}, probe{}, codes[2] = {};
      BATON_UNROLL for (int part = 0; part < kParts; part++) {
        x[part] = values(index * Grouping::kStrip + part * kLanes);
        peak = max(abs(x[part]), peak), probe += x[part] - x[part];
      }
      strip.scale = any(probe != 0) ? NAN : std::max(lane_max(peak) / 127, 1e-30f);
      const float inverse = 1 / strip.scale;
      BATON_UNROLL for (int part = 0; part < kParts; part++) {
        Vec shifted = max(x[part] * inverse, splat(-127)) + kRounder;  // NaN becomes a number
        Int8Weights::narrow(strip.codes + part * kLanes, Ints(shifted));
        codes[2 * part / kParts] += shifted - kRounder;
      }
      if (run == 32) codes[0] += codes[1];
      for (int half = 0; half < Grouping::kStrip / run; half++) {
        // `low` sums the first two terms of every step and `high` the last two, to match the int16 halves.
        Vec sums = reduce_to<4>(codes[half]);
        int low = int(sums[0] + sums[1]), high = int(sums[2] + sums[3]);
        if (offsets) {
          strip.runs[half].sum = float(low + high) * strip.scale;
        } else {
          strip.runs[half].start = in_halves ? uint16_t(-bias * low) | uint32_t(-bias * high) << 16 : -bias * (low + high);
        }
      }
    }
  }

  BATON_INLINE Vec scaled(Vec sum, const char*, int) const { return sum; }

  void multiply(const char* left, int count, int first_panel, int panels, int next_panel, float* sums) const {
    const size_t panel_bytes = matrix.panel_bytes(), block_bytes = grouping.block_bytes(kStrips);
    std::memset(sums, 0, size_t(count) * kTaskColumns * sizeof(float));
    Block work(grouping, bias);
    work.panel_bytes = panel_bytes;
    work.step_bytes = ceil_div(int(block_bytes), Unpacked::kSteps * ceil_div(count, kRows));
    auto visit = [&](int panel, int block, const char* ahead) __attribute__((always_inline)) {
      work.strips = std::min(kStrips, all_strips - block * kStrips), work.ahead = ahead;
      work.packed = matrix.data + (first_panel + panel) * panel_bytes + block * block_bytes;
      for (int at = 0; at < kPanels; at++) work.right[at].unpack_numbers(grouping, work.packed + at * panel_bytes, work.strips);
      multiply_block(reinterpret_cast<const Strip*>(left) + block * block_rows * kStrips, count, work, sums + panel * kPanel);
    };
    const char* first = matrix.data + first_panel * panel_bytes;
    if (kPanels == 1 && count <= kFewRows) {  // memory-bound, so read the weights sequentially
      for (int panel = 0; panel < panels; panel++) {
        for (int block = 0; block < blocks; block++) visit(panel, block, first + panel * panel_bytes + block * block_bytes + kFarBytes);
      }
      return;
    }
    for (int block = 0; block < blocks; block++) {  // blocks outermost, to keep their activations in L1
      const char* next = block + 1 < blocks ? first + (block + 1) * block_bytes : matrix.data + next_panel * panel_bytes;
      for (int panel = 0; panel < panels; panel += kPanels) visit(panel, block, next + panel * panel_bytes);
    }
  }
};

}  // namespace baton::BATON_ISA
