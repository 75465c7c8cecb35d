// LayerNorm. Reduction order: a row's values, and then the squares of their distances from the mean, are added with `Sum`.
#pragma once

#include "ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

inline float mean_of(const float* x, int width) {
  Sum sum;
  for (int start = 0; start < width; start += Sum::kTerms) {
    BATON_UNROLL for (int part = 0; part < Sum::kParts; part++) {
      int at = start + part * kLanes;
      sum.parts[part] += load_first(x + at, width - at);
    }
  }
  return sum.total() / float(width);
}

inline void layer_norm(ThreadPool& pool, const LayerNorm& op, int rows) {
  pool.run_rows(rows, 0, [&](int row, Scratch&) {
    const int width = op.in.width;
    const float *x = op.in[row], *weight = op.weight.data, *bias = op.bias.data;
    float* out = op.out[row];
    const float mean = mean_of(x, width);
    for (int at = 0; at < width; at += kLanes) store(out + at, load_first(x + at, width - at) - mean);
    const float scale = inverse_rms(out, width, op.eps);
    for (int at = 0; at < width; at += kLanes) {
      Vec value = load(out + at) * scale * load_first(weight + at, width - at);
      store(out + at, bias ? value + load_first(bias + at, width - at) : value);
    }
  });
}

}  // namespace baton::BATON_ISA
