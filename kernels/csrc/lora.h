// LoRA: out += (in @ A.T) @ B.T, with each row's own adapter (layout in ops.h, `Lora`). Other rows are not touched.
//
// Reduction order: both products are those of dense.h. A task takes some rows of one adapter through both of them, so
// it reads that adapter's memory once, in ascending order.
#pragma once

#include "dense.h"

namespace baton::BATON_ISA {

template <class Format>
class LoraKernel {
  static constexpr int kMaxRows = 48;
  static constexpr int kAheadBytes = 8192;  // so far that prefetching runs on from A into B, and from strip to strip
  static_assert(Lora::kStrip == kTaskColumns);

  // A block of one adapter's rows.
  struct Block {
    const char* adapter;
    const int* rows;
    int count;
  };

  const Lora& op;
  const int strips = ceil_div(op.out.width, Lora::kStrip);
  const int low_stride = round_up(op.rank, kTaskColumns);

  Matrix matrix(const char* data, int outputs, int inputs) const { return {data, op.type, outputs, inputs, false, false, {}}; }

  static void prepare(const DenseMatmul<Format>& matmul, char* left, int row, const float* x, int width) {
    matmul.prepare(left, row, [=](int at) __attribute__((always_inline)) { return load_first(x + at, width - at); }, nullptr);
  }

  // low = in @ A.T
  void shrink(const Block& block, Lora::Product product, float* low, float* sums, char* left) const {
    const Matrix a = matrix(block.adapter + product.offset, product.rank, op.in.width);
    const DenseMatmul<Format> matmul(a, block.count, kAheadBytes);
    for (int row = 0; row < block.count; row++) prepare(matmul, left, row, op.in[block.rows[row]], a.inputs);
    for (int first = 0, all = ceil_div(product.rank, kPanel); first < all; first += kTaskPanels) {
      const int panels = std::min(kTaskPanels, all - first);
      matmul.multiply(left, block.count, first, panels, first + panels, sums);
      for (int row = 0; row < block.count; row++) {
        float* to = low + row * low_stride + first * kPanel;
        for (int at = 0; at < panels * kPanel; at += kLanes) store(to + at, load(sums + row * kTaskColumns + at));
      }
    }
  }

  // out += low @ B.T, for strips [first, last)
  void expand(const Block& block, const Lora::Product* products, int first, int last, const float* low, float* sums,
              char* left) const {
    Lora::Product prepared{};
    for (int strip = first; strip < last; strip++) {
      const Lora::Product product = products[strip];
      if (!product.rank) continue;
      const int begin = strip * Lora::kStrip, columns = std::min(Lora::kStrip, op.out.width - begin);
      const Matrix b = matrix(block.adapter + product.offset, columns, product.rank);
      const DenseMatmul<Format> matmul(b, block.count, kAheadBytes);
      if (product.first != prepared.first || product.rank != prepared.rank) {
        for (int row = 0; row < block.count; row++) prepare(matmul, left, row, low + row * low_stride + product.first, b.inputs);
        prepared = product;
      }
      matmul.multiply(left, block.count, 0, ceil_div(columns, kPanel), kTaskPanels, sums);
      for (int row = 0; row < block.count; row++) {
        float* out = op.out[block.rows[row]] + begin;
        if (strip + 1 < last) prefetch(out + Lora::kStrip, Lora::kStrip);
        for (int at = 0; at < columns; at += kLanes) store(out + at, load(out + at) + load(sums + row * kTaskColumns + at));
      }
    }
  }

 public:
  explicit LoraKernel(const Lora& op) : op(op) {}

  void run(ThreadPool& pool, std::span<const AdapterRows> adapters) const {
    std::vector<Block> blocks;
    for (const auto& [slot, rows] : adapters) {
      const char* adapter = op.adapters + (slot - 1) * op.slot_stride;
      const int count = int(rows.size()), cuts = ceil_div(count, kMaxRows);
      for (int cut = 0; cut < cuts; cut++) {
        const int first = count * cut / cuts;
        blocks.push_back({adapter, rows.data() + first, count * (cut + 1) / cuts - first});
      }
    }
    // With fewer blocks than threads, the threads divide B's strips, and each computes all of `low`.
    const int parts = std::clamp(pool.width() / int(blocks.size()), 1, strips);
    const Matrix widest = matrix(nullptr, 0, std::max(op.in.width, op.rank));
    const size_t bytes = kMaxRows * (kTaskColumns + low_stride) * sizeof(float) + DenseMatmul<Format>(widest, kMaxRows).left_bytes();
    pool.run(int(blocks.size()) * parts, bytes, [&](int task, Scratch& scratch) {
      const Block& block = blocks[task / parts];
      const auto* products = reinterpret_cast<const Lora::Product*>(block.adapter);
      if (!products[0].rank) return;
      float *sums = reinterpret_cast<float*>(scratch.data), *low = sums + kMaxRows * kTaskColumns;
      char* left = reinterpret_cast<char*>(low + kMaxRows * low_stride);
      shrink(block, products[0], low, sums, left);
      expand(block, products + 1, strips * (task % parts) / parts, strips * (task % parts + 1) / parts, low, sums, left);
    });
  }
};

inline void lora(ThreadPool& pool, const Lora& op, std::span<const AdapterRows> adapters) {
  if (adapters.empty()) return;
  op.type == Type::float32 ? LoraKernel<Float32>(op).run(pool, adapters) : LoraKernel<Bfloat16>(op).run(pool, adapters);
}

}  // namespace baton::BATON_ISA
