// The argument struct of every op, the memory layouts of weights and KV, and each instruction set's kernel table.
// baton_kernels/ops.py defines what each op computes. An optional argument is absent when its `data` is null.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "thread_pool.h"

namespace baton {

enum class Type { float32, bfloat16, int8, fp8_e4m3, fp8_e5m2, grouped };

// Weights, keys and values are all packed in GEMM panels of 16 outputs, laid out as [step][output][depth]. A step is
// `depth` consecutive terms of the dot product: 1 for float32, 4 where the products are integers and otherwise 2.
constexpr int kPanel = 16;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// A matrix of float32 activations. `stride` is a multiple of two panels, and values beyond `width` are unspecified.
struct Rows {
  float* data = nullptr;
  int width = 0;
  int stride = 0;
  float* operator[](int row) const { return data + size_t(row) * stride; }
};

// A panel of int8 weights is a run of groups of 64 terms. A group holds its codes, each biased by 128, and then a
// float32 scale for each output.
constexpr int kGroupTerms = 64, kGroupBytes = (kGroupTerms + sizeof(float)) * kPanel;

// The storage type of a group-quantized matrix's scales or offsets.
enum class Number { none, uint4, int8, uint8, float16, bfloat16, float32 };

// The bytes in a row of numbers, which has one for each output of a panel.
constexpr int row_bytes(Number number) {
  if (number <= Number::uint4) return number == Number::none ? 0 : kPanel / 2;
  return kPanel * (number <= Number::uint8 ? 1 : number == Number::float32 ? 4 : 2);
}

// The layout of group-quantized weights, whose values baton_kernels/groups.py defines. A panel is a run of blocks of
// 256 terms, of which the last may be shorter. A block holds its codes in strips of 32 terms, followed by rows of 16
// numbers, one for each output: the group scales, the group offsets, the block scale and the block offset. Two rows of
// uint4 share 16 bytes, the first in the low nibbles.
//
// A strip is 8 steps of 4 terms, stored as one row of [output][4 bytes] for each bit of a code. From its lowest bit up,
// a byte of row `j` holds:
//   8-bit codes   step j
//   4 to 6 bits   if j < 4, the low nibbles of steps 2j and 2j + 1; later rows have every step's high bits, in order
//   3 bits        steps 2j and 2j + 1, and then two bits: the low two of step 6, those of step 7, or the top one of each
//   2 bits        steps 4j to 4j + 3
struct Grouping {
  static constexpr int kStrip = 32, kBlock = 256;
  int bits = 0, size = kStrip;
  int lowest = 0, highest = 0;  // of the levels
  uint64_t first_levels = 0, last_levels = 0;  // a lookup table of up to 16 bytes; zero if the levels are consecutive
  Number scales{}, offsets{}, blocks{};  // offsets of uint8 are zero points

  bool has_integer_scales() const { return scales == Number::int8 || scales == Number::uint4; }
  bool has_block_offsets() const { return offsets != Number::none && offsets != Number::uint8; }
  int strip_bytes() const { return kStrip * kPanel * bits / 8; }
  int block_bytes(int strips) const {
    int group_bytes = strips * kStrip / size * (row_bytes(scales) + row_bytes(offsets));
    return strips * strip_bytes() + group_bytes + (1 + has_block_offsets()) * row_bytes(blocks);
  }
};

// Packed weights: an even number of zero-padded panels. A gated matrix interleaves gate panels and up panels.
struct Matrix {
  const char* data = nullptr;
  Type type = Type::float32;
  int outputs = 0;
  int inputs = 0;
  bool gated = false;
  bool dot_product = false;  // use the int8 dot-product instruction (VNNI, SDOT): faster, with the same bits
  Grouping grouping;
  bool matrix_unit = false;  // use AMX or i8mm too, likewise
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

// RMSNorm over each run of `size` values. The weights repeat along the row.
struct Norm {
  Vector weight;
  float eps = 0;
  int size = 0;
};

struct Activation {
  enum class Kind { silu, gelu, gelu_tanh, clamped, relu, sigmoid, identity } kind = Kind::silu;
  float alpha = 1, limit = 0;
};

// BlocksAt, ImageRows and Chunk mirror the types in baton_kernels/step.py.
struct BlocksAt {
  int at;
  std::vector<int> ids;
};

struct ImageRows {
  int at, count;
  std::vector<float> values;  // [row][width]
};

constexpr int kRopeAxes = 3;

struct Chunk {
  std::vector<int> tokens;
  int position;
  std::vector<int> blocks;
  int rotation;
  int outputs;
  std::vector<BlocksAt> windows;
  std::vector<int> state;
  std::vector<BlocksAt> saves;
  int adapter;
  std::vector<ImageRows> images;
  int rope_shift;
  std::vector<int> rope_positions;  // [axis][token], or empty
};

// A range of a step's rows that holds consecutive tokens of one chunk.
struct Span {
  int row;
  int count;
  int position;
  const Chunk* chunk;
};

// One layer of the paged KV cache. Its part of a block is [head][slab]. A slab holds 16 tokens: one panel of keys, a
// panel of values for every 16 dimensions, and for 8-bit types 16 key scales and 16 value scales.
struct Cache {
  char* data = nullptr;  // this layer's part of block 0
  size_t block_stride = 0;
  Type type = Type::float32;
  Type compute = Type::float32;
  int block_size = 0;
  int heads = 0;
  int head_size = 0, value_size = 0;
  int table = 0;  // the block table: 0 is a chunk's `blocks`, and `n` is its `windows[n - 1]`
  int columns = 1, column = 0;  // the number of blocks in a table entry, and which of them holds this layer

