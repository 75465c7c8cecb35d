#include "program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "elementary.h"
#include "replaced.h"

namespace baton {
namespace {

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

bool all_below(const auto& values, int limit) {
  return std::all_of(values.begin(), values.end(), [&](auto value) { return value >= 0 && value < limit; });
}

// The angle is a float32 product, as in transformers. Its cosine and sine are rounded from float64.
void write_angles(const Rotation& rotation, auto position_of_pair, float* out) {
  const auto& [frequencies, factor] = rotation;
  for (size_t pair = 0; pair < frequencies.size(); pair++) {
    auto [cos, sin] = cos_sin(float(position_of_pair(pair)) * frequencies[pair]);
    out[pair] = float(cos) * factor;
    out[frequencies.size() + pair] = float(sin) * factor;
  }
}

void concatenate(const Concat& op, int row) {
  float* out = op.out[row];
  for (int head = 0; head < op.heads; head++) {
    for (const Rows& part : {op.x, op.y}) {
      const int size = part.width / op.heads;
      out = std::copy_n(part[row] + head * size, size, out);
    }
  }
}

void splice(const Splice& op, const Span& span) {
  for (const auto& [at, count, values] : span.chunk->images) {
    const float* from = values.data();
    for (int row = 0; row < count; row++, from += op.out.width) std::copy_n(from, op.out.width, op.out[span.row + at + row]);
  }
}

std::vector<int> axis_positions(const std::vector<Chunk>& chunks) {
  std::vector<int> positions;
  for (int axis = 0; axis < kRopeAxes; axis++) {
    for (const Chunk& chunk : chunks) {
      const std::vector<int>& given = chunk.rope_positions;
      for (int at = 0, count = int(chunk.tokens.size()); at < count; at++) {
        positions.push_back(given.empty() ? chunk.position + chunk.rope_shift + at : given[axis * count + at]);
      }
    }
  }
  return positions;
}

std::vector<Op> on_matrix_unit(std::vector<Op> ops) {
  for (Op& op : ops) {
    if (auto* linear = std::get_if<Linear>(&op)) linear->matrix.matrix_unit = true;
    if (auto* experts = std::get_if<Experts>(&op)) {
      for (Linear& linear : experts->linears) linear.matrix.matrix_unit = true;
    }
  }
  return ops;
}

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace

Program::Program(const Kernels& kernels, std::vector<Op> ops, int ops_for_cache, Rows logits, Bounds bounds,
                 int threads)
    : kernels(kernels), ops(kernels.has_matrix_unit ? on_matrix_unit(std::move(ops)) : std::move(ops)),
      ops_for_cache(ops_for_cache), logits(logits), bounds(bounds), pool(threads) {}

void Program::share_cores(CoreClaims shared, int count) {
  claims.emplace(shared);
  cores = count;
}

void Program::release_cores() {
  if (claims) claims->release();
  pool.set_width(1);
}

bool Program::cores_contended() const { return claims && claims->count_contenders() > 0; }

void Program::take_cores() {
  int contenders = claims ? (claims->renew(), claims->count_contenders()) : 0;
  pool.set_width(contenders ? cores / (contenders + 1) : pool.threads());
}

void Program::RowSet::add(int rows, int slot) {
  slots.insert(slots.end(), rows, slot);
  has_adapters |= slot && rows;
  count += rows;
}

void Program::run_ops(size_t count, Step& step) {
  FlushDenormals mode;
  for (size_t at = 0; at < count && (step.on_outputs ? step.output_rows : step.token_rows).count; at++) {
    take_cores();
    run_op(ops[at], step);
  }
}

void Program::run_op(const Op& any, Step& step) {
  const RowSet& used = step.on_outputs ? step.output_rows : step.token_rows;
  const int rows = used.count;
  const int* slots = used.has_adapters ? used.slots.data() : nullptr;
  auto each_row = [&](auto body) { pool.run_rows(rows, 0, [&](int row, Scratch&) { body(row); }); };
  std::visit(
      Overloaded{
          [&](const Embed& op) {
            each_row([&](int row) { kernels.look_up(op.table, step.id(op.column, row), op.out[row]); });
          },
          [&](const Angles& op) {
            each_row([&](int row) {
              auto position = [&](size_t pair) { return op.axes.empty() ? step.positions[row] : step.axis_position(op.axes[pair], row); };
              write_angles(op.rotations[step.rotations[row]], position, op.out[row]);
            });
          },
          [&](Linear op) { op.slots = slots, kernels.linear(pool, op, rows); },
          [&](const AddLora& op) { kernels.add_lora(pool, op, slots, rows); },
          [&](const Replaced& op) { run_replaced(kernels, pool, op, used.slots, step.ids); },
          [&](const LayerNorm& op) { kernels.layer_norm(pool, op, rows); },
          [&](const Elementwise& op) { kernels.elementwise(pool, op, step.positions.data(), rows); },
          [&](const NormRope& op) { kernels.norm_rope(pool, op, rows); },
          [&](const CacheWrite& op) { kernels.write_cache(pool, op, step.spans, step.broken.data()); },
          [&](const Attention& op) { kernels.attend(pool, op, step.spans); },
          [&](const Concat& op) { each_row([&](int row) { concatenate(op, row); }); },
          [&](const Conv& op) { kernels.conv(pool, op, step.spans); },
          [&](const Scan& op) { kernels.scan(pool, op, step.spans); },
          [&](const AllGather& op) { all_gather(op.index, rows); },
          [&](const Route& op) { kernels.route(pool, op, rows); },
          [&](const Experts& op) { kernels.experts(pool, op, slots, rows); },
          [&](const UseRows& op) { step.on_outputs = op.outputs; },
          [&](const Outputs& op) {
            each_row([&](int row) { std::memcpy(op.out[row], op.in[step.outputs[row]], op.in.width * sizeof(float)); });
          },
          [&](const Pool& op) { kernels.pool_spans(pool, op, step.pooled); },
          [&](const Splice& op) {
            for (const Span& span : step.spans) splice(op, span);
          },
      },
      any);
}

void Program::check_blocks(const Chunk& chunk) const {
  const size_t count = chunk.tokens.size(), entries = (chunk.position + count - 1) / bounds.block_size + 1;
  auto check = [&](const std::vector<int>& ids, bool enough) {
    require(all_below(ids, bounds.blocks), "a block is outside the pool");
    require(enough, "a chunk lacks blocks");
  };
  check(chunk.blocks, chunk.blocks.size() >= entries && chunk.windows.size() == bounds.window_columns.size());
  for (size_t table = 0; table < chunk.windows.size(); table++) {
    const auto& [first, ids] = chunk.windows[table];
    bool begins = first >= 0 && first <= chunk.position / bounds.block_size;
    check(ids, begins && first + ids.size() / bounds.window_columns[table] >= entries);
  }
  check(chunk.state, !chunk.position || int(chunk.state.size()) == bounds.state_blocks);
  for (const auto& [at, ids] : chunk.saves) {
    check(ids, int(ids.size()) == bounds.state_blocks && at > 0 && size_t(at) <= count);
  }
}

void Program::check_images(const Chunk& chunk) const {
  const int count = int(chunk.tokens.size());
  int end = 0;
  for (const ImageRows& image : chunk.images) {
    require(bounds.image_width, "this model takes no images");
    require(image.at >= end && image.count <= count - image.at, "image rows overlap, or lie outside their chunk");
    require(image.values.size() == size_t(image.count) * bounds.image_width, "image rows have the wrong width");
    end = image.at + image.count;
  }
  const size_t positions = chunk.rope_positions.size();
  require(!positions || positions == size_t(kRopeAxes) * count, "every token needs a position on each axis");
}

Program::Step Program::prepare_step(const std::vector<Chunk>& chunks) const {
  Step step;
  for (const Chunk& chunk : chunks) {
    int count = int(chunk.tokens.size());
    require(count > 0 && chunk.position >= 0, "a chunk needs tokens and a position");
    require(chunk.outputs >= 0 && chunk.outputs <= count, "a chunk has more outputs than tokens");
    require(chunk.rotation >= 0 && chunk.rotation < bounds.rotations, "no such rotation");
    require(all_below(chunk.tokens, bounds.vocabulary), "a token is outside the vocabulary");
    require(chunk.adapter >= 0 && chunk.adapter <= bounds.adapter_slots, "no such adapter slot");
    check_blocks(chunk);
    check_images(chunk);
    const int first = step.token_rows.count;
    step.spans.push_back({first, count, chunk.position, &chunk});
    for (int at = 0; at < count; at++) {
      if (at >= count - chunk.outputs) step.outputs.push_back(first + at);
      step.ids.push_back(chunk.tokens[at]);
      step.positions.push_back(chunk.position + at);
      step.rotations.push_back(chunk.rotation);
    }
    step.token_rows.add(count, chunk.adapter);
    step.output_rows.add(chunk.outputs, chunk.adapter);
  }
  require(step.token_rows.count <= bounds.rows && step.output_rows.count <= bounds.outputs, "the step is too large");
  step.broken.resize(step.token_rows.count);
  return step;
}

StepResult Program::run(const std::vector<Chunk>& chunks, const std::vector<SamplingRow>& sampling) {
  Step step = prepare_step(chunks);
  require(sampling.empty() || sampling.size() == step.outputs.size(), "every output needs a sampling row");
  step.axis_positions = axis_positions(chunks);
  run_ops(step.outputs.empty() ? ops_for_cache : ops.size(), step);
  StepResult result{sample(logits, sampling), {}};
  for (const Span& span : step.spans) {
    auto first = step.broken.begin() + span.row;
    result.broken.push_back(std::find(first, first + span.count, 1) != first + span.count);
  }
  return result;
}

// Makes each sequence a chunk with blocks of its own, in the cache that an encoder's attention layers take turns with.
std::vector<Chunk> Program::encoder_chunks(const std::vector<int64_t>& lengths) const {
  require(lengths.size() <= size_t(bounds.encoder.sequences), "the step has too many sequences");
  std::vector<Chunk> chunks(lengths.size());
  int rows = 0, blocks = 0;
  for (size_t at = 0; at < lengths.size(); at++) {
    require(lengths[at] > 0, "a sequence is empty");
    require(lengths[at] <= bounds.rows - rows, "the step is too large");
    const int length = int(lengths[at]), pool_size = bounds.encoder.pool_size;
    require(!pool_size || length % pool_size == 0, "a sequence is not a whole number of pooled runs");
    rows += length;
    chunks[at].tokens.resize(length);
    for (int left = ceil_div(length, bounds.block_size); left > 0; left--) chunks[at].blocks.push_back(blocks++);
  }
  return chunks;
}

void Program::encode(const std::vector<int64_t>& lengths, const std::vector<int64_t>& ids) {
  const std::vector<Chunk> chunks = encoder_chunks(lengths);
  Step step = prepare_step(chunks);
  const size_t rows = step.token_rows.count, columns = bounds.encoder.ids.size();
  require(ids.size() == columns * rows, "every row needs an id in each column");
  for (size_t column = 0; column < columns; column++) {
    require(all_below(std::span(ids.data() + column * rows, rows), bounds.encoder.ids[column]), "an id is outside its table");
  }
  step.ids.assign(ids.begin(), ids.end());
  step.axis_positions = step.ids;
  for (const Span& span : step.spans) {
    const int size = bounds.encoder.pool_size ? bounds.encoder.pool_size : span.count;
    for (int done = 0; done < span.count; done += size) step.pooled.push_back({span.row + done, size, done, span.chunk});
  }
  step.output_rows.count = int(step.pooled.size());
  run_ops(ops.size(), step);
}

std::vector<SampledToken> Program::sample(Rows rows, const std::vector<SamplingRow>& sampling) {
  for (const SamplingRow& params : sampling) {
    require(params.forced < rows.width && all_below(params.repeated, rows.width) && all_below(params.biased, rows.width),
            "a token is outside the vocabulary");
    require(params.biased.size() == params.biases.size(), "every biased token needs a bias");
    require(params.allowed.empty() || params.allowed.size() * 8 >= size_t(rows.width), "the mask is too short");
  }
  FlushDenormals mode;
  std::vector<SampledToken> sampled(sampling.size());
  for (size_t row = 0; row < sampling.size(); row++) {
    sampled[row].top.resize(std::clamp(sampling[row].logprobs, 0, rows.width));
  }
  kernels.sample(pool, rows, sampling, sampled.data());
  return sampled;
}

}  // namespace baton
