// The GEMM of linear.h for float32, bfloat16 and int8 weights (layout in ops.h, `Matrix`).
//
// Reduction order: that of tile.h, or of quantized.h for int8. The inputs are cut into chunks that fit the CPU's cache,
// but the accumulators are carried from chunk to chunk as float32, so chunking changes no bit.
#pragma once

#include "matrix_unit.h"
#include "tile.h"

namespace baton::BATON_ISA {

template <class Format>
class DenseMatmul {
  using Act = typename Format::Act;
  static constexpr int kChunk = 1024;  // terms, so that the panels in use and the next ones stay in L2
  static constexpr bool kQuantized = kIsInteger<Format>;
  // Not a power of two, which would crowd a few cache sets. An int8 row ends with an int32 for each group.
  static constexpr int kStride = kChunk + (kQuantized ? 64 : 32);
  static constexpr int kBytesPerStep = kStepBytes<Format> + (kQuantized ? 4 : 0);  // with its share of the scales

  // Without a bfloat16 instruction, each weight is first converted to float32 by the units that also multiply.
  // A taller tile shares that conversion among more rows.
  // Without a dot-product instruction, an int8 tile needs a spare register for the intermediate product.
  static constexpr int kRows = Format::kPasses != 2 ? kTileRows
                               : kQuantized         ? kTileRows - (kRegisters == 16)
                                                    : kTileRows * (kLanes == kPanel ? 2 : 1);
  // A panel that is one vector wide leaves registers for more rows.
  static constexpr int kStreamingRows = kLanes < kPanel ? kRows : kQuantized ? 12 : 16;
  // Without a bfloat16 instruction, each step adds to an accumulator twice, and one panel of a few rows would wait for
  // those additions and not for memory. So such rows stream several panels side by side, each with a short prefetch.
  static constexpr int streaming_panels(int rows) { return Format::kPasses == 2 && !kQuantized ? tile_panels(rows) : 1; }
  static constexpr int kSideBySidePrefetchBytes = 1024;

  const Matrix& matrix;
  const int block_rows;
  const int streaming_prefetch_bytes;
  const int chunks = ceil_div(matrix.inputs, kChunk);
  const int chunk_terms = round_up(ceil_div(matrix.inputs, chunks), kQuantized ? kGroupTerms : kPanel);
  const int padded_inputs = round_up(matrix.inputs, kGroupTerms);
  const size_t panel_bytes = matrix.panel_bytes();
  const size_t chunks_bytes = size_t(chunks) * block_rows * kStride * sizeof(Act);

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
      Tile<Format, R, P> totals;
      totals.clear();
      if (resume) totals.each([&](Vec& total, int row, int column) { total = load(sums + row * kTaskColumns + column); });
      for (int group = 0; group < steps / kSteps; group++) {
        const Act* unbias = left + kChunk + group * sizeof(int32_t);
        tile.each([&](Vec& sum, int row, int) { sum = Vec(Ints{} + load<int32_t>(unbias + row * kStride)); });
        tile.template add<kStride>(Format(), left + group * kGroupTerms, panels, kSteps, ahead, next_bytes);
        totals.each([&](Vec& total, int row, int column) {
          Vec scale = load(panels[column / kPanel] + kGroupTerms * kPanel + column % kPanel * sizeof(float));
          total = fma(__builtin_convertvector(Ints(tile.sums[row][column / kLanes]), Vec), scale, total);
        });
        BATON_UNROLL for (int panel = 0; panel < P; panel++) {
          __builtin_prefetch(ahead[panel] + kSteps * next_bytes - next_bytes / 2);
          panels[panel] += kGroupBytes, ahead[panel] += kSteps * next_bytes;
        }
      }
      tile = totals;
    } else {
      tile.clear();
      if (resume) tile.each([&](Vec& sum, int row, int column) { sum = load(sums + row * kTaskColumns + column); });
      tile.template add<kStride>(Format(), left, panels, steps, ahead, next_bytes);
    }
    tile.each([&](Vec& sum, int row, int column) { store(sums + row * kTaskColumns + column, sum); });
  }

  int terms_of(int chunk) const {
    return std::min(chunk_terms, (kQuantized ? padded_inputs : matrix.inputs) - chunk * chunk_terms);
  }

  template <int R, int P>
  void stream_panels(const Act* left, const char* right, float* sums) const {
    const int distance = P == 1 ? streaming_prefetch_bytes : kSideBySidePrefetchBytes;
    for (int chunk = 0; chunk < chunks; chunk++, left += block_rows * kStride, right += matrix.bytes_of(chunk_terms)) {
      multiply_tile<R, P>(left, right, ceil_div(terms_of(chunk), Format::kDepth), right + distance, kBytesPerStep, sums,
                          chunk > 0);
    }
  }