  bool scaled() const { return type != Type::float32 && type != Type::bfloat16; }
  int part_bytes(int size) const {
    return kPanel * round_up(size, kPanel) * (scaled() ? 1 : type == Type::bfloat16 ? 2 : 4);
  }
  int key_bytes() const { return part_bytes(head_size); }
  int data_bytes() const { return key_bytes() + part_bytes(value_size); }
  int slab_bytes() const { return data_bytes() + (scaled() ? 2 * kPanel * int(sizeof(float)) : 0); }
  // A slab that has left the sliding window has no block. Its keys are all masked, so a live slab stands in for it.
  char* slab(const Chunk& chunk, int head, int index) const {
    const int slabs = block_size / kPanel, entry = index / slabs;
    const BlocksAt* window = table ? &chunk.windows[table - 1] : nullptr;
    int block = window ? window->ids[(entry > window->at ? entry - window->at : 0) * columns + column] : chunk.blocks[entry];
    return data + block * block_stride + size_t(head * slabs + index % slabs) * slab_bytes();
  }
};

// One layer's recurrent state: equal pieces, stored consecutively across the blocks of the state table's entry.
struct State {
  char* data = nullptr;  // block 0
  size_t block_stride = 0;
  int floats = 0, per_block = 0;  // floats in a piece, and pieces in a block
  int first = 0;  // the index of this layer's first piece

  char* piece(const int* blocks, int index) const {
    const int at = first + index;
    return data + blocks[at / per_block] * block_stride + at % per_block * floats * sizeof(float);
  }
};

struct Embed {
  Matrix table;
  int column;  // of the step's ids
  Rows out;
};

// Overwrites the rows of `out` for which the step brings an image's embeddings.
struct Splice {
  Rows out;
};

struct Rotation {
  std::vector<float> frequencies;
  float factor;
};

// Computes RoPE's factors once for all layers. A row of `out` holds a token's cosines, then its sines.
struct Angles {
  std::vector<Rotation> rotations;  // one for each regime
  std::vector<int> axes;  // if not empty, the axis that each pair takes its position from
  Rows out;
};

// One op's part of each adapter's slot. Slots count from 1.
struct AdapterParts {
  const char* data = nullptr;
  size_t stride = 0;
  const char* operator[](int slot) const { return data + (slot - 1) * stride; }
};

// The LoRA matrices of a `Matrix`. A gated one has the gate's A above the up projection's, and B's panels interleaved.
//
// A part begins with a `Product` for A, and one for each panel of B. The panels of both follow. A panel of B leaves out its
// leading and trailing columns of zeros, so a block-diagonal B costs only its blocks.
struct Lora {
  struct Product {
    int offset;  // of its panels, in bytes from the start of the part
    int first, rank;  // the range of A's rows that it covers. `first` is even, and a `rank` of 0 adds nothing
  };

