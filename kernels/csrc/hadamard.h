// The fast Walsh-Hadamard transform. Reduction order: scale first, then butterflies at distances 1, 2, 4 and so on.
#pragma once

#include "simd.h"

namespace baton::BATON_ISA {

template <int Distance = 1>
BATON_INLINE Vec butterflies(Vec value, int run) {
  if constexpr (Distance < kLanes) {
    if (Distance >= run) return value;
    Vec own = (lane_indices() & Distance) != 0 ? -value : value;
    return butterflies<2 * Distance>(swap_lanes<Distance>(value) + own, run);
  }
  return value;
}

// Transforms each `run` values in place, `run` being a power of two. Applied to both operands it preserves their dot
// product, and it smooths the outliers that would otherwise decide an 8-bit scale.
BATON_INLINE void hadamard(float* x, int width, int run) {
  float scale = 1 / std::sqrt(float(run));
  _Pragma("GCC unroll 4") for (int at = 0; at < width; at += kLanes) {
    store_first(x + at, butterflies(load_first(x + at, width - at) * scale, run), width - at);
  }
  for (int distance = kLanes; distance < run; distance *= 2) {
    for (int at = 0; at < width; at += kLanes) {
      if (at & distance) continue;
      Vec a = load(x + at), b = load(x + at + distance);
      store(x + at, a + b), store(x + at + distance, a - b);
    }
  }
}

}  // namespace baton::BATON_ISA
