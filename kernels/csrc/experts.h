// A mixture of experts (MoE): choosing each row's experts, and running each expert on the rows that chose it.
//
// Ties go to the lowest expert. Scores are summed, and outputs added, in ascending order of expert.
#pragma once

#include "linear.h"

namespace baton::BATON_ISA {

struct Candidate {
  float score, rank;
  int expert;
};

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
  std::partial_sort(candidates, candidates + top_k, candidates + count, [](const Candidate& a, const Candidate& b) {
    return a.rank != b.rank ? a.rank > b.rank : a.expert < b.expert;
  });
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
  pool.run_rows(rows, op.logits.width * sizeof(Candidate), [&](int row, Scratch& scratch) {
    route_row(op, row, reinterpret_cast<Candidate*>(scratch.data));
  });
}

inline void experts(ThreadPool& pool, const Experts& op, int rows) {
  struct Row {
    int index;
  };
  struct Weight {
    float value;
  };
  struct Assigned {
    std::vector<Row> rows;
    std::vector<Weight> weights;
  };
  const int count = int(op.down.size()), top_k = op.route.width / 2;
  const size_t row_bytes = op.out.width * sizeof(float);
  std::vector<Assigned> assigned(count);
  for (int row = 0; row < rows; row++) {
    op.onto.data ? std::memcpy(op.out[row], op.onto[row], row_bytes) : std::memset(op.out[row], 0, row_bytes);
    for (int at = 0; at < top_k; at++) {
      Assigned& expert = assigned[int(op.route[row][at])];
      expert.rows.push_back({row});
      expert.weights.push_back({op.route[row][top_k + at]});
    }
  }
  for (int expert = 0; expert < count; expert++) {
    const auto& [mine, weights] = assigned[expert];
    if (mine.empty()) continue;
    Linear up = op.gate_up[expert], down = op.down[expert];
    up.in_rows = down.out_rows = &mine[0].index, down.row_scales = &weights[0].value;
    linear(pool, up, int(mine.size()));
    linear(pool, down, int(mine.size()));
  }
}

}  // namespace baton::BATON_ISA
