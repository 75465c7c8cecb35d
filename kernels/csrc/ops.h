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

enum class Type { float32, bfloat16, int8, fp8_e4m3, fp8_e5m2, grouped };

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

enum class Number { none, int8, uint8, float16, bfloat16, float32 };

constexpr int size_of(Number number) {
  return number == Number::none ? 0 : number <= Number::uint8 ? 1 : number == Number::float32 ? 4 : 2;
}

// Weights that are quantized in groups, as baton_kernels/groups.py defines them. A panel is a run of blocks of 256
// terms, of which the last may be shorter. A block is its strips of 32 terms, and then rows of 16 numbers, one for
// each output: the groups' scales, their offsets, the block's scale and its offset.
//
// A strip is rows of [output][4 bytes]. With 8 bits, each row is one step of 4 terms. Otherwise row `j` has the
// low four bits of steps 2j and 2j + 1, and the rows after those four have each step's other bits, lowest first.
struct Grouping {
  static constexpr int kStrip = 32, kBlock = 256;
  int bits = 0, size = kStrip;
  int lowest = 0, highest = 0;  // of the levels
  uint64_t first_levels = 0, last_levels = 0;  // a table of 16 bytes, unless the levels are consecutive
  Number scales{}, offsets{}, blocks{};  // offsets of uint8 are zero points

  bool has_block_offsets() const { return offsets != Number::none && offsets != Number::uint8; }
  int strip_bytes() const { return kStrip * kPanel * bits / 8; }
  int block_bytes(int strips) const {
    int of_groups = strips * kStrip / size * (size_of(scales) + size_of(offsets));
    return strips * strip_bytes() + (of_groups + (1 + has_block_offsets()) * size_of(blocks)) * kPanel;
  }
};

// An even number of zero-padded panels. A gated matrix alternates panels of gate and of up.
struct Matrix {
  const char* data = nullptr;
  Type type = Type::float32;
  int outputs = 0;
  int inputs = 0;
  bool gated = false;
  bool dot_product = false;  // multiply int8 with that instruction, which gives the same bits sooner
  Grouping grouping;
  int panels() const { return gated ? 2 * ceil_div(outputs, kPanel) : 2 * ceil_div(outputs, 2 * kPanel); }
  size_t panel_bytes() const { return bytes_of(inputs); }
  size_t bytes_of(int terms) const {
    if (type == Type::grouped) {
      int strips = ceil_div(terms, Grouping::kStrip);
      return size_t(strips / 8) * grouping.block_bytes(8) + (strips % 8 ? grouping.block_bytes(strips % 8) : 0);
    }
    if (type == Type::int8) return size_t(ceil_div(terms, kGroupTerms)) * kGroupBytes;
    return size_t(type == Type::bfloat16 ? ceil_div(terms, 2) : terms) * 64;
  }
};

struct Vector {
  const float* data = nullptr;
  int size = 0;
};

// RMSNorm, over each run of `size` values. The weights repeat.
struct Norm {
  Vector weight;
  float eps = 0;
  int size = 0;
};

struct Activation {
  enum class Kind { silu, gelu_tanh, clamped, relu, sigmoid, identity } kind = Kind::silu;
  float alpha = 1, limit = 0;
};

// These two are as in baton_kernels/step.py.
struct Blocks {
  int at;
  std::vector<int> ids;
};

struct Chunk {
  std::vector<int> tokens;
  int position;
  std::vector<int> blocks;
  int rotation;
  int outputs;
  std::vector<Blocks> windows;
  std::vector<int> state;
  std::vector<Blocks> saves;
};

// Consecutive rows of a step that are consecutive tokens of one chunk.
struct Span {
  int row;
  int count;
  int position;
  const Chunk* chunk;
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
  int head_size = 0, value_size = 0;
  int table = 0;  // 0 is a chunk's `blocks`, and the others are its `windows`
  int columns = 1, column = 0;  // the blocks in an entry of that table, and the one that has this layer

