// LoRA: (x @ A.T) @ B.T, with each row's own adapter (layout in ops.h, `Lora`). A linear op adds it in its epilogue.
//
// Reduction order: both products are those of tile.h, and the first is rounded to the adapter's type before the second.
#pragma once

#include "dense.h"

namespace baton::BATON_ISA {

// Returns a function that loads the values of a row from some offset, after its RMSNorm if there is one.
BATON_INLINE auto normalized(const float* x, int width, const Norm& norm) {
  const float* weight = norm.weight.data;
  const float scale = weight ? inverse_rms(x, width, norm.eps) : 1;
  return [=](int at) __attribute__((always_inline)) {
    Vec value = load_first(x + at, width - at);
    return weight ? value * scale * load_first(weight + at, width - at) : value;
  };
}

class LoraKernel {
  static constexpr int kMaxRows = 48;  // in a group
  static constexpr int kAheadBytes = 2048;

  // A row that has an adapter, and its block of rows in the linear op.
  struct Member {
    int block, slot, row;
    auto operator<=>(const Member&) const = default;
  };

  // Consecutive members that share a block and an adapter.
  struct Group {
    const char* part;
    int block, first, count;
    const Lora::Product& product(int index) const { return reinterpret_cast<const Lora::Product*>(part)[index]; }
  };

  const Lora& lora;
  const int all_rows, block_rows, low_stride = round_up(lora.rank, kPanel);
  std::vector<Member> members;
  std::vector<Group> groups;
  std::vector<IsaLocal<float>> low;  // x @ A.T for each member, as a left operand

  template <class Format>
  void shrink_as(ThreadPool& pool, Rows in, const int* in_rows, const Norm& norm) {
    const Matrix shape{nullptr, lora.type, 0, in.width, false, false, {}};
    const size_t sums_bytes = kMaxRows * kTaskColumns * sizeof(float);
    const size_t bytes = sums_bytes + DenseMatmul<Format>(shape, kMaxRows).left_bytes();
    pool.run(int(groups.size()), bytes, [&](int task, Scratch& scratch) {
      const Group& group = groups[task];
      Matrix a = shape;
      a.data = group.part + group.product(0).offset;
      const DenseMatmul<Format> matmul(a, group.count, kAheadBytes);
      float* sums = reinterpret_cast<float*>(scratch.data);
      char* left = scratch.data + sums_bytes;
      for (int at = 0; at < group.count; at++) {
        const int row = members[group.first + at].row;
        matmul.prepare(left, at, normalized(in[in_rows ? in_rows[row] : row], in.width, norm), nullptr);
      }
      for (int first = 0, all = ceil_div(group.product(0).rank, kPanel); first < all; first += kTaskPanels) {
        const int panels = std::min(kTaskPanels, all - first);
        matmul.multiply(left, group.count, first, panels, first + panels, sums);
        for (int row = 0; row < group.count; row++) {
          auto* to = reinterpret_cast<typename Format::Act*>(&low[(group.first + row) * low_stride]) + first * kPanel;
          for (int at = 0; at < panels * kPanel; at += kLanes) Format::narrow(to + at, load(sums + row * kTaskColumns + at));
        }
      }
    });
  }

  // Multiplies R members by P panels of B that have the same rank.
  template <class Format, int R, int P>
  BATON_INLINE void expand_tile(const char* part, const Lora::Product* products, int member, float* deltas) const {
    using Act = typename Format::Act;
    constexpr int kVecBytes = kStepBytes<Format> / kVecsPerPanel;
    const int steps = ceil_div(products[0].rank, Format::kDepth), first_row = members[member].block * block_rows;
    const size_t panel_bytes = steps * kStepBytes<Format>, stride = low_stride * sizeof(float) / sizeof(Act);
    const char* right = part + products[0].offset;
    const Act* left[P];
    BATON_UNROLL for (int panel = 0; panel < P; panel++) {
      left[panel] = reinterpret_cast<const Act*>(&low[member * low_stride]) + products[panel].first;
    }
    Tile<Format, R, P> tile;
    tile.each([&](Vec& sum, int, int) { sum = steps ? Vec{} : -Vec{}; });
    for (int step = 0; step < steps; step++, right += kStepBytes<Format>) {
      BATON_UNROLL for (int panel = 0; panel < P; panel++) __builtin_prefetch(right + panel * panel_bytes + kAheadBytes);
      BATON_UNROLL for (int pass = 0; pass < Format::kPasses; pass++) {
        tile.each([&](Vec& sum, int row, int column) __attribute__((always_inline)) {
          const Vec terms = Format::left(left[column / kPanel] + row * stride + step * Format::kDepth, pass);
          const char* own = right + column / kPanel * panel_bytes + column % kPanel / kLanes * kVecBytes;
          sum = Format::multiply_add(terms, Format().right(own, pass), sum);
        });
      }
    }
    float* to[R];
    BATON_UNROLL for (int row = 0; row < R; row++) to[row] = deltas + (members[member + row].row - first_row) * kTaskColumns;
    tile.each([&](Vec& sum, int row, int column) { store(to[row] + column, sum); });
  }

