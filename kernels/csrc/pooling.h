// Pools each span of an encoder's rows into one. Reduction order: a mean adds its rows in ascending order, and then divides.
#pragma once

#include "ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

inline void pool_span(const Pool& op, const Span& span, float* out) {
  const int width = op.in.width, last = span.row + span.count - 1;
  auto copy = [&](int row, float* to) { std::memcpy(to, op.in[row], width * sizeof(float)); };
  auto fold = [&](auto combine) {
    for (int row = span.row + 1; row <= last; row++) {
      const float* x = op.in[row];
      for (int at = 0; at < width; at += kLanes) store(out + at, combine(load(out + at), load_first(x + at, width - at)));
    }
  };
  copy(op.kind == Pool::Kind::last ? last : span.row, out);
  if (op.kind == Pool::Kind::concat) {
    for (int at = 1; at < span.count; at++) copy(span.row + at, out + at * width);
  } else if (op.kind == Pool::Kind::max) {
    fold([](Vec peak, Vec x) { return x == x ? max(x, peak) : x; });  // a NaN stays
  } else if (op.kind == Pool::Kind::mean) {
    fold([](Vec sum, Vec x) { return sum + x; });
    for (int at = 0; at < width; at += kLanes) store(out + at, load(out + at) / float(span.count));
  }
}

inline void pool_spans(ThreadPool& pool, const Pool& op, std::span<const Span> spans) {
  pool.run(int(spans.size()), 0, [&](int row, Scratch&) { pool_span(op, spans[row], op.out[row]); });
}

}  // namespace baton::BATON_ISA
