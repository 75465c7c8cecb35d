// Causal attention over the paged KV cache (layout in ops.h, `Cache`). Prefill and decode share this kernel.
//
// Reduction order: keys are cut into segments of 256 at absolute positions. Each segment gives a query an independent
// partial result (maximum score, sum of weights, weighted values), and online softmax folds the partials in ascending
// order. Within a segment, dot products run as in tile.h, weights are added with `Sum`, and a masked key has a weight
// of exactly 0. So a query's bits depend neither on the batch nor on whether its segments were split among threads.
#pragma once

#include "tile.h"

namespace baton::BATON_ISA {

constexpr int kSegmentSlabs = 16, kSegment = kSegmentSlabs * kPanel;
constexpr int kQueryStride = 576 + 32;  // the largest head, and enough more that rows fall in different cache sets
constexpr float kNoPeak = -1e30f;  // finite, so that an empty partial folds without NaN

// A partial result is `width` weighted values followed by this: the maximum score, and the sum of the weights.
struct Softmax {
  float peak, total;
};

inline void clear_partial(float* partial, int width, Softmax start) {
  std::memset(partial, 0, width * sizeof(float));
  store(partial + width, start);
}

BATON_INLINE void fold_partial(float* into, const float* partial, int width) {
  auto old = load<Softmax>(into + width), added = load<Softmax>(partial + width);
  float peak = std::max(old.peak, added.peak);
  Vec keep = exp2(splat(old.peak - peak)), take = exp2(splat(added.peak - peak));
  for (int at = 0; at < width; at += kLanes) store(into + at, fma(load(partial + at), take, load(into + at) * keep));
  store(into + width, Softmax{peak, added.total * take[0] + old.total * keep[0]});
}

// The slabs of one segment of one KV head. Pointers past the last slab repeat it, so that tiles need no bounds check.
struct Segment {
  static constexpr int kPointers = kSegmentSlabs + 3;
  const char *keys[kPointers], *values[kPointers];
  const float* scales[kPointers];
};

// Computes the partials of R queries over one segment. Query `row` attends to the segment's keys [from[row], to[row]).
// The Q.K pass prefetches the slabs in `soon`, and the P.V pass those in `later`.
template <class Format, bool Scaled, int R>
[[gnu::noinline]] void attend_segment(const typename Format::Act* queries, const Segment& segment, const int* from,
                                      const int* to, const char* const* soon, const char* const* later,
                                      int key_width, int width, float* partials) {
  using Act = typename Format::Act;
  constexpr int P = tile_panels(R), kStep = kStepBytes<Format>;
  constexpr int kStride = Segment::kPointers * kPanel;
  const Format format;
  alignas(64) float scores[R * kStride];
  alignas(64) Act weights[R * kStride];
  int first = from[0] / kPanel, last = ceil_div(to[R - 1], kPanel);

  for (int slab = first; slab < last; slab += P) {
    Tile<Format, R, P> tile;
    tile.clear();
    tile.template add<kQueryStride>(format, queries, segment.keys + slab, key_width / Format::kDepth, soon + slab, kStep);
    tile.each([&](Vec& sum, int row, int key) {
      Vec score = Scaled ? sum * load(segment.scales[slab + key / kPanel] + key % kPanel) : sum;
      store(scores + row * kStride + slab * kPanel + key, score);
    });
  }

  Vec peaks[R];
  BATON_UNROLL for (int row = 0; row < R; row++) peaks[row] = splat(kNoPeak);
  for (int key = first * kPanel; key < last * kPanel; key += kLanes) {
    bool edge = key < from[R - 1] || key + kLanes > to[0];
    BATON_UNROLL for (int row = 0; row < R; row++) {
      Vec score = load(scores + row * kStride + key);
      if (edge) {
        Bits offset = Bits(lane_indices() + (key - from[row]));
        score = offset < uint32_t(to[row] - from[row]) ? score : splat(-INFINITY);
        store(scores + row * kStride + key, score);
      }
      peaks[row] = max(peaks[row], score);
    }
  }
  Sum totals[R];
  BATON_UNROLL for (int row = 0; row < R; row++) peaks[row] = splat(lane_max(peaks[row]));
  for (int slab = first; slab < last; slab++) {
    BATON_UNROLL for (int part = 0; part < kVecsPerPanel; part++) {
      BATON_UNROLL for (int row = 0; row < R; row++) {
        int at = row * kStride + slab * kPanel + part * kLanes;
        Vec weight = exp2<Format::kRounded>(load(scores + at) - peaks[row]);
        totals[row].parts[part] += weight;
        if (Scaled) weight *= load(segment.scales[slab] + kPanel + part * kLanes);
        Format::narrow(weights + at, weight);
      }
    }
  }
  BATON_UNROLL for (int row = 0; row < R; row++) {
    store(partials + row * (width + kPanel) + width, Softmax{peaks[row][0], totals[row].total()});
  }

  cover_panels<P>(0, width / kPanel, [&]<int Panels>(int panel) {
    constexpr int kSteps = kPanel / Format::kDepth;
    Tile<Format, R, Panels> tile;
    tile.clear();
    for (int slab = first; slab < last; slab++) {
      const char *values[Panels], *ahead[Panels];
      BATON_UNROLL for (int at = 0; at < Panels; at++) {
        values[at] = segment.values[slab] + (panel + at) * kSteps * kStep;
        // Memory is fastest when a few slabs are fetched side by side, each in ascending order.
        ahead[at] = later[slab / Panels * Panels + at] + (panel + slab % Panels) * kSteps * kStep;
      }
      tile.template add<kStride>(format, weights + slab * kPanel, values, kSteps, ahead, kStep);
    }
    tile.each([&](Vec& sum, int row, int at) { store(partials + row * (width + kPanel) + panel * kPanel + at, sum); });
  });
}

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
  int query_head(const Task& task, int row) const { return task.head * gqa + row % gqa; }