  bool scaled() const { return type != Type::float32 && type != Type::bfloat16; }
  int part_bytes(int size) const {
    return kPanel * round_up(size, kPanel) * (scaled() ? 1 : type == Type::bfloat16 ? 2 : 4);
  }
  int key_bytes() const { return part_bytes(head_size); }
  int data_bytes() const { return key_bytes() + part_bytes(value_size); }
  int slab_bytes() const { return data_bytes() + (scaled() ? 2 * kPanel * int(sizeof(float)) : 0); }
  // For a slab that has slid out, and that no query sees, it gives another.
  char* slab(const Chunk& chunk, int head, int index) const {
    const int slabs = block_size / kPanel, entry = index / slabs;
    const Blocks* window = table ? &chunk.windows[table - 1] : nullptr;
    int block = window ? window->ids[(entry > window->at ? entry - window->at : 0) * columns + column] : chunk.blocks[entry];
    return data + block * block_stride + size_t(head * slabs + index % slabs) * slab_bytes();
  }
};

// One layer's recurrent state: pieces of `floats`, which lie one after another in the blocks of a state.
struct State {
  char* data = nullptr;  // of the first block
  size_t block_stride = 0;
  int floats = 0, together = 0;  // pieces in a block
  int first = 0;

  char* piece(const int* blocks, int index) const {
    return data + blocks[(first + index) / together] * block_stride + (first + index) % together * floats * sizeof(float);
  }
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
  Activation activation;  // of a gated matrix; with relu, any other is its own gate
  Rows residual, out;
  const int* in_rows = nullptr;  // gather
  const int* out_rows = nullptr;  // scatter, for `residual` too
  const float* row_scales = nullptr;
};

struct Elementwise {
  enum class Kind { add, mul, mul_by_position, glu, softcap } kind;
  Rows x, y;  // an `x` of one value stands for a row of it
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

struct Concat {
  Rows x, y;
  int heads;
  Rows out;
};

struct Conv {
  Rows in;
  Vector weights, bias;  // [tap][channel]
  bool silu;
  State state;
  Rows out;
};

struct Scan {
  Rows values, queries, keys, steps, betas;
  Vector rates, step_bias, skip;
  bool tiled;
  State state;
  Rows out;
};

// A row of `out` is the chosen experts, as floats, and then their weights.
struct Route {
  Rows logits;
  bool sigmoid;  // or else softmax
  bool normalize;
  Vector selection_bias, scales;
  int groups, top_groups;
  Rows out;
};

// One of the two matmuls of every expert. Between them there is a row for each row's each choice.
struct Experts {
  Rows route;
  std::vector<Linear> linears;
  bool down;  // then each adds to its `out`, which starts as `onto`
  Rows onto;
};

// Has the program's owner exchange a value with the other ranks.
struct AllGather {
  int index;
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

// Finds the `Groups` of baton_kernels/groups.py for a matrix, with int8 scales and bfloat16 block scales.
struct Search {
  const float *values, *importance;  // [row][input], and how much the error at each input counts
  int rows, inputs;  // the inputs are whole groups of 32
  const int* levels;  // ascending, within 32 of zero
  int count;
  uint8_t* codes;
  float *scales, *block_scales;
};

struct Kernels {
  const char* name;
  bool (*has_dot_product)();
  void (*look_up)(const Matrix&, int token, float* out);
  void (*linear)(ThreadPool&, const Linear&, int rows);
  void (*elementwise)(ThreadPool&, const Elementwise&, const int* positions, int rows);
  void (*norm_rope)(ThreadPool&, const NormRope&, int rows);
  void (*write_cache)(ThreadPool&, const CacheWrite&, std::span<const Span>, char* row_broken);
  void (*attend)(ThreadPool&, const Attention&, std::span<const Span>);
  void (*conv)(ThreadPool&, const Conv&, std::span<const Span>);
  void (*scan)(ThreadPool&, const Scan&, std::span<const Span>);
  void (*route)(ThreadPool&, const Route&, int rows);
  void (*experts)(ThreadPool&, const Experts&, int rows);
  void (*sample)(ThreadPool&, Rows logits, std::span<const Draw>, Pick*);
  void (*search)(const Search&);
};

// Those that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();
const Kernels& kernels_named(const std::string& name);

}  // namespace baton
