// RMSNorm and RoPE, on their own or fused ahead of attention and the cache write. RoPE pairs the two halves of a
// head's rotary dimensions (NeoX style). Reduction order: a norm's squares are added with `Sum`.
#pragma once

#include "hadamard.h"
#include "ops.h"

namespace baton::BATON_ISA {

inline void rms_norm(float* x, int width, const Norm& norm) {
  const int size = norm.size;
  for (float* run = x; run < x + width; run += size) {
    const float* weight = norm.weight.data + (run - x) % norm.weight.size;
    float scale = inverse_rms(run, size, norm.eps);
    for (int at = 0; at < size; at += kLanes) {
      store_first(run + at, load_first(run + at, size - at) * scale * load_first(weight + at, size - at), size - at);
    }
  }
}

inline void rope(float* x, int width, int head_size, const float* angles, int pairs) {
  for (float* head = x; head < x + width; head += head_size) {
    for (int at = 0; at < pairs; at += kLanes) {
      int left = pairs - at;
      Vec a = load_first(head + at, left), b = load_first(head + pairs + at, left);
      Vec cos = load_first(angles + at, left), sin = load_first(angles + pairs + at, left);
      store_first(head + at, a * cos - b * sin, left);
      store_first(head + pairs + at, b * cos + a * sin, left);
    }
  }
}

inline void prepare_heads(const Heads& heads, int row, float* out) {
  int width = heads.in.width;
  std::memcpy(out, heads.in[row], width * sizeof(float));
  if (heads.norm.weight.data) rms_norm(out, width, heads.norm);
  if (heads.angles.data) rope(out, width, heads.head_size, heads.angles[row], heads.angles.width / 2);
  if (heads.hadamard) hadamard(out, width, heads.head_size & -heads.head_size);
}

inline void norm_rope(ThreadPool& pool, const NormRope& op, int rows) {
  pool.run_rows(rows, 0, [&](int row, Scratch&) { prepare_heads(op.heads, row, op.out[row]); });
}

}  // namespace baton::BATON_ISA