  template <class Format>
  [[gnu::noinline]] void expand_as(const Group& group, int first_panel, int panels, float* deltas) const {
    constexpr int kRows = std::min(4, kTileRows);
    const Lora::Product* products = &group.product(1 + first_panel);
    __builtin_prefetch(products + 4 * kTaskPanels);
    for (int first = 0, last = 0; first < panels; first = last) {
      while (last < panels && products[last].rank == products[first].rank) last++;
      for (int done = 0; done < group.count; done += kRows) {
        with_rows<kRows>(group.count - done, [&]<int R>() {
          cover_panels<tile_panels(kRows)>(first, last, [&]<int P>(int panel) {
            expand_tile<Format, R, P>(group.part, products + panel, group.first + done, deltas + panel * kPanel);
          });
        });
      }
    }
  }

 public:
  // `slots` has each row's adapter, and may be null.
  LoraKernel(const Lora& lora, const int* slots, int rows, int block_rows)
      : lora(lora), all_rows(rows), block_rows(block_rows) {
    if (!slots || !lora.parts.data) return;
    members.reserve(rows);
    for (int row = 0; row < rows; row++) {
      if (slots[row] && load<Lora::Product>(lora.parts[slots[row]]).rank) members.push_back({row / block_rows, slots[row], row});
    }
    std::sort(members.begin(), members.end());
    for (int at = 0; at < int(members.size()); at++) {
      const char* part = lora.parts[members[at].slot];
      const bool joins = at && groups.back().part == part && groups.back().block == members[at].block;
      if (!joins || groups.back().count == kMaxRows) groups.push_back({part, members[at].block, at, 0});
      groups.back().count++;
    }
    low.resize(members.size() * low_stride);
  }

  bool is_used() const { return !groups.empty(); }

  // Multiplies by A. Row `r` reads `in[in_rows[r]]`, if those are given.
  void shrink(ThreadPool& pool, Rows in, const int* in_rows, const Norm& norm) {
    if (!is_used()) return;
    lora.type == Type::float32 ? shrink_as<Float32>(pool, in, in_rows, norm) : shrink_as<Bfloat16>(pool, in, in_rows, norm);
  }

  // Multiplies by some panels of B, into deltas[row of the block][kTaskColumns]. The rest becomes -0, which adds nothing.
  void expand(int block, int rows, int first_panel, int panels, float* deltas) const {
    if (int(members.size()) < all_rows) {
      for (int at = 0; at < rows * kTaskColumns; at += kLanes) store(deltas + at, -Vec{});
    }
    for (const Group& group : groups) {
      if (group.block != block) continue;
      lora.type == Type::float32 ? expand_as<Float32>(group, first_panel, panels, deltas) : expand_as<Bfloat16>(group, first_panel, panels, deltas);
    }
  }
};

inline void add_lora(ThreadPool& pool, const AddLora& op, const int* slots, int rows) {
  constexpr int kBlockRows = 48;
  LoraKernel lora(op.lora, slots, rows, kBlockRows);
  if (!lora.is_used()) return;
  lora.shrink(pool, op.in, nullptr, Norm{});
  const int strips = ceil_div(op.out.width, kTaskColumns);
  pool.run(ceil_div(rows, kBlockRows) * strips, kBlockRows * kTaskColumns * sizeof(float), [&](int task, Scratch& scratch) {
    const int first = task / strips * kBlockRows, count = std::min(kBlockRows, rows - first);
    const int begin = task % strips * kTaskColumns, columns = std::min(kTaskColumns, op.out.width - begin);
    float* deltas = reinterpret_cast<float*>(scratch.data);
    lora.expand(task / strips, count, begin / kPanel, ceil_div(columns, kPanel), deltas);
    for (int row = 0; row < count; row++) {
      float* out = op.out[first + row] + begin;
      for (int at = 0; at < columns; at += kLanes) store(out + at, load(out + at) + load(deltas + row * kTaskColumns + at));
    }
  });
}

}  // namespace baton::BATON_ISA
