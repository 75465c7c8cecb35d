// A lowered model: a list of ops with their buffers already assigned, which every step replays in order.
#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "core_claims.h"
#include "ops.h"

namespace baton {

using Op = std::variant<Embed, Angles, Linear, Elementwise, NormRope, CacheWrite, Attention, Concat, Conv, Scan, Route,
                        Experts, AllGather, Outputs>;

// The limits that a step is validated against before any op runs, since the kernels check no bounds.
struct Bounds {
  int rows, outputs, vocabulary, rotations, blocks, block_size;
  std::vector<int> window_columns;
  int state_blocks;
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

 private:
  struct Step {
    std::vector<Span> spans;
    std::vector<int> tokens, positions, rotations, outputs;
    std::vector<char> broken;
    int rows = 0;  // one for each token, and after `Outputs` one for each output
  };

  void check_blocks(const Chunk& chunk) const;
  Step prepare_step(const std::vector<Chunk>& chunks) const;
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
