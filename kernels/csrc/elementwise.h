// Elementwise ops, which have no reduction. linear.h calls the same `glu`, so fusing the activation changes no bit.
#pragma once

#include "elementary.h"
#include "ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

// x * P(x), where P is the normal distribution function. That equals max(x, 0) - |x| * P(-|x|), and the series is a minimax
// fit of log2(P(-|x|)) whose error in the result is 2e-8. At 16 the tail has long been exactly 0.
BATON_INLINE Vec gelu(Vec x) {
  constexpr float kSeries[] = {3.37375641e-5f,  -1.61292701e-4f, -1.91706087e-4f, 7.12686824e-3f,
                               -5.25336154e-2f, -4.59198266e-1f, -1.15110600f,    -1};
  const Vec size = min(splat(16), abs(x));
  Vec series = splat(-2.33492665e-6f);
  BATON_UNROLL for (float coefficient : kSeries) series = fma(series, size, splat(coefficient));
  return fma(-size, exp2(series), max(Vec{}, x));
}

BATON_INLINE Vec glu(const Activation& activation, Vec gate, Vec up) {
  if (activation.kind == Activation::Kind::identity) return gate * up;
  if (activation.kind == Activation::Kind::relu) return max(Vec{}, gate) * up;
  if (activation.kind == Activation::Kind::sigmoid) return sigmoid(gate) * up;
  if (activation.kind == Activation::Kind::gelu) return gelu(gate) * up;
  Vec logit = gate;
  if (activation.kind == Activation::Kind::gelu_tanh) {  // (1 + tanh(z)) / 2 is sigmoid(2z)
    logit = 1.5957691216057308f * (gate + 0.044715f * gate * gate * gate);
  } else if (activation.kind == Activation::Kind::clamped) {
    Vec limit = splat(activation.limit);
    gate = min(limit, gate), up = max(-limit, min(limit, up)) + 1.f;
    logit = gate * activation.alpha;
  }
  return gate * sigmoid(logit) * up;
}

inline void elementwise(ThreadPool& pool, const Elementwise& op, const int* positions, int rows) {
  using Kind = Elementwise::Kind;
  pool.run_rows(rows, 0, [&](int row, Scratch&) {
    auto each = [&](auto compute) {
      const float *x = op.x[row], *y = op.y.data ? op.y[row] : x;
      for (int at = 0, left = op.out.width; left > 0; at += kLanes, left -= kLanes) {
        store(op.out[row] + at, compute(op.x.width == 1 ? splat(*x) : load_first(x + at, left), load_first(y + at, left)));
      }
    };
    float constant = op.constant;
    if (op.kind == Kind::mul_by_position) {
      constant = 1 + constant * float(logarithm(1 + positions[row] / op.period));
    }
    switch (op.kind) {
      case Kind::add: return each([](Vec x, Vec y) { return x + y; });
      case Kind::mul:
      case Kind::mul_by_position: return each([&](Vec x, Vec) { return x * constant; });
      case Kind::glu: return each([&](Vec x, Vec y) { return glu(op.activation, x, y); });
      case Kind::activate: return each([&](Vec x, Vec) { return glu(op.activation, x, splat(1)); });
      case Kind::clamp: return each([&](Vec x, Vec) { return min(splat(op.upper_bound), max(splat(constant), x)); });
      case Kind::softcap:
        return each([&](Vec x, Vec) { return (2.f * sigmoid(x * (2 / constant)) - 1.f) * constant; });
    }
  });
}

}  // namespace baton::BATON_ISA
