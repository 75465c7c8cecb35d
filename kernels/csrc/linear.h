// out = residual + scale * activation(rms_norm(in) @ matrix + bias)
//
// A task is a block of rows times four panels. Long sums are cut into chunks, between which the accumulators
// rest in memory as float32, so the order stays that of tile.h.
#pragma once

#include "elementwise.h"
#include "quantized.h"
#include "tile.h"

namespace baton::BATON_ISA {

template <class Format>
class LinearKernel {
  using Act = typename Format::Act;
  static constexpr int kChunk = 1024;  // terms, so that the panels in use and the next ones stay in L2
  static constexpr bool kQuantized = std::is_base_of_v<Int8Weights, Format>;
  // Not a power of two, which would crowd a few cache sets. An int8 row ends with an int32 for each group.
  static constexpr int kStride = kChunk + (kQuantized ? 64 : 32);
  static constexpr int kNearBytes = 1024;  // a single tile only streams, and prefetches just ahead of itself
  static constexpr int kGroup = 4;  // panels
  static constexpr int kColumns = kGroup * kPanel;
  static constexpr int kMostRows = 192, kFewestRows = 48;  // in a block, when there are several

  // Without a bfloat16 instruction, each weight is first converted to float32 by the units that also multiply.
  // A taller tile shares that conversion among more rows.
  // Without a dot product, an int8 tile needs a register for the product on its way.
  static constexpr int kRows = Format::kPasses != 2 ? kTileRows
                               : kQuantized         ? kTileRows - (kRegisters == 16)
                                                    : kTileRows * (kLanes == kPanel ? 2 : 1);

  const Linear& op;
  const int rows;
  const int chunks = ceil_div(op.matrix.inputs, kChunk);
  const int chunk_terms = round_up(ceil_div(op.matrix.inputs, chunks), kQuantized ? kGroupTerms : kPanel);
  const int padded_inputs = round_up(op.matrix.inputs, kGroupTerms);
  const size_t panel_bytes = op.matrix.panel_bytes();
  int block_rows;

  // Normalizes a block of rows and lays it out as [chunk][row][kStride]. With int8, `scales` gets one for each
  // row, and the room after them holds a row on its way.
  void prepare(Act* left, float* scales, int first, int count) const {
    const int width = op.matrix.inputs, padded = padded_inputs;
    const float* const weight = op.norm.weight.data;
    for (int row = 0; row < count; row++) {
      const float* x = op.in[op.in_rows ? op.in_rows[first + row] : first + row];
      float scale = weight ? inverse_rms(x, width, op.norm.eps) : 1;
      auto normalized = [=](int at) __attribute__((always_inline)) {
        Vec value = load_first(x + at, width - at);
        return weight ? value * scale * load_first(weight + at, width - at) : value;
      };
      float* whole = scales + kMostRows;
      if constexpr (kQuantized) {
        for (int at = 0; at < padded; at += kLanes) store(whole + at, normalized(at));
        scales[row] = spread_row(whole, padded);
      }
      for (int chunk = 0; chunk < chunks; chunk++) {
        Act* to = left + size_t(chunk * block_rows + row) * kStride;
        int begin = chunk * chunk_terms, terms = std::min(chunk_terms, width - begin);
        if constexpr (kQuantized) {
          const float inverse = 1 / scales[row];
          for (int at = 0; at < terms; at += kGroupTerms) {
            int sum = quantize_group<Format>(whole + begin + at, inverse, to + at);
            store(to + kChunk + at / kGroupTerms * sizeof(int32_t), int32_t(-Format::kBias * sum));
          }
        } else {
          for (int at = 0; at < terms; at += kLanes) Format::narrow(to + at, normalized(begin + at));
        }
      }
    }
  }

  template <int R, int P>
  [[gnu::noinline]] void multiply_tile(const Act* left, const char* right, int steps, const char* next,
                                       size_t next_bytes, float* sums, bool resume) const {
    const char *panels[P], *ahead[P];
    BATON_UNROLL for (int panel = 0; panel < P; panel++) {
      panels[panel] = right + panel * panel_bytes;
      ahead[panel] = next + panel * panel_bytes;
    }
    Tile<Format, R, P> tile;
    if constexpr (kQuantized) {
      constexpr int kSteps = kGroupTerms / Format::kDepth;
      if (!resume) tile.each([&](Vec&, int row, int column) { store(sums + row * kColumns + column, Vec{}); });
      for (int group = 0; group < steps / kSteps; group++) {
        const Act* unbias = left + kChunk + group * sizeof(int32_t);
        tile.each([&](Vec& sum, int row, int) { sum = Vec(Ints{} + load<int32_t>(unbias + row * kStride)); });
        tile.template add<kStride>(Format(), left + group * kGroupTerms, panels, kSteps, ahead, next_bytes);
        tile.each([&](Vec& sum, int row, int column) {
          Vec scale = load(panels[column / kPanel] + kGroupTerms * kPanel + column % kPanel * sizeof(float));
          float* total = sums + row * kColumns + column;
          store(total, fma(__builtin_convertvector(Ints(sum), Vec), scale, load(total)));
        });
        BATON_UNROLL for (int panel = 0; panel < P; panel++) {
          __builtin_prefetch(ahead[panel] + kSteps * next_bytes - next_bytes / 2);
          panels[panel] += kGroupBytes, ahead[panel] += kSteps * next_bytes;
        }
        asm volatile("" ::: "memory");  // or GCC keeps a second copy of every total on the stack
      }
    } else {
      tile.clear();
      if (resume) tile.each([&](Vec& sum, int row, int column) { sum = load(sums + row * kColumns + column); });
      tile.template add<kStride>(Format(), left, panels, steps, ahead, next_bytes);
      tile.each([&](Vec& sum, int row, int column) { store(sums + row * kColumns + column, sum); });
    }
  }

