// The arguments of every op, and the table through which one instruction set offers them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "thread_pool.h"

namespace baton {

enum class Type { float32, bfloat16, int8, fp8_e4m3, fp8_e5m2 };

// Weights, keys and values all lie in panels of 16 outputs: [step][output][depth]. A step covers `depth`
// consecutive terms of the sum, which is 2 where pairs are multiplied at once and otherwise 1.
constexpr int kPanel = 16;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// float32 activations. `stride` is a multiple of two panels; what lies beyond `width` is unspecified.
struct Rows {
  float* data = nullptr;
  int width = 0;
  int stride = 0;
  float* operator[](int row) const { return data + size_t(row) * stride; }
};

// A panel of int8 weights is cut into groups of terms. Each has its codes plus 128, 4 to a step, and then a
// float32 scale for each output.
constexpr int kGroupTerms = 64, kGroupBytes = (kGroupTerms + sizeof(float)) * kPanel;

// An even number of zero-padded panels. A gated matrix alternates panels of gate and of up.
struct Matrix {
  const char* data = nullptr;
  Type type = Type::float32;
  int outputs = 0;
  int inputs = 0;
  bool gated = false;
  bool dot_product = false;  // multiply int8 with that instruction, which gives the same bits sooner
  int panels() const { return gated ? 2 * ceil_div(outputs, kPanel) : 2 * ceil_div(outputs, 2 * kPanel); }
  size_t panel_bytes() const { return bytes_of(inputs); }
  size_t bytes_of(int terms) const {
    if (type == Type::int8) return size_t(ceil_div(terms, kGroupTerms)) * kGroupBytes;
    return size_t(type == Type::bfloat16 ? ceil_div(terms, 2) : terms) * 64;
  }
};

struct Norm {
  const float* weight = nullptr;  // none: the norm is skipped
  int width = 0;
  float eps = 0;
};

// A block is [layer][head][slab]. A slab holds 16 tokens: one panel of keys, a panel of values for every 16
// dimensions, and for 8-bit types 16 key scales and 16 value scales.
struct Cache {
  char* data = nullptr;
  Type type = Type::float32;
  Type compute = Type::float32;
  size_t block_stride = 0;
  int blocks = 0;
  int block_size = 0;
  int heads = 0;
  int head_size = 0;

  bool scaled() const { return type != Type::float32 && type != Type::bfloat16; }
  int padded_head() const { return round_up(head_size, kPanel); }
  int key_bytes() const { return kPanel * padded_head() * (scaled() ? 1 : type == Type::bfloat16 ? 2 : 4); }
  int slab_bytes() const { return 2 * key_bytes() + (scaled() ? 2 * kPanel * int(sizeof(float)) : 0); }
  char* slab(const int* table, int layer, int head, int index) const {
    int slabs = block_size / kPanel;
    return data + table[index / slabs] * block_stride +
           size_t((layer * heads + head) * slabs + index % slabs) * slab_bytes();
  }
};

// Consecutive rows of a step that are consecutive tokens of one sequence.
struct Span {
  int row;
  int count;
  int position;
  const int* blocks;
};

struct Linear {
  Rows in;
  Norm norm;
  Matrix matrix;
  const float* bias = nullptr;
  Rows residual;
  Rows out;
  const int* in_rows = nullptr;  // gather
  const int* out_rows = nullptr;  // scatter, for `residual` too
  const float* row_scales = nullptr;
};

struct Experts {
  Rows in;
  Norm norm;
  Rows router_logits;
  const float* selection_bias;
  int chosen;
  std::span<const Matrix> gate_up, down;
  Rows hidden, out;
};

// A row of `qkv` is the heads of q, k and v in turn. A row of `angles` is the cosines, then the sines.
struct CacheWrite {
  Rows qkv, angles, queries;
  Norm query_norm, key_norm;
  int layer;
};

struct Attention {
  Rows queries, out;
  int layer;
  int window;  // 0 for none
};

struct Draw {
  int forced = -1;  // score this token instead of drawing one
  int logprobs = -1;  // alternatives to report; -1 leaves out the token's own too
  float temperature = 0, top_p = 1, min_p = 0;
  int top_k = 0;
  uint64_t key = 0;
  float repetition_penalty = 1;
  std::vector<int> repeated, biased;
  std::vector<float> biases;
  std::string allowed;  // a bit a token, lowest first; empty allows all
};

struct Pick {
  static constexpr int kMostAlternatives = 32;
  int token = -1;  // stays so when a logit is not finite
  float logprob = 0;
  int alternatives = 0;
  int top_tokens[kMostAlternatives];
  float top_logprobs[kMostAlternatives];
};

struct Kernels {
  const char* name;
  bool (*has_dot_product)();
  void (*linear)(ThreadPool&, const Linear&, int rows);
  void (*experts)(ThreadPool&, const Experts&, int rows);
  void (*write_cache)(ThreadPool&, const CacheWrite&, const Cache&, std::span<const Span>, char* row_broken);
  void (*attend)(ThreadPool&, const Attention&, const Cache&, std::span<const Span>);
  void (*sample)(ThreadPool&, Rows logits, std::span<const Draw>, Pick*);
};

// Those that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();

}  // namespace baton
