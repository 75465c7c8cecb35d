// The arguments of every op, and the table through which one instruction set offers them.
// baton_kernels/ops.py says what each computes. An argument without data is left out.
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
// consecutive terms of the sum, which is 1 for float32, 4 for int8 weights and otherwise 2.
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

struct Vector {
  const float* data = nullptr;
  int size = 0;
};

// RMSNorm, over each run of `weight.size` values.
struct Norm {
  Vector weight;
  float eps = 0;
};

struct Activation {
  enum class Kind { silu, gelu_tanh, clamped } kind = Kind::silu;
  float alpha = 1, limit = 0;
};

// One layer of the cache, whose part of a block is [head][slab]. A slab holds 16 tokens: one panel of keys, a
// panel of values for every 16 dimensions, and for 8-bit types 16 key scales and 16 value scales.
struct Cache {
  char* data = nullptr;  // in the first block
  size_t block_stride = 0;
  Type type = Type::float32;
  Type compute = Type::float32;
  int block_size = 0;
  int heads = 0;
  int head_size = 0;

  bool scaled() const { return type != Type::float32 && type != Type::bfloat16; }
  int padded_head() const { return round_up(head_size, kPanel); }
  int key_bytes() const { return kPanel * padded_head() * (scaled() ? 1 : type == Type::bfloat16 ? 2 : 4); }
  int slab_bytes() const { return 2 * key_bytes() + (scaled() ? 2 * kPanel * int(sizeof(float)) : 0); }
  char* slab(const int* table, int head, int index) const {
    int slabs = block_size / kPanel;
    return data + table[index / slabs] * block_stride + size_t(head * slabs + index % slabs) * slab_bytes();
  }
};

// Consecutive rows of a step that are consecutive tokens of one sequence.
struct Span {
  int row;
  int count;
  int position;
  const int* blocks;
};

struct Embed {
  Matrix table;
  Rows out;
};

struct Rotation {
  std::vector<float> frequencies;
  float factor;
};

// A row of `out` is the cosines of the token's angles, then the sines.
struct Angles {
  std::vector<Rotation> rotations;  // one for each regime
  Rows out;
};

struct Linear {
  Rows in;
  Norm norm;
  Matrix matrix;
  Vector bias, up_bias;
  Activation activation;  // of a gated matrix
  Rows residual, out;
  const int* in_rows = nullptr;  // gather
  const int* out_rows = nullptr;  // scatter, for `residual` too
  const float* row_scales = nullptr;
};

struct Elementwise {
  enum class Kind { add, mul, mul_by_position, glu, softcap } kind;
  Rows x, y;
  float constant;  // the factor, beta or cap
  int period;
  Activation activation;
  Rows out;
};

// A norm, then rope on each head, then a Hadamard transform of each head. Any of them may be left out.
struct Heads {
  Rows in;
  Norm norm;
  Rows angles;
  int head_size;
  bool spread;
};

struct NormRope {
  Heads heads;
  Rows out;
};

struct CacheWrite {
  Heads keys;
  Rows values;
  Cache cache;
};

struct Attention {
  Rows queries;
  Cache cache;
  float divisor;  // of the scores
  int window;  // 0 for none
  Vector sinks;
  Rows out;
};

// A row of `out` is the chosen experts, as floats, and then their weights.
struct Route {
  Rows logits;
  bool sigmoid;  // or else softmax
  bool normalize;
  Vector selection_bias, scales;
  Rows out;
};

struct Experts {
  Rows route, onto;
  std::vector<Linear> gate_up, down;  // each `down` adds to `out`
  Rows out;
};

// Gathers the rows that get logits. Later ops have only those.
struct Outputs {
  Rows in, out;
};

// As in baton_kernels/step.py, with -1 for None.
struct Draw {
  int forced, logprobs;
  std::vector<int> repeated;
  float repetition_penalty;
  std::vector<int> biased;
  std::vector<float> biases;
  std::string allowed;
  float temperature, min_p;
  int top_k;
  float top_p;
  uint64_t key;
  bool processed, normalized;
};

struct Alternative {
  int token;
  float logprob;
};

struct Pick {
  int token = -1;  // stays so when a logit is not finite
  float logprob = 0;
  int rank = 0;
  std::vector<Alternative> top;  // the caller gives it its size
};

struct Kernels {
  const char* name;
  bool (*has_dot_product)();
  void (*linear)(ThreadPool&, const Linear&, int rows);
  void (*elementwise)(ThreadPool&, const Elementwise&, const int* positions, int rows);
  void (*norm_rope)(ThreadPool&, const NormRope&, int rows);
  void (*write_cache)(ThreadPool&, const CacheWrite&, std::span<const Span>, char* row_broken);
  void (*attend)(ThreadPool&, const Attention&, std::span<const Span>);
  void (*route)(ThreadPool&, const Route&, int rows);
  void (*experts)(ThreadPool&, const Experts&, int rows);
  void (*sample)(ThreadPool&, Rows logits, std::span<const Draw>, Pick*);
};

// Those that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();
const Kernels& kernels_named(const std::string& name);

}  // namespace baton
