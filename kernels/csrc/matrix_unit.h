// The integer sums of quantized matmuls on a matrix unit: Intel's AMX, or Arm's i8mm. The sums are exact, so they equal
// those of the vector units. The units' floating-point instructions round differently, and are not used.
//
// `MatrixUnit::each_run<Terms, Flip>(runs, left, stride, right, use)` multiplies kRows rows by kPanels panels, a run of `Terms`
// terms at a time. `left(run)` points to the first row's codes, which are `stride` bytes from the next row's, and
// `right(run, panel)` to weights in steps of 4 terms. It calls `use(run, row, vector, sums)` in ascending order of runs.
// Weights are unsigned for AMX and signed for i8mm, as for `Int8Dot`; `Flip` is XORed into them.
#pragma once

#include <optional>

#include "quantized.h"

namespace baton::BATON_ISA {

#if defined(BATON_AVX512) && !defined(BATON_AVX512_BF16)  // Intel's processors run the kernels without bfloat16
#define BATON_MATRIX_UNIT avx512_amx

// AMX is written in assembly for the same reason as VNNI. An object of this class holds the tile registers.
class MatrixUnit {
  // There are two sets of registers, so that one run multiplies while the vector units scale the one before.
  // Registers 0 and 1 take the rows, 2 and 3 the two panels, and 4 to 7 the sums.
  struct alignas(64) Shapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };

  template <int Set>
  static BATON_INLINE void multiply(const void* left, size_t stride, const void* first, const void* second, void* sums) {
    constexpr size_t kRowBytes = 4 * kPanel;
    asm volatile(
        "tileloadd (%[left],%[stride],1), %%tmm%c[rows]\n"
        "tileloadd (%[first],%[step],1), %%tmm2\n"
        "tileloadd (%[second],%[step],1), %%tmm3\n"
        "tilezero %%tmm%c[low]\n"
        "tilezero %%tmm%c[high]\n"
        "tdpbsud %%tmm2, %%tmm%c[rows], %%tmm%c[low]\n"
        "tdpbsud %%tmm3, %%tmm%c[rows], %%tmm%c[high]\n"
        "tilestored %%tmm%c[low], (%[sums],%[step],2)\n"
        "tilestored %%tmm%c[high], 64(%[sums],%[step],2)"
        :
        : [left] "r"(left), [stride] "r"(stride), [first] "r"(first), [second] "r"(second), [step] "r"(kRowBytes),
          [sums] "r"(sums), [rows] "i"(Set), [low] "i"(4 + 2 * Set), [high] "i"(5 + 2 * Set)
        : "memory");
  }

 public:
  static constexpr int kRows = 16, kPanels = 2;

  explicit MatrixUnit(int terms) {
    Shapes shapes;
    for (int tile = 0; tile < 8; tile++) {
      shapes.rows[tile] = tile == 2 || tile == 3 ? terms / 4 : kRows;
      shapes.row_bytes[tile] = tile < 2 ? terms : 4 * kPanel;
    }
    asm volatile("ldtilecfg (%0)" : : "r"(&shapes) : "memory");
  }
  MatrixUnit(const MatrixUnit&) = delete;
  ~MatrixUnit() { asm volatile("tilerelease"); }

  template <int Terms, uint32_t Flip, class Left, class Right, class Use>
  static BATON_INLINE void each_run(int runs, Left left, size_t stride, Right right, Use use) {
    static_assert(Flip == 0);
    Ints sums[2][kRows][kPanels];
    for (int run = 0; run <= runs; run++) {
      if (run < runs && run % 2 == 0) multiply<0>(left(run), stride, right(run, 0), right(run, 1), sums[0]);
      if (run < runs && run % 2 == 1) multiply<1>(left(run), stride, right(run, 0), right(run, 1), sums[1]);
      for (int row = 0; run > 0 && row < kRows; row++) {
        BATON_UNROLL for (int panel = 0; panel < kPanels; panel++) use(run - 1, row, panel, sums[(run - 1) % 2][row][panel]);
      }
    }
  }
};

#elif defined(BATON_NEON)
#define BATON_MATRIX_UNIT neon_i8mm

// `smmla` multiplies two rows by two outputs, over 8 terms.
struct MatrixUnit {
  static constexpr int kRows = 6, kPanels = 1;

  explicit MatrixUnit(int) {}

  template <int Terms, uint32_t Flip, class Left, class Right, class Use>
  static BATON_INLINE void each_run(int runs, Left left, size_t stride, Right right, Use use) {
    constexpr int kVecs = kPanel / kLanes, kPairs = kRows / 2;
    for (int run = 0; run < runs; run++) {
      const int8_t* codes = reinterpret_cast<const int8_t*>(left(run));
      const char* weights = reinterpret_cast<const char*>(right(run, 0));
      int32x4_t sums[kPairs][kVecs][2] = {};
      BATON_UNROLL for (int term = 0; term < Terms; term += 8) {
        int8x16_t rows[kPairs];
        BATON_UNROLL for (int pair = 0; pair < kPairs; pair++) {
          rows[pair] = vcombine_s8(vld1_s8(codes + 2 * pair * stride + term), vld1_s8(codes + (2 * pair + 1) * stride + term));
        }
        BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
          const char* step = weights + term * kPanel + vec * sizeof(Vec);
          const uint32x4_t early = load<Bits>(step) ^ Flip, late = load<Bits>(step + 4 * kPanel) ^ Flip;
          BATON_UNROLL for (int half = 0; half < 2; half++) {
            const uint32x4_t outputs = half ? vzip2q_u32(early, late) : vzip1q_u32(early, late);
            BATON_UNROLL for (int pair = 0; pair < kPairs; pair++) {
              asm(".inst 0x4e80a400 | .L%0 | (.L%1 << 5) | (.L%2 << 16)" : "+w"(sums[pair][vec][half]) : "w"(rows[pair]), "w"(outputs));
            }
          }
        }
      }
      BATON_UNROLL for (int pair = 0; pair < kPairs; pair++) {
        BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
          const int64x2_t low = int64x2_t(sums[pair][vec][0]), high = int64x2_t(sums[pair][vec][1]);
          use(run, 2 * pair, vec, Ints(vzip1q_s64(low, high))), use(run, 2 * pair + 1, vec, Ints(vzip2q_s64(low, high)));
        }
      }
    }
  }
};

#endif

#if defined(BATON_MATRIX_UNIT)
// Sets the unit up for runs of `terms`, if this matrix uses it and there are rows enough.
inline std::optional<MatrixUnit> matrix_unit_for(const Matrix& matrix, int rows, int terms) {
  if (!matrix.matrix_unit || rows < MatrixUnit::kRows) return std::nullopt;
  return std::make_optional<MatrixUnit>(terms);
}
#endif

}  // namespace baton::BATON_ISA
