// The GEMM of linear.h for group-quantized weights (layout in ops.h, `Grouping`).
//
// Activations are quantized to int8 in strips (strips.h), so the dot product over a run, which is one group of 16 or 32
// terms, is an exact integer, however it is computed. Reduction order: runs are added in ascending order, as
//   sum = fma(integer dot product * strip's scale, group's scale, sum)
//   sum = fma(sum of the run's activation codes * strip's scale, group's offset, sum)    if there are offsets
#pragma once

#include "dot_products.h"
#include "matrix_unit.h"
#include "strips.h"
#include "tile.h"
#include "unpack.h"

namespace baton::BATON_ISA {

class GroupedMatmul {
  static constexpr int kPanels = kVecsPerPanel == 1 ? 2 : 1, kVecs = kPanels * kVecsPerPanel;  // of a tile
  static constexpr int kRows = std::min(6, (kRegisters - 4) / kVecs - 1);
  static constexpr int kStreamingRows = 2;  // more rows gain more from sharing their loads between two panels
  static constexpr int kBlocksAhead = 2;  // that a block's only tile prefetches, unless it streams

  static constexpr int panels_for(int rows) { return rows <= kStreamingRows ? 1 : kPanels; }

  // One block of a tile's panels. So that memory is read at an even rate, each step prefetches a little of the next.
  struct Block {
    Unpacked right[kPanels];
    Levels levels;
    int strips, bits;
    bool matrix_unit = false;
    bool first;  // of its panels, so that the sums start from zero
    const char *packed, *ahead;
    size_t panel_bytes, step_bytes;
    Block(const Grouping& grouping, int bias) : levels(grouping, bias), bits(grouping.bits) {}
  };
  using Tiles = void (*)(const Strip*, int rows, Block&, float* sums);

  // Adds a run's scaled integer sums to the totals of kLanes outputs.
  template <class Dot, bool Offsets>
  static BATON_INLINE Vec add_run(Vec total, Ints dots, const Strip& strip, int run, const Unpacked& right, size_t group,
                                  int lane) {
    total = fma(Dot::scaled(dots, strip.scale), load(&right.scales[group][lane]), total);
    return Offsets ? fma(splat(strip.parts[run].sum), load(&right.offsets[group][lane]), total) : total;
  }

  template <class Dot, bool Offsets>
  static BATON_INLINE Ints start_of(const Strip& strip, int part) {
    return Ints{} + (!Offsets ? strip.parts[part].start : Dot::kInFloats ? load<int32_t>(&strip.scale) : 0);
  }

