// The arithmetic of attention: a few queries over one segment of 256 keys give a partial result each.
//
// Reduction order: dot products run as in tile.h, softmax weights are added with `Sum`, and a masked key has a weight of
// exactly 0. With int8 KV in a 16-bit model both products are exact integers. The query is then rounded to 8 bits, and
// each weight, times its value's scale, to 15 bits of the largest in the segment.
#pragma once

#include "tile.h"

namespace baton::BATON_ISA {

constexpr int kSegmentSlabs = 16, kSegment = kSegmentSlabs * kPanel;
constexpr int kLargestHead = 576;
constexpr int kQueryStride = kLargestHead + 32;  // so that rows fall in different cache sets; it holds a `QueryScale` too
constexpr float kNoPeak = -1e30f;  // finite, so that an empty partial folds without NaN

// A partial result is `width` weighted values followed by this: the maximum score, and the sum of the weights.
struct Softmax {
  float peak, total;
};

inline void clear_partial(float* partial, int width, Softmax start) {
  std::memset(partial, 0, width * sizeof(float));
  store(partial + width, start);
}

BATON_INLINE void fold_partial(float* into, const float* partial, int width) {
  auto old = load<Softmax>(into + width), added = load<Softmax>(partial + width);
  float peak = std::max(old.peak, added.peak);
  // The side that holds the peak keeps its size, since exp2(0) is exactly 1.
  const Vec shrunk = exp2(splat(std::min(added.peak, old.peak) - peak));
  const Ints is_new_peak = splat(added.peak) > old.peak;
  const Vec keep = is_new_peak ? shrunk : splat(1), take = is_new_peak ? splat(1) : shrunk;
  for (int at = 0; at < width; at += kLanes) store(into + at, fma(load(partial + at), take, load(into + at) * keep));
  store(into + width, Softmax{peak, added.total * take[0] + old.total * keep[0]});
}

// The slabs of one segment of one KV head. Pointers past the last slab repeat it, so that tiles need no bounds check.
struct Segment {
  static constexpr int kPointers = kSegmentSlabs + 3;
  const char *keys[kPointers], *values[kPointers];
  const float* scales[kPointers];
};

// What a query adds to its scores: a row of `Attention::distance_bias`, and the column for the segment's first key.
struct DistanceBias {
  const float* row;
  int width, column;
};

// Adds the bias to the scores of slabs [first, last). Beyond the table's reach, a load takes one of its repeated ends.
[[gnu::noinline]] inline void add_distance_bias(const DistanceBias& bias, int first, int last, float* scores) {
  for (int key = first * kPanel; key < last * kPanel; key += kLanes) {
    const Vec added = load(bias.row + std::clamp(bias.column + key, 0, bias.width - kLanes));
    store(scores + key, fma(added, splat(kLog2E), load(scores + key)));
  }
}

// Follows the codes of a query that is rounded to int8.
struct QueryScale {
  float scale;
  int32_t start;  // of its integer sums, which takes off the keys' bias
};

// Writes a query, multiplied by `factor`, as the left operand of `Format`.
template <class Format>
BATON_INLINE void prepare_query(const float* query, int size, float factor, typename Format::Act* to) {
  if constexpr (kIsInteger<Format>) {
    Ints peak{};
    for (int at = 0; at < size; at += kLanes) peak = larger_magnitude(peak, load_first(query + at, size - at));
    const float scale = int8_scale(peak), inverse = 1 / scale;
    Vec sum{};
    for (int at = 0; at < round_up(size, kPanel); at += kLanes) {
      sum += write_codes<Format>(to + at, load_first(query + at, size - at) * inverse);
    }
    store(to + kLargestHead, QueryScale{scale * factor, -Format::kBias * int(lane_sum(sum))});
  } else {
    for (int at = 0; at < round_up(size, kPanel); at += kLanes) Format::narrow(to + at, load_first(query + at, size - at) * factor);
  }
}

// R queries over one segment. Query `row` attends to the segment's keys [from[row], to[row]).
template <class Format, bool Scaled, int R>
class SegmentAttention {
  using Act = typename Format::Act;
  static constexpr bool kInteger = kIsInteger<Format>;
  static constexpr int P = tile_panels(R), kStep = kStepBytes<Format>, kStride = Segment::kPointers * kPanel;
  // Where the left operand is a byte, an integer weight is two signed digits, and P.V takes a pass for each.
  static constexpr int kDigits = sizeof(Act) == 1 ? 2 : 1;
  static constexpr float kLargestWeight = 127 * 256;

  const Format format{};
  const Segment& segment;
  const int *const from, *const to;
  const int first = from[0] / kPanel, last = ceil_div(to[R - 1], kPanel);  // slabs
  alignas(64) float scores[R * kStride];
  alignas(64) Act weights[kDigits][R * kStride];
  Vec peaks[R];
  float weight_scales[R];  // of integer weights
  int32_t weight_starts[R];

  template <class Visit>
  BATON_INLINE void each_score(Visit visit) {
    for (int slab = first; slab < last; slab++) {
      BATON_UNROLL for (int part = 0; part < kVecsPerPanel; part++) {
        BATON_UNROLL for (int row = 0; row < R; row++) visit(row, slab, part, row * kStride + slab * kPanel + part * kLanes);
      }
    }
  }

