// A model's ops, recorded once and replayed for every step.
#pragma once

#include <functional>
#include <optional>

#include "core_claims.h"
#include "ops.h"

namespace baton {

// Tokens of one sequence that a step computes. The last `outputs` of them get logits.
struct Chunk {
  std::vector<int> tokens;
  int position;
  std::vector<int> blocks;
  int rotation;
  int outputs;
};

struct Rotation {
  std::vector<float> frequencies;
  float factor;
};

struct StepResult {
  std::vector<Pick> picks;
  std::vector<bool> broken;  // for each chunk, whether a key or value was not finite
};

class Program {
 public:
  Program(const Kernels& kernels, const Cache& cache, int most_rows, int most_outputs, int threads);

  // Leaves `cores` divided equally among the busy workers.
  void share_cores(CoreClaims claims, int cores);
  void release_cores();
  bool cores_contended() const;

  void add_embedding(const Matrix& table, Rows out);
  void add_angles(std::vector<Rotation> rotations, Rows out);
  void add_linear(const Linear& op);
  void add_experts(Experts op, std::vector<Matrix> gate_up, std::vector<Matrix> down);
  void add_cache_write(const CacheWrite& op);
  void add_attention(const Attention& op);
  void add_logits(Linear op);

  // Without `draws` the logits are computed and left in their buffer.
  StepResult run(const std::vector<Chunk>& chunks, const std::vector<Draw>& draws);
  std::vector<Pick> sample(Rows logits, const std::vector<Draw>& draws);

  // Seconds spent in each kind of op so far.
  std::vector<std::pair<const char*, double>> profile() const;

 private:
  struct Step {
    std::vector<Span> spans;
    std::vector<int> tokens, positions, rotations, outputs;
    std::vector<char> broken;
    int rows() const { return int(tokens.size()); }
  };
  struct Op {
    const char* kind;
    std::function<void(Step&)> run;
    double seconds = 0;
  };

  Step lay_out(const std::vector<Chunk>& chunks) const;
  void take_cores();

  const Kernels& kernels;
  Cache cache;
  int most_rows, most_outputs;
  ThreadPool pool;
  std::optional<CoreClaims> claims;
  int cores = 0;
  std::vector<Op> ops;
  size_t ops_for_cache = 0;  // a step that wants no logits ends with the last cache write
  int vocabulary = 0, rotation_count = 1;
  Rows logits;
  double sampling_seconds = 0;
};

}  // namespace baton
