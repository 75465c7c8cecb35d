// Attention over the paged KV cache (layout in ops.h, `Cache`). Prefill and decode share this kernel, and so do
// encoders, whose cache holds one layer for one step.
//
// Reduction order: keys are cut into segments of 256 at absolute positions. Each segment gives a query an independent
// partial result (maximum score, sum of weights, weighted values; see attention_segment.h), and online softmax folds the
// partials in ascending order. So a query's bits depend neither on the batch nor on how threads share its segments.
#pragma once

#include "attention_segment.h"

namespace baton::BATON_ISA {

template <class Format>
class AttentionKernel {
  using Act = typename Format::Act;
  static constexpr bool kScaled = Format::kBytes == 1;
  static constexpr int kTaskRows = 96;  // queries that share one pass over the keys
  static constexpr int kDequantizeOnce = 2 * kTileRows;  // more queries than this share one dequantized copy of 8-bit KV

  // A span's queries that share one KV head, attending to segments [first, last).
  struct Task {
    Span span;
    int head, first, last;
    float* partials;  // where a split task leaves its partials; null if the task folds them itself
  };

  const Attention& op;
  const Cache& cache = op.cache;
  const int key_width = round_up(cache.head_size, kPanel), width = round_up(cache.value_size, kPanel);
  const int partial_floats = width + kPanel;
  const int gqa = op.queries.width / (cache.heads * cache.head_size);  // query heads for a KV head
  const int task_tokens = std::max(1, kTaskRows / gqa), max_rows = task_tokens * gqa;
  std::vector<Task> tasks;

  int first_key(int position) const { return op.window ? std::max(0, position - op.window + 1) : 0; }
  // Returns the position after the run of image rows that holds this one. A text token is a run by itself.
  static int end_of_image(const Chunk& chunk, int position) {
    for (const ImageRows& image : chunk.images) {
      const int first = chunk.position + image.at;
      if (position >= first && position < first + image.count) return first + image.count;
    }
    return position + 1;
  }
  // Returns the position after the last key that a query sees.
  int end_of_keys(const Span& span, int position) const {
    if (op.causal) return op.sees_whole_images ? end_of_image(*span.chunk, position) : position + 1;
    const int length = int(span.chunk->tokens.size());
    return op.window ? position + std::min(op.window, length - position) : length;
  }
  int end_of_keys(const Span& span) const { return end_of_keys(span, span.position + span.count - 1); }
  int query_head(const Task& task, int row) const { return task.head * gqa + row % gqa; }

  const float* query_of(const Task& task, int row) const {
    return op.queries[task.span.row + row / gqa] + query_head(task, row) * cache.head_size;
  }
  float* output_of(const Task& task, int row) const {
    return op.out[task.span.row + row / gqa] + query_head(task, row) * cache.value_size;
  }

  // An attention sink acts as a first key that has a score and no value.
  Softmax initial_softmax(const Task& task, int row) const {
    return op.sinks.data ? Softmax{op.sinks.data[query_head(task, row)] * kLog2E, 1} : Softmax{kNoPeak, 0};
  }

  void locate_slabs(const Task& task, int index, Segment& segment) const {
    int last = (end_of_keys(task.span) - 1) / kPanel;
    last = std::min(last, (index + 1) * kSegmentSlabs - 1);
    for (int at = 0; at < Segment::kPointers; at++) {
      int slab = index * kSegmentSlabs + at;
      segment.keys[at] = slab <= last ? cache.slab(*task.span.chunk, task.head, slab) : segment.keys[at - 1];
      segment.values[at] = segment.keys[at] + cache.key_bytes();
      segment.scales[at] = reinterpret_cast<const float*>(segment.keys[at] + cache.data_bytes());
      if (kScaled) __builtin_prefetch(segment.scales[at], 0, 2), __builtin_prefetch(segment.scales[at] + kPanel, 0, 2);
    }
  }

  Segment dequantize(Segment segment, char* to) const {
    const Format format;
    constexpr int kVecBytes = kStepBytes<Format> / kVecsPerPanel;
    for (int slab = 0; slab < kSegmentSlabs; slab++) {
      const char* from = std::exchange(segment.keys[slab], to);
      segment.values[slab] = to + cache.key_bytes() * sizeof(Act);
      for (int at = 0, end = cache.data_bytes(); at < end; at += kVecBytes) {
        BATON_UNROLL for (int pass = 0; pass < Format::kPasses; pass++, to += sizeof(Vec)) {
          store(to, format.right(from + at, pass));
        }
      }
    }
    return segment;
  }

  template <class Stored>
  void attend_rows(const Task& task, int index, const Act* queries, const Segment& segment, const Segment& next,
                   float* folded, float* partials) const {
    const int width = this->width, partial_floats = this->partial_floats;  // copies, which no store can alias
    const Rows table = op.distance_bias;
    int rows = task.span.count * gqa, tiles = ceil_div(rows, kTileRows);
    const char* idle[Segment::kPointers];
    std::fill_n(idle, tiles > 2 ? Segment::kPointers : 0, reinterpret_cast<const char*>(queries));
    for (int tile = 0; tile < tiles; tile++) {
      int row = rows * tile / tiles, count = rows * (tile + 1) / tiles - row;
      int from[kTileRows] = {}, to[kTileRows] = {};
      DistanceBias biases[kTileRows];
      for (int at = 0, position = task.span.position + row / gqa, head = row % gqa; at < count; at++, head++) {
        if (head == gqa) position++, head = 0;
        from[at] = std::clamp(first_key(position) - index * kSegment, 0, kSegment);
        to[at] = std::clamp(end_of_keys(task.span, position) - index * kSegment, 0, kSegment);
        if (table.data) biases[at] = {table[task.head * gqa + head], table.width, table.width / 2 + index * kSegment - position};
      }
      float* results = task.partials ? task.partials + row * partial_floats : partials;
      // The first two tiles prefetch this segment's values and the whole next segment. Later tiles aim their
      // prefetches at the queries, which are already in the CPU's cache.
      const char* const* soon = tile == 0 ? segment.values : tile == 1 ? next.values : idle;
      with_rows(count, [&]<int R>() {
        SegmentAttention<Stored, kScaled, R>(segment, from, to)
            .run(queries + row * kQueryStride, table.data ? biases : nullptr, soon, tile < 2 ? next.keys : idle, key_width,
                 width, results);
      });
      for (int at = 0; !task.partials && at < count; at++) {
        if (index + 1 == task.last) prefetch(output_of(task, row + at), cache.value_size);
        fold_partial(folded + (row + at) * partial_floats, results + at * partial_floats, width);
      }
    }
  }