  BATON_INLINE void multiply_keys(const Act* queries, int key_width, const char* const* ahead) {
    auto query_scale = [=](int row) { return load<QueryScale>(queries + row * kQueryStride + kLargestHead); };
    for (int slab = first; slab < last; slab += P) {
      Tile<Format, R, P> tile;
      tile.each([&](Vec& sum, int row, int) { sum = Vec(Ints{} + (kInteger ? query_scale(row).start : 0)); });
      tile.template add<kQueryStride>(format, queries, segment.keys + slab, key_width / Format::kDepth, ahead + slab, kStep);
      tile.each([&](Vec& sum, int row, int key) {
        Vec score = kInteger ? __builtin_convertvector(Ints(sum), Vec) * query_scale(row).scale : sum;
        if (Scaled) score *= load(segment.scales[slab + key / kPanel] + key % kPanel);
        store(scores + row * kStride + slab * kPanel + key, score);
      });
    }
  }

  BATON_INLINE void mask_and_find_peaks() {
    Vec largest[R];
    BATON_UNROLL for (int row = 0; row < R; row++) largest[row] = splat(kNoPeak);
    for (int key = first * kPanel; key < last * kPanel; key += kLanes) {
      bool edge = key < from[R - 1] || key + kLanes > to[0];
      BATON_UNROLL for (int row = 0; row < R; row++) {
        Vec score = load(scores + row * kStride + key);
        if (edge) {
          Bits offset = Bits(lane_indices() + (key - from[row]));
          score = offset < uint32_t(to[row] - from[row]) ? score : splat(-INFINITY);
          store(scores + row * kStride + key, score);
        }
        largest[row] = max(largest[row], score);
      }
    }
    BATON_UNROLL for (int row = 0; row < R; row++) peaks[row] = splat(lane_max(largest[row]));
  }

  BATON_INLINE void exponentiate(int width, float* partials) {
    Sum totals[R];
    Vec largest[R] = {};
    each_score([&](int row, int slab, int part, int at) __attribute__((always_inline)) {
      Vec weight = exp2<Format::kRounded>(load(scores + at) - peaks[row]);
      totals[row].parts[part] += weight;
      if (Scaled) weight *= load(segment.scales[slab] + kPanel + part * kLanes);
      if constexpr (kInteger) {
        largest[row] = max(weight, largest[row]), store(scores + at, weight);
      } else {
        Format::narrow(weights[0] + at, weight);
      }
    });
    BATON_UNROLL for (int row = 0; row < R; row++) {
      store(partials + row * (width + kPanel) + width, Softmax{peaks[row][0], totals[row].total()});
      if (kInteger) weight_scales[row] = std::max(lane_max(largest[row]) * (1 / kLargestWeight), 1e-37f);
    }
  }

  // A weight that is NaN gets any code, since the total of the weights spreads it to the result.
  BATON_INLINE void round_weights() {
    Vec inverses[R];
    Bits sums[R] = {};
    BATON_UNROLL for (int row = 0; row < R; row++) inverses[row] = splat(1 / weight_scales[row]);
    each_score([&](int row, int, int, int at) __attribute__((always_inline)) {
      const Bits codes = Bits(load(scores + at) * inverses[row] + kRounder);  // in the low 16 bits
      sums[row] += codes;
      Format::narrow(weights[kDigits - 1] + at, Ints(codes));
      if (kDigits == 2) Format::narrow(weights[0] + at, Ints((codes + 128) >> 8));
    });
    BATON_UNROLL for (int row = 0; row < R; row++) {
      weight_starts[row] = -Format::kBias * int(lane_sum(__builtin_convertvector(Ints(sums[row] & 0x3fffff), Vec)));
    }
  }

  template <int Panels>
  BATON_INLINE void multiply_values(int panel, const char* const* later, int width, float* partials) {
    constexpr int kSteps = kPanel / Format::kDepth;
    Tile<Format, R, Panels> tile;
    tile.clear();
    for (int digit = 0; digit < kDigits; digit++) {
      if (digit) tile.each([](Vec& sum, int, int) { sum = Vec(Bits(sum) << 8); });
      for (int slab = first; slab < last; slab++) {
        const char *values[Panels], *ahead[Panels];
        const int turn = (digit * kSegmentSlabs + slab) / kDigits, share = slab % kDigits * kSteps * kStep / kDigits;
        BATON_UNROLL for (int at = 0; at < Panels; at++) {
          values[at] = segment.values[slab] + (panel + at) * kSteps * kStep;
          // Memory is fastest when a few slabs are fetched side by side, each in ascending order.
          ahead[at] = later[turn / Panels * Panels + at] + (panel + turn % Panels) * kSteps * kStep + share;
        }
        tile.template add<kStride>(format, weights[digit] + slab * kPanel, values, kSteps, ahead, kStep / kDigits);
      }
    }
    tile.each([&](Vec& sum, int row, int at) {
      if (kInteger) sum = __builtin_convertvector(Ints(Bits(sum) + weight_starts[row]), Vec) * weight_scales[row];
      store(partials + row * (width + kPanel) + panel * kPanel + at, sum);
    });
  }

 public:
  SegmentAttention(const Segment& segment, const int* from, const int* to) : segment(segment), from(from), to(to) {}

  // Writes the partials. `biases` may be null. The Q.K pass prefetches the slabs in `soon`, and the P.V pass those in `later`.
  [[gnu::noinline]] void run(const Act* queries, const DistanceBias* biases, const char* const* soon,
                             const char* const* later, int key_width, int width, float* partials) {
    multiply_keys(queries, key_width, soon);
    for (int row = 0; biases && row < R; row++) add_distance_bias(biases[row], first, last, scores + row * kStride);
    mask_and_find_peaks();
    exponentiate(width, partials);
    if constexpr (kInteger) round_weights();
    cover_panels<P>(0, width / kPanel, [&]<int Panels>(int panel) { multiply_values<Panels>(panel, later, width, partials); });
  }
};

}  // namespace baton::BATON_ISA
