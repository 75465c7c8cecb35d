// A model's ops, each with its memory, which a step runs in order.
#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "core_claims.h"
#include "ops.h"

namespace baton {

using Op = std::variant<Embed, Angles, Linear, Elementwise, NormRope, CacheWrite, Attention, Concat, Conv, Scan, Route,
                        Experts, AllGather, Outputs>;

// What a step is checked against before any op runs.
struct Bounds {
  int rows, outputs, vocabulary, rotations, blocks, block_size;
  std::vector<int> window_columns;
  int state_blocks;
};

struct StepResult {
  std::vector<Pick> picks;
  std::vector<bool> broken;  // for each chunk, whether a key or value was not finite
};

class Program {
 public:
  // A step without outputs runs only the first `ops_for_cache` ops.
  Program(const Kernels& kernels, std::vector<Op> ops, int ops_for_cache, Rows logits, Bounds bounds, int threads);

  // Leaves `cores` divided equally among the busy workers.
  void share_cores(CoreClaims claims, int cores);
  void release_cores();
  bool cores_contended() const;

  std::function<void(int index, int rows)> all_gather;

  // Without `draws` the logits are computed and left in their buffer.
  StepResult run(const std::vector<Chunk>& chunks, const std::vector<Draw>& draws);
  std::vector<Pick> sample(Rows logits, const std::vector<Draw>& draws);

  // Seconds spent so far in each op, and last in sampling.
  const std::vector<double>& profile() const { return seconds; }

 private:
  struct Step {
    std::vector<Span> spans;
    std::vector<int> tokens, positions, rotations, outputs;
    std::vector<char> broken;
    int rows = 0;  // that the next op works on
  };

  void check_blocks(const Chunk& chunk) const;
  Step lay_out(const std::vector<Chunk>& chunks) const;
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
  std::vector<double> seconds = std::vector<double>(ops.size() + 1);
};

}  // namespace baton
