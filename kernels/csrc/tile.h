// The GEMM micro-kernel for dense weights and for attention's Q.K and P.V: R rows by P panels, held in registers.
//
// Reduction order: each output has one accumulator, which takes the steps of its dot product in ascending order
// (formats.h orders the terms in a step). More rows or panels only add outputs, so a tile's shape never changes a bit.
#pragma once

#include "formats.h"

namespace baton::BATON_ISA {

constexpr int kVecsPerPanel = kPanel / kLanes;
constexpr int kTaskPanels = 4, kTaskColumns = kTaskPanels * kPanel;  // the width of a matmul's task
constexpr int kTileRows = std::min(6, (kRegisters - 2) / kVecsPerPanel - 1);

// A matmul of few rows waits for memory, which is fastest as one unbroken stream. So it takes one panel at a time, from
// end to end, and prefetches this far ahead.
constexpr int kStreamingPrefetchBytes = 12288;

// Returns the most panels whose accumulators and operands fit in registers beside this many rows.
constexpr int tile_panels(int rows) {
  int panels = 4;
  while ((rows + 1) * panels * kVecsPerPanel + 2 > kRegisters) panels /= 2;
  return panels;
}

template <class Format>
constexpr int kStepBytes = kPanel * Format::kDepth * Format::kBytes;

template <class Format, int R, int P>
struct Tile {
  static constexpr int kVecs = P * kVecsPerPanel;
  Vec sums[R][kVecs];

  template <class Visit>
  BATON_INLINE void each(Visit visit) {
    BATON_UNROLL for (int row = 0; row < R; row++) {
      BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) visit(sums[row][vec], row, vec * kLanes);
    }
  }

  BATON_INLINE void clear() {
    each([](Vec& sum, int, int) { sum = Vec{}; });
  }

  // Accumulates `steps` steps. Each also prefetches from every pointer in `ahead`, advancing by `ahead_bytes`, so
  // that memory is read at an even rate while the arithmetic runs.
  template <int Stride>
  BATON_INLINE void add(const Format& format, const typename Format::Act* left, const char* const* panels,
                        int steps, const char* const* ahead, size_t ahead_bytes) {
    constexpr int kVecBytes = kStepBytes<Format> / kVecsPerPanel;
    size_t fetched = 0;
    for (size_t at = 0, end = size_t(steps) * kStepBytes<Format>; at < end; at += kStepBytes<Format>) {
      BATON_UNROLL for (int panel = 0; panel < P; panel++) __builtin_prefetch(ahead[panel] + fetched);
      BATON_UNROLL for (int pass = 0; pass < Format::kPasses; pass++) {
        Vec right[kVecs];
        BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
          right[vec] = format.right(panels[vec / kVecsPerPanel] + at + vec % kVecsPerPanel * kVecBytes, pass);
        }
        BATON_UNROLL for (int row = 0; row < R; row++) {
          Vec terms = Format::left(left + row * Stride, pass);
          BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
            sums[row][vec] = Format::multiply_add(terms, right[vec], sums[row][vec]);
          }
        }
      }
      left += Format::kDepth;
      fetched += ahead_bytes;
    }
  }
};

// Turns `rows`, from 1 to R, into a template argument: calls `use.operator()<rows>()`.
template <int R = kTileRows, class Use>
BATON_INLINE void with_rows(int rows, Use use) {
  if constexpr (R > 1) {
    if (rows < R) return with_rows<R - 1>(rows, use);
  }
  use.template operator()<R>();
}

// Covers panels [from, count) with tiles of P panels and then narrower ones: `use.operator()<panels>(first)`.
template <int P, class Use>
BATON_INLINE void cover_panels(int from, int count, Use use) {
  for (; from + P <= count; from += P) use.template operator()<P>(from);
  if constexpr (P > 1) cover_panels<P / 2>(from, count, use);
}

}  // namespace baton::BATON_ISA