#if defined(BATON_MATRIX_UNIT)
  // Multiplies as many whole tiles of rows as the matrix unit can take. Returns how many rows that is.
  [[gnu::noinline]] int multiply_on_matrix_unit(const Act* left, int rows, const char* right, int panels, int groups,
                                                const char* next, float* sums, bool resume) const {
    const auto unit = matrix_unit_for(matrix, rows, kGroupTerms);
    const int tiles = unit ? rows / MatrixUnit::kRows : 0;
    for (int tile = 0; tile < tiles; tile++, left += MatrixUnit::kRows * kStride, sums += MatrixUnit::kRows * kTaskColumns) {
      if (!resume) std::memset(sums, 0, MatrixUnit::kRows * kTaskColumns * sizeof(float));
      for (int first = 0; first < panels; first += MatrixUnit::kPanels) {
        auto at = [=, stride = panel_bytes](int group, int panel) { return (first + panel) * stride + group * kGroupBytes; };
        MatrixUnit::each_run<kGroupTerms, Format::kBias ? 0 : 0x80808080>(
            groups, [=](int group) { return left + group * kGroupTerms; }, kStride,
            [=](int group, int panel) { return right + at(group, panel); },
            [&](int group, int row, int vec, Ints dots) __attribute__((always_inline)) {
              const size_t own = at(group, vec / kVecsPerPanel), lane = vec % kVecsPerPanel * kLanes;
              const int share = (tile * MatrixUnit::kRows + row) * kVecsPerPanel + vec % kVecsPerPanel;
              if (share < kGroupBytes / 64) __builtin_prefetch(next + own + 64 * share, 0, 2);
              float* total = sums + row * kTaskColumns + first * kPanel + vec * kLanes;
              dots += load<int32_t>(left + row * kStride + kChunk + group * sizeof(int32_t));
              Vec scale = load(right + own + kGroupTerms * kPanel + lane * sizeof(float));
              store(total, fma(__builtin_convertvector(dots, Vec), scale, load(total)));
            });
      }
    }
    return tiles * MatrixUnit::kRows;
  }
#endif

 public:
  DenseMatmul(const Matrix& matrix, int block_rows, int streaming_prefetch_bytes = kStreamingPrefetchBytes)
      : matrix(matrix), block_rows(block_rows), streaming_prefetch_bytes(streaming_prefetch_bytes) {}

  // Packed activations are laid out as [chunk][row][kStride], followed by a scale for each row.
  size_t left_bytes() const { return chunks_bytes + block_rows * sizeof(float); }

  template <class Values>
  BATON_INLINE void prepare(char* left, int row, Values values, float* row_buffer) const {
    float scale = 1;
    if constexpr (kQuantized) {
      scale = hadamard_row(values, padded_inputs, row_buffer);
      store(left + chunks_bytes + row * sizeof(float), scale);
    }
    for (int chunk = 0; chunk < chunks; chunk++) {
      Act* to = reinterpret_cast<Act*>(left) + size_t(chunk * block_rows + row) * kStride;
      int begin = chunk * chunk_terms, terms = std::min(chunk_terms, matrix.inputs - begin);
      if constexpr (kQuantized) {
        const float inverse = 1 / scale;
        for (int at = 0; at < terms; at += kGroupTerms) {
          int sum = quantize_group<Format>(row_buffer + begin + at, inverse, to + at);
          store(to + kChunk + at / kGroupTerms * sizeof(int32_t), int32_t(-Format::kBias * sum));
        }
      } else {
        for (int at = 0; at < terms; at += kLanes) Format::narrow(to + at, values(begin + at));
      }
    }
  }

  BATON_INLINE Vec scaled(Vec sum, const char* left, int row) const {
    return kQuantized ? sum * load<float>(left + chunks_bytes + row * sizeof(float)) : sum;
  }

  void multiply(const char* prepared, int count, int first_panel, int panels, int next_panel, float* sums) const {
    const Act* left = reinterpret_cast<const Act*>(prepared);
    if (count <= kStreamingRows) {
      return with_rows<kStreamingRows>(count, [&]<int R>() {
        cover_panels<streaming_panels(R)>(0, panels, [&]<int P>(int panel) {
          stream_panels<R, P>(left, matrix.data + (first_panel + panel) * panel_bytes, sums + panel * kPanel);
        });
      });
    }
    for (int chunk = 0; chunk < chunks; chunk++) {
      int terms = terms_of(chunk);
      int steps = ceil_div(terms, Format::kDepth);
      size_t chunk_bytes = matrix.bytes_of(chunk_terms);
      const char* right = matrix.data + first_panel * panel_bytes + chunk * chunk_bytes;
      const char* next = chunk + 1 < chunks ? right + chunk_bytes : matrix.data + next_panel * panel_bytes;
      int done = 0;  // rows
#if defined(BATON_MATRIX_UNIT)
      if constexpr (std::is_same_v<Format, Int8Dot>) {
        const Act* rows = left + size_t(chunk * block_rows) * kStride;
        done = multiply_on_matrix_unit(rows, count, right, panels, terms / kGroupTerms, next, sums, chunk > 0);
        if (done == count) continue;
      }
#endif
      const int tiles = ceil_div(count - done, kRows);
      size_t next_bytes = ceil_div(kBytesPerStep, tiles);  // each tile fetches its share
      for (int tile = 0; tile < tiles; tile++) {
        int row = done + (count - done) * tile / tiles;
        with_rows<kRows>(done + (count - done) * (tile + 1) / tiles - row, [&]<int R>() {
          // An int8 tile holds float totals beside its integer sums, in registers where there are enough.
          cover_panels<tile_panels(kQuantized && kLanes == kPanel ? 2 * R : R)>(0, panels, [&]<int P>(int panel) {
            multiply_tile<R, P>(left + size_t(chunk * block_rows + row) * kStride, right + panel * panel_bytes,
                                steps, next + panel * panel_bytes + tile * next_bytes * steps, next_bytes,
                                sums + row * kTaskColumns + panel * kPanel, chunk > 0);
          });
        });
      }
    }
  }
};

}  // namespace baton::BATON_ISA
