// out = in + the weighted outputs of each row's chosen experts.
//
// A row chooses by sigmoid score plus selection bias, ties going to the lowest expert. Its weights are summed,
// and its outputs added, in ascending order of expert.
#pragma once

#include "linear.h"

namespace baton::BATON_ISA {

inline void experts(ThreadPool& pool, const Experts& op, int rows) {
  struct Score {
    float value, biased;
    int expert;
  };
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
  int count = int(op.down.size());
  std::vector<Score> scores(count);
  std::vector<Assigned> assigned(count);

  for (int row = 0; row < rows; row++) {
    std::memcpy(op.out[row], op.in[row], op.in.width * sizeof(float));
    for (int at = 0; at < count; at += kLanes) {
      Vec values = sigmoid(load_first(op.router_logits[row] + at, count - at));
      for (int expert = at; expert < std::min(count, at + kLanes); expert++) {
        float value = values[expert - at], biased = value + op.selection_bias[expert];
        scores[expert] = {value, std::isnan(biased) ? INFINITY : biased, expert};  // NaN has no order
      }
    }
    auto chosen = scores.begin() + op.chosen;
    std::partial_sort(scores.begin(), chosen, scores.end(), [](const Score& a, const Score& b) {
      return a.biased != b.biased ? a.biased > b.biased : a.expert < b.expert;
    });
    std::sort(scores.begin(), chosen, [](const Score& a, const Score& b) { return a.expert < b.expert; });
    float total = 0;
    for (auto score = scores.begin(); score != chosen; ++score) total += score->value;
    for (auto score = scores.begin(); score != chosen; ++score) {
      assigned[score->expert].rows.push_back({row});
      assigned[score->expert].weights.push_back({score->value / total});
    }
  }

  for (int expert = 0; expert < count; expert++) {
    const auto& [mine, weights] = assigned[expert];
    if (mine.empty()) continue;
    Linear up, down;
    up.in = op.in, up.in_rows = &mine[0].index, up.norm = op.norm, up.matrix = op.gate_up[expert];
    up.out = down.in = op.hidden;
    down.matrix = op.down[expert], down.row_scales = &weights[0].value;
    down.residual = down.out = op.out, down.out_rows = up.in_rows;
    linear(pool, up, int(mine.size()));
    linear(pool, down, int(mine.size()));
  }
}

}  // namespace baton::BATON_ISA