  AdapterParts parts;
  Type type = Type::float32;
  int rank = 0;  // the largest
};

struct Linear {
  Rows in;
  Norm norm;
  Matrix matrix;
  Vector bias, up_bias;
  Activation activation;  // combines gate and up. On an ungated matrix, up is 1
  bool gate_is_up;  // or else up is the gate again, as in squared ReLU
  Rows residual, out;
  Lora lora;  // is added after the bias
  const int* slots = nullptr;  // each row's adapter, if any row has one
  const int* in_rows = nullptr;  // if set, row `r` reads `in[in_rows[r]]`
  const int* out_rows = nullptr;  // likewise for `out` and `residual`
  const float* row_scales = nullptr;
};

// Adds each row's own LoRA adapter to `out`, in place, where no `Linear` does that.
struct AddLora {
  Lora lora;
  Rows in, out;
};

// The ops for which an adapter brings some rows of a weight. A part holds their count as an int, and then their ascending
// ids. The rows follow at `rows_offset`, packed as a `Matrix`, or for a scale as plain floats.
struct Replaced {
  enum class Kind { embeddings, logits, scale } kind;
  AdapterParts parts;
  int rows_offset;
  Type type;
  Vector weight;  // the model's own scale
  Rows in, own_logits, out;  // embeddings and logits change `out` in place
};

struct LayerNorm {
  Rows in;
  Vector weight, bias;
  float eps;
  Rows out;
};

struct Elementwise {
  enum class Kind { add, mul, mul_by_position, glu, activate, softcap, clamp } kind;
  Rows x, y;  // an `x` of width 1 is broadcast
  float constant;  // the factor, beta, cap or lower bound
  float upper_bound;
  int period;
  Activation activation;
  Rows out;
};

// Prepares queries or keys: RMSNorm, then RoPE, then a Hadamard transform of each head. Each stage is optional.
struct Heads {
  Rows in;
  Norm norm;
  Rows angles;
  int head_size;
  bool hadamard;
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
  float divisor;  // scores are divided by this
  int window;  // 0 for none
  Vector sinks;
  Rows out;
  bool dot_product;  // as in `Matrix`
  bool causal;  // or else a query also sees the later keys of its chunk, which is then a whole sequence
  // For each query head, the bias of every distance from -reach to reach, with each end repeated for one more panel.
  Rows distance_bias;
  bool sees_whole_images;  // if so, a causal query in a run of image rows also sees that run's later keys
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

// MoE routing. A row of `out` holds the ids of the top-k experts, as floats, and then their weights.
struct Route {
  Rows logits;
  bool sigmoid;  // or else softmax
  bool normalize;
  Vector selection_bias, scales;
  int groups, top_groups;
  Rows out;
};

// The gate/up or the down projection of all experts. The hidden values between the two have `top_k` rows a token.
struct Experts {
  Rows route;
  std::vector<Linear> linears;
  bool down;  // if so, every expert accumulates into `out`, which starts as `onto` or zero
  Rows onto;
};

// Calls `Program::all_gather`, so that Python exchanges a value with the other tensor-parallel ranks.
struct AllGather {
  int index;
};

// Says whether the ops that follow have a row for each of the step's outputs, or for each of its tokens.
struct UseRows {
  bool outputs;
};

// Gathers the rows that need logits.
struct Outputs {
  Rows in, out;
};

// Turns each sequence of an encoder's step, or each run of rows, into one output row.
struct Pool {
  enum class Kind { first, last, mean, max, concat } kind;
  Rows in, out;
};

// Mirrors the type in baton_kernels/step.py, with -1 for None.
struct SamplingRow {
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

struct SampledToken {
  int token = -1;  // stays -1 if any logit is not finite
  float logprob = 0;
  int rank = 0;
  std::vector<Alternative> top;  // sized by the caller
};

// Quantizes a matrix into the `Groups` of baton_kernels/groups.py, with int8 scales and bfloat16 block scales.
struct Search {
  const float *values, *importance;  // [row][input], and the weight of each input's squared error
  int rows, inputs;  // `inputs` is a multiple of 32
  const int* levels;  // ascending, within 32 of zero
  int count;
  uint8_t* codes;
  float *scales, *block_scales;
};

struct Kernels {
  const char* name;
  bool (*has_dot_product)();
  bool has_matrix_unit;
  void (*look_up)(const Matrix&, int token, float* out);
  void (*linear)(ThreadPool&, const Linear&, int rows);
  void (*add_lora)(ThreadPool&, const AddLora&, const int* slots, int rows);
  void (*layer_norm)(ThreadPool&, const LayerNorm&, int rows);
  void (*elementwise)(ThreadPool&, const Elementwise&, const int* positions, int rows);
  void (*norm_rope)(ThreadPool&, const NormRope&, int rows);
  void (*write_cache)(ThreadPool&, const CacheWrite&, std::span<const Span>, char* row_broken);
  void (*attend)(ThreadPool&, const Attention&, std::span<const Span>);
  void (*conv)(ThreadPool&, const Conv&, std::span<const Span>);
  void (*scan)(ThreadPool&, const Scan&, std::span<const Span>);
  void (*route)(ThreadPool&, const Route&, int rows);
  void (*experts)(ThreadPool&, const Experts&, const int* slots, int rows);
  void (*pool_spans)(ThreadPool&, const Pool&, std::span<const Span>);
  void (*sample)(ThreadPool&, Rows logits, std::span<const SamplingRow>, SampledToken*);
  void (*search)(const Search&);
};

// Returns the kernel tables that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();
const Kernels& kernels_named(const std::string& name);

}  // namespace baton
