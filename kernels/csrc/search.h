// The quantizer behind `--quantization int4`: searches for the scale of each group of 32 weights.
// Reduction order: each lane holds one row and sums in input order, so all processors find the same codes.
#pragma once

#include "ops.h"
#include "simd.h"

namespace baton::BATON_ISA {

class ScaleSearch {
  static constexpr int kSize = Grouping::kStrip, kGroups = Grouping::kBlock / kSize;
  static constexpr int kReach = 64;  // half-steps on either side of zero, which covers levels up to 32

  const Search& job;
  float level_at[2 * kReach];  // the nearest level to each half-step
  uint8_t code_at[2 * kReach];
  Vec values[Grouping::kBlock];

  static BATON_INLINE Ints half_step(Vec value, Vec twice_inverse) {
    Vec place = min(max(value * twice_inverse + float(kReach), Vec{}), splat(2 * kReach - 1));
    return __builtin_convertvector(place == place ? place : Vec{}, Ints);
  }

  // Tries scales that map the largest magnitude near the lowest or the highest level, refits each by least squares,
  // and returns the one with the least weighted squared error.
  Vec best_scale(const Vec* x, const float* importance) const {
    Vec extreme{}, best{}, gain{};
    for (int at = 0; at < kSize; at++) extreme = abs(x[at]) > abs(extreme) || x[at] != x[at] ? x[at] : extreme;
    const float lowest = job.levels[0], highest = job.levels[job.count - 1];
    for (float end : {lowest, highest}) {
      for (float stretch : {0.88f, 0.94f, 1.f, 1.06f, 1.12f}) {
        Vec twice_inverse = 2 * end * stretch / extreme, correlation{}, squares{};
        for (int at = 0; at < kSize; at++) {
          Ints place = half_step(x[at], twice_inverse);
          Vec level = [&]<size_t... Lane>(std::index_sequence<Lane...>) {
            return Vec{level_at[place[Lane]]...};
          }(std::make_index_sequence<kLanes>());
          correlation += level * importance[at] * x[at], squares += level * importance[at] * level;
        }
        Vec scale = correlation / squares;
        Ints better = scale * correlation > gain;
        best = better ? scale : best, gain = better ? scale * correlation : gain;
      }
    }
    return best + (extreme - extreme);  // NaN, unless every value is finite
  }

  void quantize_block(int first_row, int first, int rows, int groups) {
    Vec scales[kGroups], peak{};
    for (int group = 0; group < groups; group++) {
      scales[group] = best_scale(values + group * kSize, job.importance + first + group * kSize);
      peak = abs(scales[group]) > peak || scales[group] != scales[group] ? abs(scales[group]) : peak;
    }
    const Vec block_scale = round_to_bfloat16(peak / 126);
    for (int group = 0; group < groups; group++) {
      Vec group_scale = block_scale > 0 ? scales[group] / block_scale + kRounder - kRounder : Vec{};
      Vec twice_inverse = 2 / (group_scale * block_scale);
      for (int at = group * kSize; at < (group + 1) * kSize; at++) {
        Ints place = half_step(values[at], twice_inverse);
        for (int row = 0; row < rows; row++) job.codes[size_t(first_row + row) * job.inputs + first + at] = code_at[place[row]];
      }
      for (int row = 0; row < rows; row++) {
        job.scales[(size_t(first_row + row) * job.inputs + first) / kSize + group] = group_scale[row];
      }
    }
    const int blocks = ceil_div(job.inputs, Grouping::kBlock);
    for (int row = 0; row < rows; row++) job.block_scales[size_t(first_row + row) * blocks + first / Grouping::kBlock] = block_scale[row];
  }

 public:
  explicit ScaleSearch(const Search& job) : job(job) {
    for (int place = 0, code = 0; place < 2 * kReach; place++) {
      while (code + 1 < job.count && job.levels[code] + job.levels[code + 1] <= place - kReach) code++;
      level_at[place] = job.levels[code], code_at[place] = uint8_t(code);
    }
  }

  void run() {
    for (int first_row = 0; first_row < job.rows; first_row += kLanes) {
      const int rows = std::min(kLanes, job.rows - first_row);
      for (int first = 0; first < job.inputs; first += Grouping::kBlock) {
        const int terms = std::min(Grouping::kBlock, job.inputs - first);
        for (int row = 0; row < kLanes; row++) {
          const float* from = job.values + size_t(first_row + std::min(row, rows - 1)) * job.inputs + first;
          for (int at = 0; at < terms; at++) values[at][row] = from[at];
        }
        quantize_block(first_row, first, rows, terms / kSize);
      }
    }
  }
};

inline void search(const Search& job) { ScaleSearch(job).run(); }

}  // namespace baton::BATON_ISA
