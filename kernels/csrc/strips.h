// Quantizes the activations that multiply group-quantized weights: each strip of 32 becomes int8, with a scale of its own.
//
// Beside int4, the K-quants and the other formats whose group scales are integers, the scale is a power of two. That
// saves each run a multiplication (see `InFloats` in dot_products.h) and costs half a bit of the activations. llama.cpp
// gives the activations of such formats only one scale for 256.
#pragma once

#include "quantized.h"

namespace baton::BATON_ISA {

constexpr int kStripsPerBlock = Grouping::kBlock / Grouping::kStrip;

struct Strip {
  int8_t codes[Grouping::kStrip];
  float scale;  // times kRounder, if the integers are summed in floats
  // For each part of the strip: with offsets, its codes' sum times the scale; otherwise where its integer sum starts.
  union {
    float sum;
    int32_t start;
  } parts[2];
};

// What a micro-kernel expects of its strips.
struct StripFormat {
  bool power_of_two, offsets;
  int part;  // the terms that one entry of `parts` covers: 16 or 32
  int bias;  // what is added to each of the weights' levels, and so must be taken off the sums
  bool in_halves, in_floats;  // as in the policy from dot_products.h
};

// Quantizes kLanes strips at a time, so that their scales are computed as one vector.
// `values(at)` returns kLanes activations, and `place(index)` where a strip goes.
template <class Values, class Place>
BATON_INLINE void quantize_strips(StripFormat format, int strips, Values values, Place place) {
  constexpr int kVecs = Grouping::kStrip / kLanes;
  constexpr float kTooLarge = 0x1p109f;  // from here on, a scale times kRounder could overflow
  auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  auto add = [](Ints a, Ints b) { return a + b; };
  // The first two terms of each step are summed in a word's low half, and the last two in its high half.
  const Ints half_of_lane = (lane_indices() & 2) << 3;

  for (int first = 0; first < strips; first += kLanes) {
    const int count = std::min(kLanes, strips - first);
    Vec x[kLanes][kVecs];
    Ints peaks[kLanes], sums[2][kLanes];
    for (int at = 0; at < kLanes; at++) {
      Ints peak{};
      BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
        x[at][vec] = at < count ? values((first + at) * Grouping::kStrip + vec * kLanes) : Vec{};
        peak = larger_magnitude(peak, x[at][vec]);
      }
      peaks[at] = peak;
    }
    const Vec peak = Vec(reduce_each(peaks, larger));
    Vec scale = max(peak / 127, splat(1e-30f));
    if (format.power_of_two) scale = Vec((Bits(scale) + 0x007fffff) & 0x7f800000);
    scale = peak < kTooLarge ? scale : splat(NAN);
    const Vec inverse = 1 / scale;

    for (int at = 0; at < kLanes; at++) {
      Ints sum[2] = {};
      BATON_UNROLL for (int vec = 0; vec < kVecs; vec++) {
        Ints codes = round_to_ints(max(x[at][vec] * inverse[at], splat(-127)));  // NaN becomes a number
        if (at < count) Int8Weights::narrow(place(first + at).codes + vec * kLanes, codes);
        sum[2 * vec / kVecs] += Ints(Bits(codes) << Bits(half_of_lane));
      }
      sums[0][at] = format.part == 16 ? sum[0] : sum[0] + sum[1], sums[1][at] = sum[1];
    }

    const Vec stored_scale = format.in_floats ? scale * kRounder : scale;
    for (int part = 0; part < Grouping::kStrip / format.part; part++) {
      const Bits both = Bits(reduce_each(sums[part], add));
      const Ints low = Ints(both << 16) >> 16, high = (Ints(both) - low) >> 16;
      Ints word = -format.bias * (low + high) + (format.in_floats ? Ints(stored_scale) : Ints{});
      if (format.in_halves) word = (-format.bias * low & 0xffff) | Ints(Bits(-format.bias * high) << 16);
      if (format.offsets) word = Ints(__builtin_convertvector(low + high, Vec) * scale);
      for (int at = 0; at < count; at++) place(first + at).scale = stored_scale[at], place(first + at).parts[part].start = word[at];
    }
  }
}

}  // namespace baton::BATON_ISA
