// A lowered model: a list of ops with their buffers already assigned, which every step replays in order.
#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "core_claims.h"
#include "ops.h"

namespace baton {

using Op = std::variant<Embed, Angles, Linear, AddLora, LayerNorm, Elementwise, NormRope, CacheWrite, Attention, Concat,
                        Conv, Scan, Route, Experts, AllGather, UseRows, Outputs, Pool, Splice, Replaced>;

struct EncoderBounds {
  std::vector<int> ids;  // for each column, what its ids stay below
  int sequences;
  int pool_size;  // the rows that become one output, or 0 for whole sequences
};

// The limits that a step is validated against before any op runs, since the kernels check no bounds.
struct Bounds {
  int rows, outputs, vocabulary, rotations, blocks, block_size;
  std::vector<int> window_columns;
  int state_blocks, adapter_slots;
  EncoderBounds encoder;
  int image_width;  // 0 if the model takes no images
};

struct StepResult {
  std::vector<SampledToken> sampled;
  std::vector<bool> broken;  // for each chunk, whether a key or value was not finite
};

class Program {
 public:
  // A step without outputs runs only the first `ops_for_cache` ops.
  Program(const Kernels& kernels, std::vector<Op> ops, int ops_for_cache, Rows logits, Bounds bounds, int threads);

  // From now on, divides `cores` equally among the workers that hold a claim on them.
  void share_cores(CoreClaims claims, int cores);
  void release_cores();
  bool cores_contended() const;

  std::function<void(int index, int rows)> all_gather;

  // Runs one step. If `sampling` is empty, it leaves the logits in their buffer and samples nothing.
  StepResult run(const std::vector<Chunk>& chunks, const std::vector<SamplingRow>& sampling);
  std::vector<SampledToken> sample(Rows logits, const std::vector<SamplingRow>& sampling);
  // Runs an encoder's step on sequences of these lengths. `ids` is [column][row]. The result stays in its buffer.
  void encode(const std::vector<int64_t>& lengths, const std::vector<int64_t>& ids);

 private:
  struct RowSet {
    int count = 0;
    std::vector<int> slots;  // each row's adapter
    bool has_adapters = false;
    void add(int rows, int slot);
  };

  struct Step {
    std::vector<Span> spans, pooled;
    std::vector<int> ids;  // [column][row]. A language model's one column is its tokens
    std::vector<int> axis_positions;  // [axis][row]. An encoder's are its ids
    std::vector<int> positions, rotations, outputs;
    std::vector<char> broken;
    RowSet token_rows, output_rows;
    bool on_outputs = false;  // see `UseRows`
    int id(int column, int row) const { return ids[size_t(column) * token_rows.count + row]; }
    int axis_position(int axis, int row) const { return axis_positions[size_t(axis) * token_rows.count + row]; }
  };

  void check_blocks(const Chunk& chunk) const;
  void check_images(const Chunk& chunk) const;
  Step prepare_step(const std::vector<Chunk>& chunks) const;
  std::vector<Chunk> encoder_chunks(const std::vector<int64_t>& lengths) const;
  void run_ops(size_t count, Step& step);
  void run_op(const Op& op, Step& step);
  void take_cores();

  const Kernels& kernels;
  const std::vector<Op> ops;
  const size_t ops_for_cache;
  const Rows logits;
  const Bounds bounds;
  ThreadPool pool;
  std::optional<CoreClaims> claims;
  int cores = 0;
};

}  // namespace baton