  // `then` is the group that this thread will probably take next.
  void multiply(const Act* left, int count, int first_panel, int panels, int then, float* sums) const {
    int tiles = ceil_div(count, kRows);
    for (int chunk = 0; chunk < chunks; chunk++) {
      int terms = std::min(chunk_terms, (kQuantized ? padded_inputs : op.matrix.inputs) - chunk * chunk_terms);
      int steps = ceil_div(terms, Format::kDepth);
      size_t chunk_bytes = op.matrix.bytes_of(chunk_terms);
      const char* right = op.matrix.data + first_panel * panel_bytes + chunk * chunk_bytes;
      const char* next = chunk + 1 < chunks ? right + chunk_bytes : op.matrix.data + then * panel_bytes;
      if (tiles == 1) next = right + kNearBytes;
      size_t next_bytes = ceil_div(kStepBytes<Format> + (kQuantized ? 4 : 0), tiles);  // each tile fetches its share
      for (int tile = 0; tile < tiles; tile++) {
        int row = count * tile / tiles;
        with_rows<kRows>(count * (tile + 1) / tiles - row, [&]<int R>() {
          cover_panels<tile_panels(R)>(0, panels, [&]<int P>(int panel) {
            multiply_tile<R, P>(left + size_t(chunk * block_rows + row) * kStride, right + panel * panel_bytes,
                                steps, next + panel * panel_bytes + tile * next_bytes * steps, next_bytes,
                                sums + row * kColumns + panel * kPanel, chunk > 0);
          });
        });
      }
    }
  }

  void finish(const float* sums, const float* scales, int first, int count, int first_panel, int panels) const {
    int fold = op.matrix.gated ? 2 : 1;
    int begin = first_panel / fold * kPanel, columns = panels / fold * kPanel;
    for (int row = first; row < first + count; row++, sums += kColumns) {
      int target = op.out_rows ? op.out_rows[row] : row;
      float* out = op.out[target] + begin;
      for (int at = 0; at < columns; at += kLanes) {
        const float* sum = sums + at / kPanel * kPanel * fold + at % kPanel;
        auto biased = [&](const float* from, Vector bias) __attribute__((always_inline)) {
          Vec value = kQuantized ? load(from) * scales[row - first] : load(from);
          return bias.data ? value + load_first(bias.data + begin + at, bias.size - begin - at) : value;
        };
        Vec value = biased(sum, op.bias);
        if (op.matrix.gated) value = glu(op.activation, value, biased(sum + kPanel, op.up_bias));
        if (op.row_scales) value *= op.row_scales[row];
        if (op.residual.data) value += load(op.residual[target] + begin + at);
        store(out + at, value);
      }
    }
  }

 public:
  LinearKernel(const Linear& op, int rows) : op(op), rows(rows) {}

  void run(ThreadPool& pool) {
    // Many rows are divided among the threads, and few rows leave the panels to be divided.
    int threads = pool.width();
    int blocks = std::max(ceil_div(rows, kMostRows), std::min(threads, rows / kFewestRows));
    block_rows = ceil_div(rows, blocks);
    blocks = ceil_div(rows, block_rows);
    int parts = ceil_div(threads, blocks), pairs = op.matrix.panels() / 2;
    int groups = ceil_div(2 * ceil_div(pairs, parts), kGroup);
    size_t sums_bytes = size_t(block_rows) * kColumns * sizeof(float);
    size_t left_bytes = size_t(chunks) * block_rows * kStride * sizeof(Act);
    size_t scales_bytes = kQuantized ? (kMostRows + padded_inputs) * sizeof(float) : 0;

    pool.run(blocks * parts * groups, sums_bytes + left_bytes + scales_bytes, [&](int task, Scratch& scratch) {
      int block = task / groups / parts, part = task / groups % parts;
      int begin = pairs * part / parts * 2 + task % groups * kGroup, end = pairs * (part + 1) / parts * 2;
      if (begin >= end) return;
      int first = block * block_rows, count = std::min(block_rows, rows - first);
      int panels = std::min(kGroup, end - begin);
      float* sums = reinterpret_cast<float*>(scratch.data);
      Act* left = reinterpret_cast<Act*>(scratch.data + sums_bytes);
      float* scales = reinterpret_cast<float*>(scratch.data + sums_bytes + left_bytes);
      if (std::exchange(scratch.holds, block) != block) prepare(left, scales, first, count);
      multiply(left, count, begin, panels, begin + kGroup < end ? begin + kGroup : begin, sums);
      finish(sums, scales, first, count, begin, panels);
    });
  }
};

inline void linear(ThreadPool& pool, const Linear& op, int rows) {
  if (op.matrix.type == Type::bfloat16) return LinearKernel<Bfloat16>(op, rows).run(pool);
  if (op.matrix.type == Type::float32) return LinearKernel<Float32>(op, rows).run(pool);
  op.matrix.dot_product ? LinearKernel<Int8Dot>(op, rows).run(pool) : LinearKernel<Int8Plain>(op, rows).run(pool);
}

}  // namespace baton::BATON_ISA