  // An attention sink acts as a first key that has a score and no value.
  Softmax initial_softmax(const Task& task, int row) const {
    return op.sinks.data ? Softmax{op.sinks.data[query_head(task, row)] * kLog2E, 1} : Softmax{kNoPeak, 0};
  }

  void locate_slabs(const Task& task, int index, Segment& segment) const {
    int last = (task.span.position + task.span.count - 1) / kPanel;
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
    int rows = task.span.count * gqa, tiles = ceil_div(rows, kTileRows);
    const char* idle[Segment::kPointers];
    std::fill_n(idle, tiles > 2 ? Segment::kPointers : 0, reinterpret_cast<const char*>(queries));
    for (int tile = 0; tile < tiles; tile++) {
      int row = rows * tile / tiles, count = rows * (tile + 1) / tiles - row;
      int from[kTileRows], to[kTileRows];
      for (int at = 0; at < count; at++) {
        int position = task.span.position + (row + at) / gqa;
        from[at] = std::clamp(first_key(position) - index * kSegment, 0, kSegment);
        to[at] = std::clamp(position + 1 - index * kSegment, 0, kSegment);
      }
      float* results = task.partials ? task.partials + row * partial_floats : partials;
      // The first two tiles prefetch this segment's values and the whole next segment. Later tiles aim their
      // prefetches at the queries, which are already in the CPU's cache.
      const char* const* soon = tile == 0 ? segment.values : tile == 1 ? next.values : idle;
      with_rows(count, [&]<int R>() {
        attend_segment<Stored, kScaled, R>(queries + row * kQueryStride, segment, from, to,
                                           soon, tile < 2 ? next.keys : idle, key_width, width, results);
      });
      for (int at = 0; !task.partials && at < count; at++) {
        fold_partial(folded + (row + at) * partial_floats, results + at * partial_floats, width);
      }
    }
  }

  void write_output(const Task& task, int row, const float* folded) const {
    float* out = op.out[task.span.row + row / gqa] + query_head(task, row) * cache.value_size;
    float scale = 1 / load<Softmax>(folded + width).total;
    for (int at = 0; at < cache.value_size; at += kLanes) {
      store_first(out + at, load(folded + at) * scale, cache.value_size - at);
    }
  }

  void run_task(const Task& task, const Task& following, char* scratch) const {
    int rows = task.span.count * gqa;
    float *folded = reinterpret_cast<float*>(scratch), *partials = folded + max_rows * partial_floats;
    Act* queries = reinterpret_cast<Act*>(partials + kTileRows * partial_floats);
    float scale = kLog2E / op.divisor;
    for (int row = 0; row < rows; row++) {
      const float* query = op.queries[task.span.row + row / gqa] + query_head(task, row) * cache.head_size;
      for (int at = 0; at < key_width; at += kLanes) {
        Format::narrow(queries + row * kQueryStride + at, load_first(query + at, cache.head_size - at) * scale);
      }
      clear_partial(folded + row * partial_floats, width, initial_softmax(task, row));
    }
    Segment segments[2];
    locate_slabs(task, task.first, segments[task.first % 2]);
    for (int index = task.first; index < task.last; index++) {
      Segment &segment = segments[index % 2], &next = segments[(index + 1) % 2];
      index + 1 < task.last ? locate_slabs(task, index + 1, next) : locate_slabs(following, following.first, next);
      if constexpr (kScaled) {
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
          int first = first_key(part.position) / kSegment, last = ceil_div(part.position + part.count, kSegment);
          tasks.push_back({part, head, first, last, nullptr});
        }
      }
    }
    bool too_few = pool.width() > 1 && int(tasks.size()) < 8 * pool.width();
    too_few ? run_split(pool) : run_tasks(pool, tasks);
  }
};

inline void attend(ThreadPool& pool, const Attention& op, std::span<const Span> spans) {
  with_format(op.cache, [&]<class Format>(const Format&) { AttentionKernel<Format>(op).run(pool, spans); });
}

}  // namespace baton::BATON_ISA