  // The micro-kernel. With a code `Width` it decodes packed codes on the fly, and if it has all kRows rows it leaves them
  // unpacked for the tiles that follow. With 0 it reads unpacked ones.
  template <class Dot, bool Offsets, int Run, int R, int Width = 0, int Panels = kPanels>
  [[gnu::noinline]] static void tile(const Strip* left, Block& block, float* sums) {
    constexpr int kPart = std::min(Run, Dot::kPart), kVecs = Panels * kVecsPerPanel;
    auto& right = block.right;
    const int strips = block.strips;
    const Levels levels = block.levels;
    const char *packed = block.packed, *ahead = block.ahead;
    const size_t panel_bytes = block.panel_bytes, step_bytes = block.step_bytes;
    auto each = [](auto visit) __attribute__((always_inline)) {
      BATON_UNROLL for (int row = 0; row < R; row++) {
        BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) visit(row, vec, vec / kVecsPerPanel, vec % kVecsPerPanel * kLanes);
      }
    };
    Vec totals[R][kVecs];
    each([&](int row, int vec, int, int) { totals[row][vec] = Vec{}; });
    if (!block.first) each([&](int row, int vec, int, int) { totals[row][vec] = load(sums + row * kTaskColumns + vec * kLanes); });
    for (size_t index = 0; index < size_t(strips); index++, packed += Width * Unpacked::kStepBytes) {
      const Strip* strip = left + index;
      Ints dots[R][kVecs];
      BATON_UNROLL for (int part = 0; part < Grouping::kStrip / kPart; part++) {
        Ints integers[R][kVecs];
        each([&](int row, int vec, int, int) { integers[row][vec] = start_of<Dot, Offsets>(strip[row * kStripsPerBlock], part); });
        BATON_UNROLL for (int step = part * kPart / 4; step < (part + 1) * kPart / 4; step++, ahead += step_bytes) {
          BATON_UNROLL for (int panel = 0; panel < Panels; panel++) {
            __builtin_prefetch(ahead + panel * panel_bytes);
            if (Width == 8) __builtin_prefetch(ahead + panel * panel_bytes + 64);  // such a step is more than a cache line
          }
          Ints weights[kVecs];
          each([&](int row, int vec, int panel, int lane) {
            if (row == 0) {
              int8_t* unpacked = right[panel].codes[8 * index + step][lane];
              weights[vec] = Width ? levels.at<Width>(packed + panel * panel_bytes, step, lane) : load<Ints>(unpacked);
              if (Width && R == kRows) store(unpacked, weights[vec]);
            }
            Ints terms = Ints{} + load<int32_t>(strip[row * kStripsPerBlock].codes + 4 * step);
            integers[row][vec] = Dot::add(integers[row][vec], weights[vec], terms);
          });
        }
        const int run = part * kPart / Run;
        const size_t group = index * (Grouping::kStrip / Run) + run;
        each([&](int row, int vec, int panel, int lane) {
          dots[row][vec] = Dot::total(integers[row][vec]) + (part * kPart % Run ? dots[row][vec] : Ints{});
          if ((part + 1) * kPart % Run) return;
          const Strip& own = strip[row * kStripsPerBlock];
          totals[row][vec] = add_run<Dot, Offsets>(totals[row][vec], dots[row][vec], own, run, right[panel], group, lane);
        });
        if (kPart == 16) asm volatile("" ::: "memory");  // or GCC mixes the two parts, and runs out of registers
      }
    }
    each([&](int row, int vec, int, int) { store(sums + row * kTaskColumns + vec * kLanes, totals[row][vec]); });
    block.ahead = ahead;
  }

#if defined(BATON_MATRIX_UNIT)
  template <class Dot, bool Offsets, int Run>
  [[gnu::noinline]] static void matrix_unit_tile(const Strip* left, Block& block, float* sums) {
    static_assert(MatrixUnit::kPanels == kPanels);
    constexpr unsigned kRuns = Grouping::kStrip / Run;  // in a strip
    const char* ahead = block.ahead;
    const size_t panel_bytes = block.panel_bytes, row_bytes = block.step_bytes * Run / 4 / kRows;
    for (int row = 0; block.first && row < MatrixUnit::kRows; row++) std::memset(sums + row * kTaskColumns, 0, kVecs * sizeof(Vec));
    MatrixUnit::each_run<Run, 0>(
        block.strips * kRuns, [=](int run) { return left[run / kRuns].codes + run % kRuns * Run; },
        kStripsPerBlock * sizeof(Strip), [&](int run, int panel) { return block.right[panel].codes[run * Run / 4]; },
        [&](int run, int row, int vec, Ints dots) __attribute__((always_inline)) {
          const int panel = vec / kVecsPerPanel, lane = vec % kVecsPerPanel * kLanes;
          if (lane == 0) __builtin_prefetch(ahead + panel * panel_bytes);
          if (vec == kVecs - 1) ahead += row_bytes + 1;
          const Strip& strip = left[row * kStripsPerBlock + run / kRuns];
          float* total = sums + row * kTaskColumns + vec * kLanes;
          dots += start_of<Dot, Offsets>(strip, run % kRuns);
          store(total, add_run<Dot, Offsets>(load(total), dots, strip, run % kRuns, block.right[panel], run, lane));
        });
    block.ahead = ahead;
  }
#endif

  template <class Dot, bool Offsets, int Run>
  static void tiles(const Strip* left, int rows, Block& block, float* sums) {
    auto decoding_tile = [&]<int R, int Panels>() {
      with_width(block.bits, [&]<int Width>() { tile<Dot, Offsets, Run, R, Width, Panels>(left, block, sums); });
    };
    if (rows == 1) return decoding_tile.template operator()<1, 1>();
    if (rows <= kRows && block.bits == 4) {  // other widths are unpacked first, to keep the build short
      return with_rows<kRows>(rows, [&]<int R>() { tile<Dot, Offsets, Run, R, 4, panels_for(R)>(left, block, sums); });
    }
    if (rows <= kStreamingRows) {
      block.right[0].unpack_codes(block.bits, block.packed, block.strips, block.levels);
      return tile<Dot, Offsets, Run, kStreamingRows, 0, 1>(left, block, sums);
    }
    int row = 0;
    if constexpr (Dot::kInFloats && kLanes == kPanel) {  // these products leave some execution units free to unpack
      if (rows >= kRows && !block.matrix_unit) decoding_tile.template operator()<kRows, kPanels>(), row = kRows;
    }
    for (int panel = 0; row == 0 && panel < kPanels; panel++) {
      block.right[panel].unpack_codes(block.bits, block.packed + panel * block.panel_bytes, block.strips, block.levels);
    }
#if defined(BATON_MATRIX_UNIT)
    if constexpr (std::is_base_of_v<DotProduct, Dot>) {
      for (; block.matrix_unit && row + MatrixUnit::kRows <= rows; row += MatrixUnit::kRows) {
        matrix_unit_tile<Dot, Offsets, Run>(left + row * kStripsPerBlock, block, sums + row * kTaskColumns);
      }
    }
#endif
    for (int tiles_left = ceil_div(rows - row, kRows); row < rows; tiles_left--) {
      int count = ceil_div(rows - row, tiles_left);
      with_rows<kRows>(count, [&]<int R>() {
        tile<Dot, Offsets, Run, R>(left + row * kStripsPerBlock, block, sums + row * kTaskColumns);
      });
      row += count;
    }
  }

