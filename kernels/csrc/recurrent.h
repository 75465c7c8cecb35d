// The recurrent ops: a causal depthwise convolution, and the scan of Mamba-2 and the gated delta rule.
//
// Reduction order: token by token, in prefill too, because the chunked parallel form would round differently. A task
// copies its pieces of the state to scratch, runs its span's tokens, and stores the state only where the chunk's
// `saves` ask. So a save may overwrite the state that it began from, and a rejected draft token leaves no trace.
#pragma once

#include "elementary.h"
#include "ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

inline void load_piece(const State& state, const Span& span, int piece, float* to) {
  const size_t bytes = state.floats * sizeof(float);
  span.position ? std::memcpy(to, state.piece(span.chunk->state.data(), piece), bytes) : std::memset(to, 0, bytes);
}

inline void store_piece(const State& state, const BlocksAt& save, int piece, const float* from) {
  std::memcpy(state.piece(save.ids.data(), piece), from, state.floats * sizeof(float));
}

// A piece holds the last inputs of 16 channels as [token][channel]. A sum takes the bias, then the taps, oldest first.
inline void conv(ThreadPool& pool, const Conv& op, std::span<const Span> spans) {
  constexpr int kTaskPieces = 16;
  const int channels = op.in.width, pieces = ceil_div(channels, kPanel), parts = ceil_div(pieces, kTaskPieces);
  const int taps = op.weights.size / channels, kept = taps - 1;
  int longest = 0;
  for (const Span& span : spans) longest = std::max(longest, span.count);

  pool.run(int(spans.size()) * parts, (kept + longest) * kPanel * sizeof(float), [&](int task, Scratch& scratch) {
    const Span& span = spans[task / parts];
    float* inputs = reinterpret_cast<float*>(scratch.data);
    for (int piece = task % parts * kTaskPieces, end = std::min(pieces, piece + kTaskPieces); piece < end; piece++) {
      load_piece(op.state, span, piece, inputs);
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        const int first = piece * kPanel + lane, left = channels - first;
        const Vec bias = op.bias.data ? load_first(op.bias.data + first, left) : Vec{};
        for (int token = 0; token < span.count; token++) {
          store(inputs + (kept + token) * kPanel + lane, load_first(op.in[span.row + token] + first, left));
          Vec sum = bias;
          for (int tap = 0; tap < taps; tap++) {
            Vec weight = load_first(op.weights.data + tap * channels + first, left);
            sum = fma(weight, load(inputs + (token + tap) * kPanel + lane), sum);
          }
          store_first(op.out[span.row + token] + first, op.silu ? sum * sigmoid(sum) : sum, left);
        }
      }
      for (const BlocksAt& save : span.chunk->saves) store_piece(op.state, save, piece, inputs + save.at * kPanel);
    }
  });
}

// A piece is 16 value dimensions of one head's state: [key dimension][value dimension].
class ScanKernel {
  static constexpr int kVecs = kPanel / kLanes;

  struct Gates {
    float decay, strength;
  };

  const Scan& op;
  const int heads = op.steps.width, value_size = op.values.width / heads, pieces = ceil_div(value_size, kPanel);
  const int key_size = op.state.floats / kPanel, key_heads = op.keys.width / key_size;

  // Sums `factors[n] * term(n, vector of the piece)` over the key dimensions. Term `n` goes to chain `n % 4`, and the
  // chains are added in pairs.
  template <class Term>
  BATON_INLINE void weighted_sum(const float* factors, Vec* sums, Term term) const {
    Vec chains[4][kVecs] = {};
    auto add = [&](int at, int chain) __attribute__((always_inline)) {
      BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
        chains[chain][vec] = fma(splat(factors[at]), term(at, vec), chains[chain][vec]);
      }
    };
    const int size = key_size, whole = size / 4 * 4;
    for (int at = 0; at < whole; at += 4) {
      BATON_UNROLL for (int chain = 0; chain < 4; chain++) add(at + chain, chain);
    }
    BATON_UNROLL for (int chain = 0; chain < 3; chain++) {
      if (whole + chain < size) add(whole + chain, chain);
    }
    BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
      sums[vec] = (chains[0][vec] + chains[1][vec]) + (chains[2][vec] + chains[3][vec]);
    }
  }

  Gates gates(int row, int head) const {
    float step = op.steps[row][head] + op.step_bias.data[head];
    if (step < 20) step = float(logarithm(1 + double(exp2(splat(step * kLog2E))[0])));  // softplus
    float decay = exp2(splat(op.rates.data[head] * step * kLog2E))[0];
    return {decay, op.betas.data ? sigmoid(splat(op.betas[row][head]))[0] : step};
  }

  BATON_INLINE void advance(float* state, int row, int head, int piece, Gates own) const {
    const int key_head = op.tiled ? head % key_heads : head / (heads / key_heads);
    const int first = head * value_size + piece * kPanel, left = value_size - piece * kPanel;
    const float *key = op.keys[row] + key_head * key_size, *query = op.queries[row] + key_head * key_size;
    auto previous = [=](int at, int vec) __attribute__((always_inline)) { return load(state + at * kPanel + vec * kLanes); };
    Vec values[kVecs], written[kVecs], sums[kVecs] = {};
    if (op.betas.data) weighted_sum(key, sums, previous);
    BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
      values[vec] = load_first(op.values[row] + first + vec * kLanes, left - vec * kLanes);
      written[vec] = (values[vec] - sums[vec] * own.decay) * own.strength;
    }
    weighted_sum(query, sums, [&](int at, int vec) __attribute__((always_inline)) {
      Vec next = fma(splat(key[at]), written[vec], previous(at, vec) * own.decay);
      store(state + at * kPanel + vec * kLanes, next);
      return next;
    });
    BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
      if (op.skip.data) sums[vec] = fma(values[vec], splat(op.skip.data[head]), sums[vec]);
      store_first(op.out[row] + first + vec * kLanes, sums[vec], left - vec * kLanes);
    }
  }

 public:
  explicit ScanKernel(const Scan& op) : op(op) {}

  void run(ThreadPool& pool, std::span<const Span> spans) const {
    int longest = 0;
    for (const Span& span : spans) longest = std::max(longest, span.count);
    const size_t state_bytes = op.state.floats * sizeof(float);
    pool.run(int(spans.size()) * heads, state_bytes + longest * sizeof(Gates), [&](int task, Scratch& scratch) {
      const Span& span = spans[task / heads];
      const int head = task % heads;
      float* state = reinterpret_cast<float*>(scratch.data);
      Gates* all_gates = reinterpret_cast<Gates*>(scratch.data + state_bytes);
      for (int token = 0; token < span.count; token++) all_gates[token] = gates(span.row + token, head);
      for (int piece = 0; piece < pieces; piece++) {
        load_piece(op.state, span, head * pieces + piece, state);
        for (int token = 0; token < span.count; token++) {
          advance(state, span.row + token, head, piece, all_gates[token]);
          for (const BlocksAt& save : span.chunk->saves) {
            if (save.at == token + 1) store_piece(op.state, save, head * pieces + piece, state);
          }
        }
      }
    });
  }
};

inline void scan(ThreadPool& pool, const Scan& op, std::span<const Span> spans) { ScanKernel(op).run(pool, spans); }

}  // namespace baton::BATON_ISA
