// Turns a row of logits into a token and its log-probabilities. A task is one row.
//
// reference/sampler.py defines the draw. Each run of 256 tokens has a `Sum`, and the runs are added in order as
// float64. Tokens rank by logit, and ties go to the lowest id.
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
  double weigh(WeightAt weight_at) {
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

  double keep_those_before(Ranked limit) {
    return weigh([&](int at) {
      Vec logit = load(logits + at), weight = load(weights + at);
      Vec tied = lane_indices() < limit.token - at ? weight : Vec{};
      return logit > limit.logit ? weight : logit == limit.logit ? tied : Vec{};
    });
  }

  // The best `count` tokens, as a heap with the worst of them in front.
  std::vector<Ranked> best(int count) const {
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

  void adjust(const Draw& draw) {
    for (int token : draw.repeated) {
      float logit = logits[token];
      logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
      logits[token] = std::clamp(logit, -1e29f, 1e29f);
    }
    for (size_t at = 0; at < draw.biased.size(); at++) logits[draw.biased[at]] += draw.biases[at];
    for (int token = 0; !draw.allowed.empty() && token < vocabulary; token++) {
      if (!(draw.allowed[token / 8] >> token % 8 & 1)) logits[token] = -INFINITY;
    }
  }

  // The token whose weight is largest in proportion to its wait, which is -log(1 - noise).
  int race(uint64_t key) const {
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    key ^= key >> 31;
    int winner = 0;
    double speed = 0;
    float bar = 0;  // a wait is never less than its noise, so few tokens need their logarithm
    for (int at = 0; at < padded; at += kLanes) {
      Bits noise = Bits(lane_indices() + at) + uint32_t(key);
      noise = (noise ^ noise >> 16) * 0x7feb352d ^ uint32_t(key >> 32);
      noise = (noise ^ noise >> 15) * 0x846ca68b;
      noise = (noise ^ noise >> 16) * 0x9e3779b1;
      noise ^= noise >> 15;
      Ints contends = load(weights + at) > __builtin_convertvector(Ints(noise >> 1), Vec) * bar;
      for (int lane = 0; any(contends) && lane < kLanes; lane++) {
        double own = contends[lane] ? weights[at + lane] / -logarithm(1 - (noise[lane] + 0.5) * 0x1p-32) : 0;
        if (own > speed) winner = at + lane, speed = own, bar = float(speed * 0.99 * 0x1p-31);
      }
    }
    return winner;
  }

  // Weighs the tokens that min_p and top_k keep.
  double filter(const Draw& draw) {
    float top = peak(), scale = std::min(kLog2E / draw.temperature, 1e30f);
    double total = weigh([&](int at) {
      Vec weight = exp2((load(logits + at) - top) * scale);
      return weight >= draw.min_p ? weight : Vec{};
    });
    return draw.top_k > 0 && draw.top_k < vocabulary ? keep_those_before(best(draw.top_k + 1)[0]) : total;
  }

  int draw_token(const Draw& draw) {
    if (draw.temperature == 0) return best(1)[0].token;
    double total = filter(draw);
    // Top-p needs no sort. A token is in the nucleus when those before it weigh less than top_p. When the winner
    // is not, the nucleus lies among them, and they race again.
    for (double nucleus = total * draw.top_p;;) {
      int token = race(draw.key);
      if (draw.top_p >= 1) return token;
      total = keep_those_before({logits[token], token});
      if (total < nucleus || total == 0) return token;
    }
  }

  // Divides the logits by the temperature, and sets those that `draw_token` could never give to -infinity.
  void process(const Draw& draw) {
    double nucleus = filter(draw) * draw.top_p;
    if (draw.top_p < 1) {
      std::vector<Ranked> ranked = best(vocabulary);
      std::sort_heap(ranked.begin(), ranked.end());
      auto outside = std::partition_point(ranked.begin() + 1, ranked.end(), [&](Ranked token) {
        return filter(draw), keep_those_before(token) < nucleus;
      });
      filter(draw);
      if (outside != ranked.end()) keep_those_before(*outside);
    }
    bool filtered = draw.min_p > 0 || draw.top_k > 0 || draw.top_p < 1;
    for (int token = 0; token < vocabulary; token++) {
      bool out = logits[token] == -INFINITY || (filtered && weights[token] == 0);
      logits[token] = out ? -INFINITY : std::clamp(logits[token] / draw.temperature, -1e30f, 1e30f);
    }
  }

  void report(const Draw& draw, Pick& pick) {
    float top = 0, log_total = 0, own = logits[pick.token];
    if (draw.normalized) {
      top = peak();
      log_total = float(logarithm(weigh([&](int at) { return exp2((load(logits + at) - top) * kLog2E); })));
    }
    pick.logprob = own - top - log_total;
    Ints before{};
    for (int at = 0; at < padded; at += kLanes) {
      Vec logit = load(logits + at);
      before -= (logit > own) | ((logit == own) & (lane_indices() < pick.token - at));
    }
    pick.rank = 1;
    for (int lane = 0; lane < kLanes; lane++) pick.rank += before[lane];
    if (pick.top.empty()) return;
    std::vector<Ranked> ranked = best(int(pick.top.size()));
    std::sort_heap(ranked.begin(), ranked.end());
    for (size_t at = 0; at < ranked.size(); at++) pick.top[at] = {ranked[at].token, ranked[at].logit - top - log_total};
  }

 public:
  static size_t scratch_bytes(int vocabulary) { return 2 * size_t(round_up(vocabulary, kRun)) * sizeof(float); }

  RowSampler(int vocabulary, char* scratch) : vocabulary(vocabulary), logits(reinterpret_cast<float*>(scratch)) {}

  void pick(const float* given, const Draw& draw, Pick& pick) {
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

    adjust(draw);
    pick.token = draw.forced >= 0 ? draw.forced : draw_token(draw);
    if (draw.logprobs < 0) return;
    if (!draw.processed) std::memcpy(logits, given, vocabulary * sizeof(float));
    if (draw.processed && draw.temperature > 0) process(draw);
    report(draw, pick);
  }
};

inline void sample(ThreadPool& pool, Rows logits, std::span<const Draw> draws, Pick* picks) {
  pool.run(int(draws.size()), RowSampler::scratch_bytes(logits.width), [&](int row, Scratch& scratch) {
    RowSampler(logits.width, scratch.data).pick(logits[row], draws[row], picks[row]);
  });
}

}  // namespace baton::BATON_ISA