  const Matrix& matrix;
  const int block_rows;
  const Grouping& grouping = matrix.grouping;
  const int all_strips = ceil_div(matrix.inputs, Grouping::kStrip), blocks = ceil_div(all_strips, kStripsPerBlock);
  StripFormat format{grouping.has_integer_scales(), grouping.offsets != Number::none, 0, 0, false, false};
  Tiles multiply_block;

  template <class Dot, int Run>
  void choose() {
    format.part = format.offsets ? Run : std::min(Run, Dot::kPart);
    format.bias = Dot::kUnsigned ? -grouping.lowest : 0;
    format.in_halves = Dot::kInHalves, format.in_floats = Dot::kInFloats;
    multiply_block = format.offsets ? tiles<Dot, true, Run> : tiles<Dot, false, Run>;
  }

  template <int Run>
  void choose_for_run() {
    const int largest = std::max(grouping.highest, -grouping.lowest);
    const bool can_bias = !format.offsets || grouping.lowest == 0;  // a strip has no room for both sum and start
    if (!can_bias) return choose<AnyLevels, Run>();
    if (matrix.dot_product) return format.power_of_two ? choose<InFloats<DotProduct>, Run>() : choose<DotProduct, Run>();
    if (largest * Run <= 512) return choose<SmallLevels<Run>, Run>();
    largest <= 32 ? choose<SmallLevels<16>, Run>() : choose<AnyLevels, Run>();
  }

 public:
  GroupedMatmul(const Matrix& matrix, int block_rows) : matrix(matrix), block_rows(block_rows) {
    grouping.size == 16 ? choose_for_run<16>() : choose_for_run<32>();
  }

  // Packed activations are laid out as [block][row][strip].
  size_t left_bytes() const { return size_t(blocks) * block_rows * kStripsPerBlock * sizeof(Strip); }

  template <class Values>
  BATON_INLINE void prepare(char* left, int row, Values values, float*) const {
    Strip* strips = reinterpret_cast<Strip*>(left) + row * kStripsPerBlock;
    quantize_strips(format, all_strips, values, [strips, stride = size_t(block_rows) * kStripsPerBlock](size_t index) -> Strip& {
      return strips[index / kStripsPerBlock * stride + index % kStripsPerBlock];
    });
  }

  BATON_INLINE Vec scaled(Vec sum, const char*, int) const { return sum; }

  void multiply(const char* left, int count, int first_panel, int panels, int next_panel, float* sums) const {
    const size_t panel_bytes = matrix.panel_bytes(), block_bytes = grouping.block_bytes(kStripsPerBlock);
    Block work(grouping, format.bias);
    work.panel_bytes = panel_bytes;
#if defined(BATON_MATRIX_UNIT)
    const auto unit = matrix_unit_for(matrix, count, grouping.size);
    work.matrix_unit = unit.has_value();
#endif
    work.step_bytes = ceil_div(int(block_bytes), Unpacked::kSteps * ceil_div(count, kRows));
    const int width = panels_for(count);
    auto visit = [&](int panel, int block, const char* ahead) __attribute__((always_inline)) {
      work.strips = std::min(kStripsPerBlock, all_strips - block * kStripsPerBlock), work.first = block == 0, work.ahead = ahead;
      work.packed = matrix.data + (first_panel + panel) * panel_bytes + block * block_bytes;
      for (int at = 0; at < width; at++) work.right[at].unpack_numbers(grouping, work.packed + at * panel_bytes, work.strips);
      multiply_block(reinterpret_cast<const Strip*>(left) + block * block_rows * kStripsPerBlock, count, work, sums + panel * kPanel);
    };
    const char* first = matrix.data + first_panel * panel_bytes;
    // A short last block has no time to prefetch a whole one, so in a narrow matrix each fetches its like in the next task.
    const bool is_ragged = all_strips % kStripsPerBlock && blocks <= 3;
    if (count <= kRows && (width == 1 || !is_ragged)) {  // one tile, so read the weights sequentially
      const size_t distance = width == 1 ? kStreamingPrefetchBytes : kBlocksAhead * block_bytes;
      for (int panel = 0; panel < panels; panel += width) {
        for (int block = 0; block < blocks; block++) {
          const size_t far = block * block_bytes + distance, next_tile = far < panel_bytes ? 0 : width - 1;
          visit(panel, block, first + (panel + next_tile) * panel_bytes + far);
        }
      }
      return;
    }
    const char* following = matrix.data + next_panel * panel_bytes;
    for (int block = 0; block < blocks; block++) {  // blocks outermost, to keep their activations in L1
      const char* next = block + 1 < blocks ? first + (block + 1) * block_bytes : following;
      if (is_ragged) next = following + block * block_bytes;
      for (int panel = 0; panel < panels; panel += kPanels) visit(panel, block, next + panel * panel_bytes);
    }
  }
};

}  // namespace baton::BATON_ISA
