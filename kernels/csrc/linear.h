// The fused linear op: out = residual + row_scale * activation(rms_norm(in) @ matrix + bias + lora).
//
// A task is a block of rows times four panels, so threads divide the outputs and never a sum. The reduction order is
// that of the `Matmul` class, from dense.h or grouped.h, which provides:
//   left_bytes, prepare  the size of a block of packed activations, and the packing of one row into it
//   multiply             fills sums[row][kTaskColumns] for some panels, and prefetches `next_panel`
//   scaled               applies the row's activation scale to a sum, if `multiply` has not
#pragma once

#include "dense.h"
#include "elementwise.h"
#include "grouped.h"
#include "lora.h"

namespace baton::BATON_ISA {

template <class Matmul>
class LinearKernel {
  static constexpr int kMaxRows = 192, kMinRows = 48;  // in a block, when there are several
  static constexpr int kRowsAhead = 12;

  // With many rows the threads divide the rows. With few, they divide the panels.
  static int rows_per_block(int rows, int threads) {
    return ceil_div(rows, std::max(ceil_div(rows, kMaxRows), std::min(threads, rows / kMinRows)));
  }

  const Linear& op;
  const int rows, threads, block_rows = rows_per_block(rows, threads), blocks = ceil_div(rows, block_rows);
  const Matmul matmul{op.matrix, block_rows};

  void prepare(char* left, int row, float* row_buffer) const {
    const float* x = op.in[op.in_rows ? op.in_rows[row] : row];
    matmul.prepare(left, row % block_rows, normalized(x, op.matrix.inputs, op.norm), row_buffer);
  }

  // Finishes a task's sums and writes them. `activate(gate, up)` may call `up()` for the values of a gated matrix's up panel.
  template <class Activate>
  BATON_INLINE void write_rows(const float* sums, const float* deltas, const char* left, int first, int count,
                               int first_panel, int panels, Activate activate) const {
    const Linear op = this->op;  // a copy, which no store can alias
    const int interleave = op.matrix.gated ? 2 : 1;
    const int begin = first_panel / interleave * kPanel, columns = std::min(panels / interleave * kPanel, op.matrix.outputs - begin);
    auto target_of = [&](int row) { return op.out_rows ? op.out_rows[row] : row; };
    Vec biases[2][kTaskColumns / kLanes];
    for (int at = 0; at < columns; at += kLanes) {
      auto own = [&](Vector bias) {  // adding -0 changes no bit
        return bias.data ? load_first(bias.data + begin + at, columns - at) : -Vec{};
      };
      biases[0][at / kLanes] = own(op.bias), biases[1][at / kLanes] = own(op.up_bias);
    }
    for (int row = first; row < first + count; row++) {
      if (row + kRowsAhead < first + count) {  // a task's share of each row is too short for the hardware to foresee
        prefetch(op.out[target_of(row + kRowsAhead)] + begin, columns);
        if (op.residual.data) prefetch(op.residual[target_of(row + kRowsAhead)] + begin, columns);
      }
      const int target = target_of(row);
      float* out = op.out[target] + begin;
      const float* residual = op.residual.data ? op.residual[target] + begin : nullptr;
      for (unsigned at = 0; at < unsigned(columns); at += kLanes) {
        const size_t place = (row - first) * kTaskColumns + at / kPanel * kPanel * interleave + at % kPanel;
        auto biased = [&](int up) __attribute__((always_inline)) {
          const Vec value = matmul.scaled(load(sums + place + up * kPanel), left, row - first) + biases[up][at / kLanes];
          return deltas ? value + load(deltas + place + up * kPanel) : value;
        };
        Vec value = activate(biased(0), [&]() __attribute__((always_inline)) { return biased(1); });
        if (op.row_scales) value *= op.row_scales[row];
        if (residual) value += load(residual + at);
        store_first(out + at, value, columns - at);
      }
    }
  }

