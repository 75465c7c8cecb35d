#include "program.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <stdexcept>

namespace baton {
namespace {

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

bool all_below(const std::vector<int>& values, int limit) {
  return std::all_of(values.begin(), values.end(), [&](int value) { return value >= 0 && value < limit; });
}

template <class Work>
double timed(Work work) {
  auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Reads from the packed matrix, so that tied embeddings are held once.
void look_up(const Matrix& table, int token, float* out) {
  auto words = reinterpret_cast<const uint32_t*>(table.data + token / kPanel * table.panel_bytes()) + token % kPanel;
  for (int at = 0; at < table.inputs; at++) {
    uint32_t bits = table.type == Type::float32 ? words[at * kPanel] : words[at / 2 * kPanel] >> at % 2 * 16 << 16;
    out[at] = std::bit_cast<float>(bits);
  }
}

}  // namespace

Program::Program(const Kernels& kernels, const Cache& cache, int most_rows, int most_outputs, int threads)
    : kernels(kernels), cache(cache), most_rows(most_rows), most_outputs(most_outputs), pool(threads) {}

void Program::share_cores(CoreClaims shared, int count) {
  claims.emplace(shared);
  cores = count;
}

void Program::release_cores() {
  if (claims) claims->release();
  pool.set_width(1);
}

bool Program::cores_contended() const { return claims && claims->rivals() > 0; }

void Program::take_cores() {
  int rivals = claims ? (claims->renew(), claims->rivals()) : 0;
  pool.set_width(rivals ? cores / (rivals + 1) : pool.threads());
}

void Program::add_embedding(const Matrix& table, Rows out) {
  vocabulary = table.outputs;
  ops.push_back({"embedding", [=, this](Step& step) {
                   pool.run(step.rows(), 0, [&](int row, Scratch&) { look_up(table, step.tokens[row], out[row]); });
                 }});
}

// The angle is a float32 product, as in transformers. Its cosine and sine are rounded from float64.
void Program::add_angles(std::vector<Rotation> rotations, Rows out) {
  rotation_count = int(rotations.size());
  ops.push_back({"angles", [=, this](Step& step) {
                   pool.run(step.rows(), 0, [&](int row, Scratch&) {
                     const auto& [frequencies, factor] = rotations[step.rotations[row]];
                     for (size_t pair = 0; pair < frequencies.size(); pair++) {
                       double angle = float(step.positions[row]) * frequencies[pair];
                       out[row][pair] = float(std::cos(angle)) * factor;
                       out[row][frequencies.size() + pair] = float(std::sin(angle)) * factor;
                     }
                   });
                 }});
}

void Program::add_linear(const Linear& op) {
  ops.push_back({"linear", [=, this](Step& step) { kernels.linear(pool, op, step.rows()); }});
}

void Program::add_experts(Experts op, std::vector<Matrix> gate_up, std::vector<Matrix> down) {
  ops.push_back({"experts", [=, this](Step& step) mutable {
                   op.gate_up = gate_up, op.down = down;
                   kernels.experts(pool, op, step.rows());
                 }});
}

void Program::add_cache_write(const CacheWrite& op) {
  ops.push_back(
      {"cache_write", [=, this](Step& step) { kernels.write_cache(pool, op, cache, step.spans, step.broken.data()); }});
  ops_for_cache = ops.size();
}

void Program::add_attention(const Attention& op) {
  ops.push_back({"attention", [=, this](Step& step) { kernels.attend(pool, op, cache, step.spans); }});
}

void Program::add_logits(Linear op) {
  logits = op.out;
  ops.push_back({"logits", [=, this](Step& step) mutable {
                   op.in_rows = step.outputs.data();
                   kernels.linear(pool, op, int(step.outputs.size()));
                 }});
}

Program::Step Program::lay_out(const std::vector<Chunk>& chunks) const {
  Step step;
  for (const Chunk& chunk : chunks) {
    int count = int(chunk.tokens.size());
    require(count > 0 && chunk.position >= 0, "a chunk needs tokens and a position");
    require(chunk.outputs >= 0 && chunk.outputs <= count, "a chunk has more outputs than tokens");
    require(chunk.rotation >= 0 && chunk.rotation < rotation_count, "no such rotation");
    require(all_below(chunk.tokens, vocabulary), "a token is outside the vocabulary");
    require(all_below(chunk.blocks, cache.blocks), "a block is outside the pool");
    require(chunk.blocks.size() * cache.block_size >= size_t(chunk.position) + count, "a chunk lacks blocks");
    step.spans.push_back({step.rows(), count, chunk.position, chunk.blocks.data()});
    for (int at = 0; at < count; at++) {
      if (at >= count - chunk.outputs) step.outputs.push_back(step.rows());
      step.tokens.push_back(chunk.tokens[at]);
      step.positions.push_back(chunk.position + at);
      step.rotations.push_back(chunk.rotation);
    }
  }
  require(step.rows() <= most_rows && int(step.outputs.size()) <= most_outputs, "the step is too large");
  step.broken.resize(step.rows());
  return step;
}

StepResult Program::run(const std::vector<Chunk>& chunks, const std::vector<Draw>& draws) {
  Step step = lay_out(chunks);
  require(draws.empty() || draws.size() == step.outputs.size(), "every output needs a draw");
  FlushDenormals mode;
  for (size_t at = 0; step.rows() && at < (step.outputs.empty() ? ops_for_cache : ops.size()); at++) {
    take_cores();
    ops[at].seconds += timed([&] { ops[at].run(step); });
  }
  StepResult result{sample(logits, draws), {}};
  for (const Span& span : step.spans) {
    auto first = step.broken.begin() + span.row;
    result.broken.push_back(std::find(first, first + span.count, 1) != first + span.count);
  }
  return result;
}

std::vector<Pick> Program::sample(Rows rows, const std::vector<Draw>& draws) {
  for (const Draw& draw : draws) {
    require(draw.forced < rows.width && all_below(draw.repeated, rows.width) && all_below(draw.biased, rows.width),
            "a token is outside the vocabulary");
    require(draw.biased.size() == draw.biases.size(), "every biased token needs a bias");
    require(draw.logprobs <= Pick::kMostAlternatives, "too many alternatives");
    require(draw.allowed.empty() || draw.allowed.size() * 8 >= size_t(rows.width), "the mask is too short");
  }
  FlushDenormals mode;
  std::vector<Pick> picks(draws.size());
  sampling_seconds += timed([&] { kernels.sample(pool, rows, draws, picks.data()); });
  return picks;
}

std::vector<std::pair<const char*, double>> Program::profile() const {
  std::vector<std::pair<const char*, double>> seconds{{"sampling", sampling_seconds}};
  for (const Op& op : ops) seconds.emplace_back(op.kind, op.seconds);
  return seconds;
}

}  // namespace baton
