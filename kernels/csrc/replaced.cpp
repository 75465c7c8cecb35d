#include "replaced.h"

#include <algorithm>
#include <map>

namespace baton {
namespace {

// Returns the ids of the rows that a slot replaces. The base model replaces none.
std::span<const int> own_ids(const Replaced& op, int slot) {
  if (!slot) return {};
  const int* header = reinterpret_cast<const int*>(op.parts[slot]);
  return {header + 1, size_t(header[0])};
}

Matrix own_rows(const Replaced& op, int slot) {
  return {op.parts[slot] + op.rows_offset, op.type, int(own_ids(op, slot).size()), op.in.width, false, false, {}};
}

void replace_embedding(const Kernels& kernels, const Replaced& op, int row, int slot, int token) {
  const auto ids = own_ids(op, slot);
  const auto found = std::lower_bound(ids.begin(), ids.end(), token);
  if (found != ids.end() && *found == token) kernels.look_up(own_rows(op, slot), int(found - ids.begin()), op.out[row]);
}

void scale(const Replaced& op, int row, int slot) {
  const float* weight = own_ids(op, slot).empty() ? op.weight.data : reinterpret_cast<const float*>(op.parts[slot] + op.rows_offset);
  const float* in = op.in[row];
  float* out = op.out[row];
  for (int start = 0, size = op.weight.size; start < op.out.width; start += size) {
    for (int at = 0; at < size; at++) out[start + at] = in[start + at] * weight[at];
  }
}

void replace_logits(const Kernels& kernels, ThreadPool& pool, const Replaced& op, std::span<const int> slots) {
  std::map<int, std::vector<int>> rows_of_slots;
  for (size_t row = 0; row < slots.size(); row++) {
    if (!own_ids(op, slots[row]).empty()) rows_of_slots[slots[row]].push_back(int(row));
  }
  for (const auto& entry : rows_of_slots) {
    const auto ids = own_ids(op, entry.first);
    const std::vector<int>& rows = entry.second;
    Linear linear{};
    linear.in = op.in, linear.in_rows = rows.data(), linear.out = op.own_logits;
    linear.matrix = own_rows(op, entry.first), linear.activation.kind = Activation::Kind::identity;
    kernels.linear(pool, linear, int(rows.size()));
    pool.run_rows(int(rows.size()), 0, [&](int row, Scratch&) {
      for (size_t at = 0; at < ids.size(); at++) op.out[rows[row]][ids[at]] = op.own_logits[row][at];
    });
  }
}

}  // namespace

void run_replaced(const Kernels& kernels, ThreadPool& pool, const Replaced& op, std::span<const int> slots,
                  std::span<const int> tokens) {
  if (op.kind == Replaced::Kind::logits) return replace_logits(kernels, pool, op, slots);
  pool.run_rows(int(slots.size()), 0, [&](int row, Scratch&) {
    op.kind == Replaced::Kind::scale ? scale(op, row, slots[row]) : replace_embedding(kernels, op, row, slots[row], tokens[row]);
  });
}

}  // namespace baton