  // The common cases get loops of their own, with no branch on the activation inside.
  void epilogue(const float* sums, const float* deltas, const char* left, int first, int count, int first_panel, int panels) const {
    auto write = [&](auto activate) __attribute__((always_inline)) {
      write_rows(sums, deltas, left, first, count, first_panel, panels, activate);
    };
    const Activation activation = op.activation;
    const bool gated = op.matrix.gated, gate_is_up = op.gate_is_up, has_up = gated || gate_is_up;
    if (!has_up && activation.kind == Activation::Kind::identity) return write([](Vec value, auto) { return value; });
    if (!has_up && activation.kind == Activation::Kind::gelu) return write([](Vec value, auto) { return gelu(value); });
    write([=](Vec gate, auto up) __attribute__((always_inline)) { return glu(activation, gate, gated ? up() : gate_is_up ? gate : splat(1)); });
  }

 public:
  LinearKernel(const Linear& op, int rows, int threads) : op(op), rows(rows), threads(threads) {}

  void run(ThreadPool& pool) const {
    const int parts = ceil_div(threads, blocks), pairs = op.matrix.panels() / 2;
    const int tasks_per_part = ceil_div(2 * ceil_div(pairs, parts), kTaskPanels);
    LoraKernel lora(op.lora, op.slots, rows, block_rows);
    lora.shrink(pool, op.in, op.in_rows, op.norm);
    const size_t sums_bytes = size_t(1 + lora.is_used()) * block_rows * kTaskColumns * sizeof(float);
    const size_t row_bytes = round_up(op.matrix.inputs, kGroupTerms) * sizeof(float);
    const size_t left_bytes = (matmul.left_bytes() + 63) / 64 * 64;

    // Where several threads would each prepare the same rows, they first prepare them together.
    char* shared = parts > 2 && rows > 2 ? pool.shared_scratch(blocks * left_bytes) : nullptr;
    if (shared) {
      pool.run(rows, row_bytes, [&](int row, Scratch& scratch) {
        prepare(shared + row / block_rows * left_bytes, row, reinterpret_cast<float*>(scratch.data));
      });
    }
    size_t scratch_bytes = sums_bytes + (shared ? 0 : row_bytes + left_bytes);
    pool.run(blocks * parts * tasks_per_part, scratch_bytes, [&](int task, Scratch& scratch) {
      int block = task / tasks_per_part / parts, part = task / tasks_per_part % parts;
      int begin = pairs * part / parts * 2 + task % tasks_per_part * kTaskPanels, end = pairs * (part + 1) / parts * 2;
      if (begin >= end) return;
      int first = block * block_rows, count = std::min(block_rows, rows - first);
      int panels = std::min(kTaskPanels, end - begin);
      float* sums = reinterpret_cast<float*>(scratch.data);
      char* left = shared ? shared + block * left_bytes : scratch.data + sums_bytes + row_bytes;
      if (!shared && std::exchange(scratch.holds, block) != block) {
        float* row_buffer = reinterpret_cast<float*>(scratch.data + sums_bytes);
        for (int row = first; row < first + count; row++) prepare(left, row, row_buffer);
      }
      matmul.multiply(left, count, begin, panels, begin + kTaskPanels < end ? begin + kTaskPanels : begin, sums);
      float* deltas = lora.is_used() ? sums + block_rows * kTaskColumns : nullptr;
      if (deltas) lora.expand(block, count, begin, panels, deltas);
      epilogue(sums, deltas, left, first, count, begin, panels);
    });
  }
};

inline void linear(ThreadPool& pool, const Linear& op, int rows) {
  auto run = [&]<class Matmul>() { LinearKernel<Matmul>(op, rows, pool.width()).run(pool); };
  switch (op.matrix.type) {
    case Type::float32: return run.template operator()<DenseMatmul<Float32>>();
    case Type::bfloat16: return run.template operator()<DenseMatmul<Bfloat16>>();
    case Type::grouped: return run.template operator()<GroupedMatmul>();
    default: break;
  }
  if (op.matrix.dot_product) return run.template operator()<DenseMatmul<Int8Dot>>();
  run.template operator()<DenseMatmul<Int8Plain>>();
}

}  // namespace baton::BATON_ISA