  void write_output(const Task& task, int row, const float* folded) const {
    float* out = output_of(task, row);
    float scale = 1 / load<Softmax>(folded + width).total;
    for (int at = 0; at < cache.value_size; at += kLanes) {
      store_first(out + at, load(folded + at) * scale, cache.value_size - at);
    }
  }

  void run_task(const Task& task, const Task& following, char* scratch) const {
    int rows = task.span.count * gqa;
    float *folded = reinterpret_cast<float*>(scratch), *partials = folded + max_rows * partial_floats;
    Act* queries = reinterpret_cast<Act*>(partials + kTileRows * partial_floats);
    // One head of many tokens is scattered over memory, so it is fetched ahead.
    for (int row = 0; row < rows; row++) prefetch(query_of(task, row), cache.head_size);
    for (int row = 0; row < rows; row++) {
      prepare_query<Format>(query_of(task, row), cache.head_size, kLog2E / op.divisor, queries + row * kQueryStride);
      clear_partial(folded + row * partial_floats, width, initial_softmax(task, row));
    }
    Segment segments[2];
    locate_slabs(task, task.first, segments[task.first % 2]);
    for (int index = task.first; index < task.last; index++) {
      Segment &segment = segments[index % 2], &next = segments[(index + 1) % 2];
      index + 1 < task.last ? locate_slabs(task, index + 1, next) : locate_slabs(following, following.first, next);
      if constexpr (kScaled && !kIsInteger<Format>) {
        if (rows > kDequantizeOnce) {
          Segment wide = dequantize(segment, reinterpret_cast<char*>(queries + max_rows * kQueryStride));
          attend_rows<typename Format::Decoded>(task, index, queries, wide, next, folded, partials);
          continue;
        }
      }
      attend_rows<Format>(task, index, queries, segment, next, folded, partials);
    }
    for (int row = 0; !task.partials && row < rows; row++) write_output(task, row, folded + row * partial_floats);
  }

  void run_tasks(ThreadPool& pool, const std::vector<Task>& list) const {
    size_t bytes = (max_rows + kTileRows) * partial_floats * sizeof(float) +
                   (max_rows * kQueryStride + (kScaled ? kSegment * (key_width + width) : 0)) * sizeof(Act);
    pool.run(int(list.size()), bytes, [&](int task, Scratch& scratch) {
      run_task(list[task], list[std::min(task + 1, int(list.size()) - 1)], scratch.data);
    });
  }

  // Split-KV (flash decoding), for too few tasks to fill the threads: runs each segment as a task, then folds.
  void run_split(ThreadPool& pool) {
    size_t floats = 0;
    for (const Task& task : tasks) floats += size_t(task.last - task.first) * task.span.count * gqa * partial_floats;
    float* partials = reinterpret_cast<float*>(pool.shared_scratch(floats * sizeof(float)));
    std::vector<Task> pieces;
    for (Task& task : tasks) {
      task.partials = partials;
      for (int index = task.first; index < task.last; index++) {
        pieces.push_back({task.span, task.head, index, index + 1, partials});
        partials += task.span.count * gqa * partial_floats;
      }
    }
    run_tasks(pool, pieces);
    pool.run(int(tasks.size()), partial_floats * sizeof(float), [&](int index, Scratch& scratch) {
      const Task& task = tasks[index];
      float* folded = reinterpret_cast<float*>(scratch.data);
      for (int row = 0, rows = task.span.count * gqa; row < rows; row++) {
        clear_partial(folded, width, initial_softmax(task, row));
        for (int piece = 0; piece < task.last - task.first; piece++) {
          fold_partial(folded, task.partials + size_t(piece * rows + row) * partial_floats, width);
        }
        write_output(task, row, folded);
      }
    });
  }

 public:
  explicit AttentionKernel(const Attention& op) : op(op) {}

  void run(ThreadPool& pool, std::span<const Span> spans) {
    for (const Span& span : spans) {
      for (int head = 0; head < cache.heads; head++) {
        for (int done = 0; done < span.count; done += task_tokens) {
          Span part{span.row + done, std::min(task_tokens, span.count - done), span.position + done, span.chunk};
          int first = first_key(part.position) / kSegment, last = ceil_div(end_of_keys(part), kSegment);
          tasks.push_back({part, head, first, last, nullptr});
        }
      }
    }
    bool too_few = pool.width() > 1 && int(tasks.size()) < 8 * pool.width();
    too_few ? run_split(pool) : run_tasks(pool, tasks);
  }
};

inline void attend(ThreadPool& pool, const Attention& op, std::span<const Span> spans) {
  with_format(op.cache, op.dot_product, [&]<class Format>(const Format&) { AttentionKernel<Format>(op).run(pool, spans); });
}

}  // namespace baton::BATON_ISA
