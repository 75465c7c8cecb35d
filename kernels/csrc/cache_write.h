// Writes keys and values to the paged KV cache (layout in ops.h, `Cache`). An 8-bit cache has a scale for each token
// and head, taken from that vector alone. A task writes one slab, so no two threads share one.
//
// A slab is cleared when its first token is written. Attention relies on that: it reads whole slabs, and what
// an earlier owner left there could otherwise reach a sum as 0 * NaN.
#pragma once

#include "formats.h"
#include "norm_rope.h"

namespace baton::BATON_ISA {

// Rounds to the nearest code, ties to even. `value` is already within the type's range.
template <Type T>
BATON_INLINE Bits byte_codes(Vec value) {
  if (T == Type::int8) return Bits(value + kRounder);
  constexpr int kMantissa = kMantissaBits<T>, kBias = kExponentBias<T>, kDropped = 23 - kMantissa;
  Vec size = abs(value);
  Bits rounded = (Bits(size) + ((1 << (kDropped - 1)) - 1) + (Bits(size) >> kDropped & 1)) >> kDropped;
  Bits normal = rounded - ((127 - kBias) << kMantissa);
  Bits subnormal = Bits(size * float(1 << (kBias - 1 + kMantissa)) + kRounder);
  return ((size < 1.f / (1 << (kBias - 1)) ? subnormal : normal) & 0x7f) | (Bits(value) >> 24 & 0x80);
}

// Quantizes one head of one token in place, leaving a code in the low bits of each float. Returns the scale.
template <Type T>
float quantize(float* x, int width) {
  constexpr float kLargest = T == Type::int8 ? 127 : T == Type::fp8_e4m3 ? 448 : 57344;
  Vec peak{};
  for (int at = 0; at < width; at += kLanes) peak = max(peak, abs(load(x + at)));
  float scale = std::max(lane_max(peak) / kLargest, 1e-30f);  // never zero, so a zero scale reveals corrupt KV
  for (int at = 0; at < width; at += kLanes) {
    store(x + at, byte_codes<T>(min(max(load(x + at) / scale, splat(-kLargest)), splat(kLargest))));
  }
  return scale;
}

inline float encode(Type type, float* x, int width) {
  if (type == Type::int8) return quantize<Type::int8>(x, width);
  if (type == Type::fp8_e4m3) return quantize<Type::fp8_e4m3>(x, width);
  if (type == Type::fp8_e5m2) return quantize<Type::fp8_e5m2>(x, width);
  for (int at = 0; type == Type::bfloat16 && at < width; at += kLanes) {
    store(x + at, Bits(round_to_bfloat16(load(x + at))) >> 16);
  }
  return 1;
}

// Returns whether every value is finite and small enough to stay finite as bfloat16.
inline bool storable(const float* x, int width) {
  Vec probe{};
  for (int at = 0; at < width; at += kLanes) probe += load_first(x + at, width - at) * 2.f * 0.f;
  return lane_sum(probe) == 0;
}

template <class Format>
void write_token(const Cache& cache, char* slab, int slot, const float* key, const float* value, float* codes) {
  constexpr int kDepth = Format::kDepth, kBytes = Format::kBytes;
  float* scales = reinterpret_cast<float*>(slab + cache.data_bytes());
  // Leaves a code in the low bits of each of `codes`, and returns their padded count.
  auto encode_head = [&](const float* x, int size, int scale_at) __attribute__((always_inline)) {
    const int width = round_up(size, kPanel);
    for (int at = 0; at < width; at += kLanes) store(codes + at, load_first(x + at, size - at));
    float scale = encode(cache.type, codes, width);
    if (kBytes == 1) scales[scale_at] = scale;
    if constexpr (kIsInteger<Format>) {  // stored with a bias, as int8 weights are
      for (int at = 0; at < width; at += kLanes) store(codes + at, load<Bits>(codes + at) ^ 0x80);
    }
    return width;
  };
  if (slot == 0) std::memset(slab, 0, cache.slab_bytes());

  // A key is one output of its panel, so it has a few terms in each step.
  constexpr int kCell = kDepth * kBytes;
  constexpr uint32_t kCode = ~0u >> (32 - 8 * kBytes);
  char* cell = slab + slot * kCell;
  for (int at = 0, width = encode_head(key, cache.head_size, slot); at < width; at += kPanel) {
    BATON_UNROLL for (int step = 0; step < kPanel / kDepth; step++, cell += kPanel * kCell) {
      uint32_t word = 0;
      BATON_UNROLL for (int term = 0; term < kDepth; term++) {
        word |= (load<uint32_t>(codes + at + step * kDepth + term) & kCode) << 8 * kBytes * term;
      }
      std::memcpy(cell, &word, kCell);
    }
  }

  // A value is one term of one step, in a panel for every 16 dimensions.
  char* step = slab + cache.key_bytes() + slot / kDepth * kPanel * kCell;
  const int term = slot % kDepth;
  for (int at = 0, width = encode_head(value, cache.value_size, kPanel + slot); at < width; at += kLanes) {
    cell = step + at / kPanel * kPanel * kPanel * kBytes + at % kPanel * kCell;
    if constexpr (kCell == sizeof(uint32_t)) {
      const int shift = 8 * kBytes * term;
      store(cell, (load<Bits>(cell) & ~(kCode << shift)) | (load<Bits>(codes + at) & kCode) << shift);
    } else {
      BATON_UNROLL for (int lane = 0; lane < kLanes; lane++) std::memcpy(cell + lane * kCell + term * kBytes, codes + at + lane, kBytes);
    }
  }
}

inline void write_cache(ThreadPool& pool, const CacheWrite& op, std::span<const Span> spans, char* row_broken) {
  std::vector<IsaLocal<Span>> runs;
  for (const Span& span : spans) {
    for (int done = 0, count; done < span.count; done += count) {
      count = std::min(span.count - done, kPanel - (span.position + done) % kPanel);
      runs.push_back({{span.row + done, count, span.position + done, span.chunk}});
    }
  }
  const Cache& cache = op.cache;
  const int key_width = cache.heads * cache.head_size;
  const int max_codes = round_up(std::max(cache.head_size, cache.value_size), kPanel);

  pool.run(int(runs.size()), (key_width + max_codes) * sizeof(float), [&](int task, Scratch& scratch) {
    const Span& part = runs[task].value;
    float *codes = reinterpret_cast<float*>(scratch.data), *keys = codes + max_codes;
    for (int row = part.row, position = part.position; row < part.row + part.count; row++, position++) {
      const float* values = op.values[row];
      prepare_heads(op.keys, row, keys);
      if (!storable(keys, key_width) || !storable(values, op.values.width)) row_broken[row] = 1;
      with_format(cache, false, [&]<class Format>(const Format&) {
        for (int head = 0; head < cache.heads; head++) {
          const float *key = keys + head * cache.head_size, *value = values + head * cache.value_size;
          write_token<Format>(cache, cache.slab(*part.chunk, head, position / kPanel), position % kPanel, key, value, codes);
        }
      });
    }
  });
}

}  // namespace baton::BATON_ISA
