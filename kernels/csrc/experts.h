// Mixture of experts (MoE): top-k routing, and one linear op for each expert over the rows that chose it.
//
// Reduction order: scores are summed, and outputs added, in ascending order of expert. Ties go to the lowest expert.
#pragma once

#include "linear.h"

namespace baton::BATON_ISA {

struct Candidate {
  float score, rank;
  int expert;
};

inline bool ranks_before(const Candidate& a, const Candidate& b) {
  return a.rank != b.rank ? a.rank > b.rank : a.expert < b.expert;
}

// Grouped top-k, as in DeepSeek-V3: masks all but the `top_groups` groups whose best two experts rank highest.
inline void mask_groups(const Route& op, Candidate* candidates, Candidate* groups) {
  const int size = op.logits.width / op.groups;
  for (int group = 0; group < op.groups; group++) {
    Candidate* own = candidates + group * size;
    std::partial_sort(own, own + 2, own + size, ranks_before);
    groups[group] = {0, own[0].rank + own[1].rank, group};
  }
  std::sort(groups, groups + op.groups, ranks_before);
  for (int at = op.top_groups * size; at < op.groups * size; at++) {
    candidates[groups[at / size].expert * size + at % size].rank = -INFINITY;
  }
}

inline void route_row(const Route& op, int row, Candidate* candidates) {
  const int count = op.logits.width, top_k = op.out.width / 2;
  const float* logits = op.logits[row];
  float peak = logits[0];
  for (int expert = 1; expert < count; expert++) peak = logits[expert] > peak ? logits[expert] : peak;
  float total = 0;
  for (int at = 0; at < count; at += kLanes) {
    Vec given = load_first(logits + at, count - at);
    Vec scores = op.sigmoid ? sigmoid(given) : exp2((given - peak) * kLog2E);
    for (int expert = at; expert < std::min(count, at + kLanes); expert++) {
      float score = scores[expert - at], rank = op.sigmoid ? score : logits[expert];
      if (op.selection_bias.data) rank += op.selection_bias.data[expert];
      candidates[expert] = {score, rank != rank ? INFINITY : rank, expert};  // NaN has no order
      total += score;
    }
  }
  if (op.top_groups < op.groups) mask_groups(op, candidates, candidates + count);
  std::partial_sort(candidates, candidates + top_k, candidates + count, ranks_before);
  std::sort(candidates, candidates + top_k, [](const Candidate& a, const Candidate& b) { return a.expert < b.expert; });
  if (op.normalize) {
    total = 0;
    for (int at = 0; at < top_k; at++) total += candidates[at].score;
  } else if (op.sigmoid) {
    total = 1;
  }
  for (int at = 0; at < top_k; at++) {
    const auto [score, rank, expert] = candidates[at];
    op.out[row][at] = float(expert);
    op.out[row][top_k + at] = score / total * (op.scales.data ? op.scales.data[expert] : 1);
  }
}

inline void route(ThreadPool& pool, const Route& op, int rows) {
  pool.run_rows(rows, (op.logits.width + op.groups) * sizeof(Candidate), [&](int row, Scratch& scratch) {
    route_row(op, row, reinterpret_cast<Candidate*>(scratch.data));
  });
}

inline void experts(ThreadPool& pool, const Experts& op, const int* slots, int rows) {
  struct Assigned {
    std::vector<IsaLocal<int>> rows, hidden_rows, slots;
    std::vector<IsaLocal<float>> weights;
  };
  const int count = int(op.linears.size()), top_k = op.route.width / 2;
  const Rows& out = op.linears[0].out;
  const size_t row_bytes = out.width * sizeof(float);
  std::vector<Assigned> assigned(count);
  for (int row = 0; row < rows; row++) {
    if (op.down) op.onto.data ? std::memcpy(out[row], op.onto[row], row_bytes) : std::memset(out[row], 0, row_bytes);
    for (int at = 0; at < top_k; at++) {
      Assigned& expert = assigned[int(op.route[row][at])];
      expert.rows.push_back({row});
      expert.hidden_rows.push_back({row * top_k + at});
      if (slots) expert.slots.push_back({slots[row]});
      expert.weights.push_back({op.route[row][top_k + at]});
    }
  }
  for (int expert = 0; expert < count; expert++) {
    const auto& [token_rows, hidden_rows, own_slots, weights] = assigned[expert];
    if (token_rows.empty()) continue;
    Linear own = op.linears[expert];
    own.in_rows = &token_rows[0].value, own.out_rows = &hidden_rows[0].value;
    if (slots) own.slots = &own_slots[0].value;
    if (op.down) std::swap(own.in_rows, own.out_rows), own.row_scales = &weights[0].value;
    linear(pool, own, int(token_rows.size()));
  }
}

}  // namespace baton::BATON_ISA
