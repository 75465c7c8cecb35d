// Gumbel-max sampling and log-probabilities, as reference/sampler.py defines them. A task is one row of logits.
//
// Reduction order: each run of 256 tokens has a `Sum`, and the runs are added in order as float64. Tokens rank by
// logit, and ties go to the lowest id. A token's weight is its unnormalized probability.
#pragma once

#include "elementary.h"
#include "ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

class RowSampler {
  static constexpr int kRun = 256;

  struct Ranked {
    float logit;
    int token;
    bool operator<(const Ranked& other) const {  // ranks before
      return logit != other.logit ? logit > other.logit : token < other.token;
    }
  };

  const int vocabulary, padded = round_up(vocabulary, kRun);
  float *const logits, *const weights = logits + padded;

  float peak() const {
    Vec peaks[4] = {load(logits), load(logits), load(logits), load(logits)};
    for (int at = 0; at < padded; at += 4 * kLanes) {
      BATON_UNROLL for (int chain = 0; chain < 4; chain++) {
        peaks[chain] = max(peaks[chain], load(logits + at + chain * kLanes));
      }
    }
    return lane_max(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]))) + 0.f;  // never -0
  }

  // Sets every weight to `weight_at(first token of the vector)`, and returns their sum.
  template <class WeightAt>
  double set_weights(WeightAt weight_at) {
    double total = 0;
    for (int run = 0; run < padded; run += kRun) {
      Sum sum;
      for (int start = run; start < run + kRun; start += Sum::kTerms) {
        BATON_UNROLL for (int part = 0; part < Sum::kParts; part++) {
          Vec weight = weight_at(start + part * kLanes);
          store(weights + start + part * kLanes, weight);
          sum.parts[part] += weight;
        }
      }
      total += sum.total();
    }
    return total;
  }

  // Zeroes the weights of `limit` and of all tokens that rank after it. Returns the remaining weight.
  double truncate_at(Ranked limit) {
    return set_weights([&](int at) {
      Vec logit = load(logits + at), weight = load(weights + at);
      Vec tied = lane_indices() < limit.token - at ? weight : Vec{};
      return logit > limit.logit ? weight : logit == limit.logit ? tied : Vec{};
    });
  }

  // Returns the best `count` tokens, as a heap with the worst of them in front.
  std::vector<Ranked> top_tokens(int count) const {
    std::vector<Ranked> heap;
    for (int token = 0; token < count; token++) heap.push_back({logits[token], token});
    std::make_heap(heap.begin(), heap.end());
    for (int at = 0; at < padded; at += 4 * kLanes) {
      Vec most = max(max(load(logits + at), load(logits + at + kLanes)),
                     max(load(logits + at + 2 * kLanes), load(logits + at + 3 * kLanes)));
      if (lane_max(most) <= heap[0].logit) continue;
      for (int token = std::max(at, count); token < at + 4 * kLanes; token++) {
        if (logits[token] <= heap[0].logit) continue;
        std::pop_heap(heap.begin(), heap.end());
        heap.back() = {logits[token], token};
        std::push_heap(heap.begin(), heap.end());
      }
    }
    return heap;
  }

  void apply_penalties_and_mask(const SamplingRow& params) {
    for (int token : params.repeated) {
      float logit = logits[token];
      logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
      logits[token] = std::clamp(logit, -1e29f, 1e29f);
    }
    for (size_t at = 0; at < params.biased.size(); at++) logits[params.biased[at]] += params.biases[at];
    const char* allowed = params.allowed.c_str();  // whose terminator lets the last byte be read as half of a pair
    for (int at = 0; !params.allowed.empty() && at < vocabulary; at += kLanes) {
      const Ints is_allowed = (Ints{} + (load<uint16_t>(allowed + at / 8) >> at % 8)) & (1 << lane_indices());
      store(logits + at, is_allowed != 0 ? load(logits + at) : splat(-INFINITY));
    }
  }

  // Returns the argmax of weight / E, where E = -log(1 - u) is exponential noise and u a hash of the key and the token.
  int gumbel_argmax(uint64_t key) const {
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;  // SplitMix64's finalizer, so that near keys give unrelated noise
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    key ^= key >> 31;
    int winner = 0;
    double best_score = 0;
    float threshold = 0;  // E >= u, so a token with weight / u below the best score needs no logarithm
    for (int at = 0; at < padded; at += kLanes) {
      Bits noise = Bits(lane_indices() + at) + uint32_t(key);
      noise = (noise ^ noise >> 16) * 0x7feb352d ^ uint32_t(key >> 32);
      noise = (noise ^ noise >> 15) * 0x846ca68b;
      noise = (noise ^ noise >> 16) * 0x9e3779b1;
      noise ^= noise >> 15;
      Ints contends = load(weights + at) > __builtin_convertvector(Ints(noise >> 1), Vec) * threshold;
      for (int lane = 0; any(contends) && lane < kLanes; lane++) {
        double own = contends[lane] ? weights[at + lane] / -logarithm(1 - (noise[lane] + 0.5) * 0x1p-32) : 0;
        if (own > best_score) winner = at + lane, best_score = own, threshold = float(best_score * 0.99 * 0x1p-31);
      }
    }
    return winner;
  }

  // Sets the weights after temperature, min_p and top_k, and returns their sum.
  double filter(const SamplingRow& params) {
    float top = peak(), scale = std::min(kLog2E / params.temperature, 1e30f);
    double total = set_weights([&](int at) {
      Vec weight = exp2((load(logits + at) - top) * scale);
      return weight >= params.min_p ? weight : Vec{};
    });
    return params.top_k > 0 && params.top_k < vocabulary ? truncate_at(top_tokens(params.top_k + 1)[0]) : total;
  }

  int sample_token(const SamplingRow& params) {
    if (params.temperature == 0) return top_tokens(1)[0].token;
    double total = filter(params);
    // Top-p by rejection, with no sort. A token is in the nucleus if those that rank before it weigh less than top_p.
    // If the winner is not, the whole nucleus ranks before it, so sample again among those tokens with the same noise.
    for (double nucleus = total * params.top_p;;) {
      int token = gumbel_argmax(params.key);
      if (params.top_p >= 1) return token;
      total = truncate_at({logits[token], token});
      if (total < nucleus || total == 0) return token;
    }
  }

  // Divides the logits by the temperature, and sets those that `sample_token` could never give to -infinity.
  void process_logits(const SamplingRow& params) {
    double nucleus = filter(params) * params.top_p;
    if (params.top_p < 1) {
      std::vector<Ranked> ranked = top_tokens(vocabulary);
      std::sort_heap(ranked.begin(), ranked.end());
      auto outside = std::partition_point(ranked.begin() + 1, ranked.end(), [&](Ranked token) {
        return filter(params), truncate_at(token) < nucleus;
      });
      filter(params);
      if (outside != ranked.end()) truncate_at(*outside);
    }
    bool filtered = params.min_p > 0 || params.top_k > 0 || params.top_p < 1;
    for (int token = 0; token < vocabulary; token++) {
      bool removed = logits[token] == -INFINITY || (filtered && weights[token] == 0);
      logits[token] = removed ? -INFINITY : std::clamp(logits[token] / params.temperature, -1e30f, 1e30f);
    }
  }

  void write_logprobs(const SamplingRow& params, SampledToken& result) {
    float top = 0, log_total = 0, own = logits[result.token];
    if (params.normalized) {
      top = peak();
      log_total = float(logarithm(set_weights([&](int at) { return exp2((load(logits + at) - top) * kLog2E); })));
    }
    result.logprob = own - top - log_total;
    Ints before{};
    for (int at = 0; at < padded; at += kLanes) {
      Vec logit = load(logits + at);
      before -= (logit > own) | ((logit == own) & (lane_indices() < result.token - at));
    }
    result.rank = 1;
    for (int lane = 0; lane < kLanes; lane++) result.rank += before[lane];
    if (result.top.empty()) return;
    std::vector<Ranked> ranked = top_tokens(int(result.top.size()));
    std::sort_heap(ranked.begin(), ranked.end());
    for (size_t at = 0; at < ranked.size(); at++) result.top[at] = {ranked[at].token, ranked[at].logit - top - log_total};
  }

 public:
  static size_t scratch_bytes(int vocabulary) { return 2 * size_t(round_up(vocabulary, kRun)) * sizeof(float); }

  RowSampler(int vocabulary, char* scratch) : vocabulary(vocabulary), logits(reinterpret_cast<float*>(scratch)) {}

  void run(const float* given, const SamplingRow& params, SampledToken& result) {
    Bits probe{};
    for (int at = 0; at < vocabulary; at += kLanes) {
      Vec logit = load_first(given + at, vocabulary - at);
      probe |= Bits(logit * 0.f) << 1;
      store(logits + at, logit);
    }
    for (int lane = 0; lane < kLanes; lane++) {
      if (probe[lane]) return;
    }
    for (int token = vocabulary; token < padded; token++) logits[token] = -INFINITY;

    apply_penalties_and_mask(params);
    result.token = params.forced >= 0 ? params.forced : sample_token(params);
    if (params.logprobs < 0) return;
    if (!params.processed) std::memcpy(logits, given, vocabulary * sizeof(float));
    if (params.processed && params.temperature > 0) process_logits(params);
    write_logprobs(params, result);
  }
};

inline void sample(ThreadPool& pool, Rows logits, std::span<const SamplingRow> rows, SampledToken* results) {
  pool.run(int(rows.size()), RowSampler::scratch_bytes(logits.width), [&](int row, Scratch& scratch) {
    RowSampler(logits.width, scratch.data).run(logits[row], rows[row], results[row]);
  });
}

}  // namespace baton::BATON_ISA
