// Embedding lookup. It reads a token's row from the GEMM layout (ops.h, `Matrix`), so tied embeddings are stored once.
#pragma once

#include "unpack.h"

namespace baton::BATON_ISA {

inline void look_up(const Matrix& table, int token, float* out) {
  const char* panel = table.data + token / kPanel * table.panel_bytes();
  const int output = token % kPanel;
  if (table.type != Type::grouped) {
    auto words = reinterpret_cast<const uint32_t*>(panel) + output;
    const int inputs = table.inputs;
    if (table.type == Type::float32) {
      for (int at = 0; at < inputs; at++, words += kPanel) store(out + at, *words);
    } else {  // an odd row's last store lands in its padding
      for (int at = 0; at < inputs; at += 2, words += kPanel) store(out + at, *words << 16), store(out + at + 1, *words & 0xffff0000);
    }
    return;
  }
  const Grouping& grouping = table.grouping;
  for (int first = 0; first < table.inputs; first += Grouping::kBlock) {
    const int terms = std::min(Grouping::kBlock, table.inputs - first), strips = ceil_div(terms, Grouping::kStrip);
    Unpacked block;
    block.unpack_codes(grouping.bits, panel + table.bytes_of(first), strips, Levels(grouping, 0));
    block.unpack_numbers(grouping, panel + table.bytes_of(first), strips);
    for (int at = 0; at < terms; at++) {
      float value = block.scales[at / grouping.size][output] * block.codes[at / 4][output][at % 4];
      out[first + at] = grouping.offsets == Number::none ? value : value + block.offsets[at / grouping.size][output];
    }
  }
}

}  // namespace baton::BATON_ISA
