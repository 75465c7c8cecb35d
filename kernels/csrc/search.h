// The quantizer behind `--quantization int4`: searches for the scale of each group of 32 weights.
// Reduction order: each lane holds one row and sums in input order, so all processors find the same codes.
#pragma once

#include "ops.h"
#include "simd.h"
#include "unpack.h"

namespace baton::BATON_ISA {

// Transposes kLanes vectors in place.
template <int Distance = kLanes / 2>
BATON_INLINE void transpose(Vec* square) {
  const Ints upper = (lane_indices() & Distance) != 0;
  BATON_UNROLL for (int at = 0; at < kLanes; at++) {
    if (at & Distance) continue;
    const Vec first = square[at], second = square[at + Distance];
    square[at] = upper ? swap_lanes<Distance>(second) : first;
    square[at + Distance] = upper ? second : swap_lanes<Distance>(first);
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(square);
}

// Levels are integers, so the nearest one changes only at multiples of a half. A value is therefore rounded by looking
// up its half-step, counted from the lowest level, in a table of 16 * `Parts` bytes.
template <int Parts>
class ScaleSearch {
  static constexpr int kSize = Grouping::kStrip, kGroups = Grouping::kBlock / kSize;
  static constexpr int kReach = 64;  // added to a half-step, it makes it positive, so that truncation rounds down
  using Table = Octets[Parts];

  const Search& job;
  const int lowest, highest;
  Table level_at, code_at;  // the nearest level to each half-step, and its code
  Vec values[Grouping::kBlock];

  // Returns the entries of `table` for four consecutive inputs, as the four bytes of each lane.
  BATON_INLINE Ints nearest(const Table& table, const Vec* x, Vec twice_inverse) const {
    const int first = kReach + 2 * lowest, last = kReach + 2 * highest;
    auto place = [&](int at) __attribute__((always_inline)) {  // NaN becomes `first`
      return __builtin_convertvector(min(max(x[at] * twice_inverse + float(kReach), splat(first)), splat(last)), Ints);
    };
#if defined(BATON_PORTABLE)  // it has no byte shuffle
    const auto* bytes = reinterpret_cast<const uint8_t*>(table);
    Ints found{};
    BATON_UNROLL for (int at = 0; at < 4; at++) {
      const Ints steps = place(at) - first;
      found |= Ints{bytes[steps[0]], bytes[steps[1]], bytes[steps[2]], bytes[steps[3]]} << 8 * at;
    }
#else
    using Signed = int8_t __attribute__((vector_size(sizeof(Vec))));
    const Signed steps = Signed(place(0) | place(1) << 8 | place(2) << 16 | place(3) << 24) - int8_t(first);
    const Octets within = Octets(steps) & 15;
    Octets found = from_table(table[0], within);
    BATON_UNROLL for (int part = 1; part < Parts; part++) {
      found = steps > int8_t(16 * part - 1) ? from_table(table[part], within) : found;
    }
#endif
    return Ints(found);
  }

  // Tries scales that map the largest magnitude near the lowest or the highest level, refits each by least squares,
  // and returns the one with the least weighted squared error.
  Vec best_scale(const Vec* x, const float* importance) const {
    Vec extreme{}, best{}, gain{};
    for (int at = 0; at < kSize; at++) extreme = abs(x[at]) > abs(extreme) || x[at] != x[at] ? x[at] : extreme;
    for (float end : {float(lowest), float(highest)}) {
      for (float stretch : {0.88f, 0.94f, 1.f, 1.06f, 1.12f}) {
        Vec twice_inverse = 2 * end * stretch / extreme, correlation{}, squares{};
        for (int first = 0; first < kSize; first += 4) {
          const Ints levels = nearest(level_at, x + first, twice_inverse);
          BATON_UNROLL for (int at = 0; at < 4; at++) {
            const Vec level = __builtin_convertvector(levels << (24 - 8 * at) >> 24, Vec);
            const Vec weighted = level * importance[first + at];
            correlation += weighted * x[first + at], squares += weighted * level;
          }
        }
        Vec scale = correlation / squares;
        Ints better = scale * correlation > gain;
        best = better ? scale : best, gain = better ? scale * correlation : gain;
      }
    }
    return best + (extreme - extreme);  // NaN, unless every value is finite
  }

  // Fills `values` with `terms` inputs of each row. Lanes beyond the last row repeat it.
  void load_block(int first_row, int first, int rows, int terms) {
    for (int at = 0; at < terms; at += kLanes) {
      Vec square[kLanes];
      BATON_UNROLL for (int row = 0; row < kLanes; row++) {
        square[row] = load(job.values + size_t(first_row + std::min(row, rows - 1)) * job.inputs + first + at);
      }
      transpose(square);
      BATON_UNROLL for (int input = 0; input < kLanes; input++) values[at + input] = square[input];
    }
  }

  void quantize_block(int first_row, int first, int rows, int groups) {
    Vec scales[kGroups], peak{};
    for (int group = 0; group < groups; group++) {
      scales[group] = best_scale(values + group * kSize, job.importance + first + group * kSize);
      peak = abs(scales[group]) > peak || scales[group] != scales[group] ? abs(scales[group]) : peak;
    }
    const Vec block_scale = round_to_bfloat16(peak / 126);
    Ints codes[Grouping::kBlock / 4];
    for (int group = 0; group < groups; group++) {
      scales[group] = block_scale > 0 ? scales[group] / block_scale + kRounder - kRounder : Vec{};
      const Vec twice_inverse = 2 / (scales[group] * block_scale);
      for (int at = group * kSize; at < (group + 1) * kSize; at += 4) codes[at / 4] = nearest(code_at, values + at, twice_inverse);
    }
    const int blocks = ceil_div(job.inputs, Grouping::kBlock);
    for (int row = 0; row < rows; row++) {
      const size_t start = size_t(first_row + row) * job.inputs + first;
      uint8_t* to = job.codes + start;
      for (int at = 0; at < groups * kSize / 4; at++) store<int32_t>(to + 4 * at, codes[at][row]);
      for (int group = 0; group < groups; group++) job.scales[start / kSize + group] = scales[group][row];
      job.block_scales[size_t(first_row + row) * blocks + first / Grouping::kBlock] = block_scale[row];
    }
  }

 public:
  explicit ScaleSearch(const Search& job) : job(job), lowest(job.levels[0]), highest(job.levels[job.count - 1]) {
    for (int step = 0, code = 0; step < 16 * Parts; step++) {
      while (code + 1 < job.count && job.levels[code] + job.levels[code + 1] <= 2 * lowest + step) code++;
      for (size_t at = step % 16; at < sizeof(Octets); at += 16) {
        level_at[step / 16][at] = uint8_t(job.levels[code]), code_at[step / 16][at] = uint8_t(code);
      }
    }
  }

  void run() {
    for (int first_row = 0; first_row < job.rows; first_row += kLanes) {
      const int rows = std::min(kLanes, job.rows - first_row);
      for (int first = 0; first < job.inputs; first += Grouping::kBlock) {
        const int terms = std::min(Grouping::kBlock, job.inputs - first);
        load_block(first_row, first, rows, terms);
        quantize_block(first_row, first, rows, terms / kSize);
      }
    }
  }
};

inline void search(const Search& job) {
  const int half_steps = 2 * (job.levels[job.count - 1] - job.levels[0]);
  half_steps < 64 ? ScaleSearch<4>(job).run() : ScaleSearch<8>(job).run();
}

}  // namespace baton::BATON_ISA
