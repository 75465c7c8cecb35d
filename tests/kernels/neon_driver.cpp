// Runs the model of test_neon.py on the NEON kernels, where no Python for Arm is at hand.
// Usage: neon_driver DTYPE KV_DTYPE THREADS CHUNK MATRIX_TYPE DOT_PRODUCT, in a folder of weights.
// Writes `logits` and `picks` there.
#include <cstring>
#include <deque>
#include <fstream>
#include <iterator>
#include <numeric>

#include "program.h"

using namespace baton;

constexpr int kTokens = 300, kHidden = 72, kWide = 83, kHead = 24, kStride = 320, kBlocks = 19;

std::deque<std::string> memory;

const char* file(const char* name) {
  std::ifstream stream(name, std::ios::binary);
  return memory.emplace_back(std::istreambuf_iterator<char>(stream), std::istreambuf_iterator<char>()).data();
}

Rows rows(int width) {
  return {reinterpret_cast<float*>(memory.emplace_back(kTokens * kStride * sizeof(float), 0).data()), width, kStride};
}

int main(int, char** arguments) {
  Type type = Type(std::stoi(arguments[1]));
  int threads = std::stoi(arguments[3]), size = std::stoi(arguments[4]);
  Cache cache{nullptr, Type(std::stoi(arguments[2])), type, 0, kBlocks, kPanel, 1, kHead};
  cache.block_stride = cache.slab_bytes();
  cache.data = memory.emplace_back(kBlocks * cache.block_stride, char(0xff)).data();
  const Kernels& kernels = *available_kernels()[0];
  if (std::strcmp(kernels.name, "neon")) return 1;

  bool dot_product = std::stoi(arguments[6]) && kernels.has_dot_product();
  auto matrix = [&](const char* name, int outputs, int inputs, bool gated = false) {
    return Matrix{file(name), Type(std::stoi(arguments[5])), outputs, inputs, gated, dot_product};
  };
  if (std::stoi(arguments[6]) && !dot_product) return 2;

  Program program(kernels, cache, kTokens, kTokens, threads);
  Norm norm{reinterpret_cast<const float*>(file("norm")), kHidden, 1e-5f};
  Matrix table{file("table"), type, kTokens, kHidden};
  Rows x = rows(kHidden), angles = rows(2), qkv = rows(5 * kHead), queries = rows(kHidden), attended = rows(kHidden),
       hidden = rows(kWide), y = rows(kHidden), logits = rows(kTokens);
  program.add_embedding(table, x);
  program.add_angles({{{1.f}, 1.f}}, angles);
  program.add_linear({x, norm, matrix("qkv", 5 * kHead, kHidden), nullptr, {}, qkv});
  program.add_cache_write({qkv, angles, queries, {}, {}, 0});
  program.add_attention({queries, attended, 0, 0});
  program.add_linear({attended, norm, matrix("gate_up", kWide, kHidden, true), nullptr, {}, hidden});
  program.add_linear({hidden, {}, matrix("down", kHidden, kWide), nullptr, x, y});
  program.add_logits({y, norm, matrix("head", kTokens, kHidden), nullptr, {}, logits});

  std::vector<int> tokens(kTokens), blocks(kBlocks);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ofstream logits_file("logits", std::ios::binary), picks_file("picks");
  Draw greedy;
  greedy.logprobs = 0;
  for (int done = 0; done < kTokens; done += size) {
    int count = std::min(size, kTokens - done);
    Chunk chunk{{tokens.begin() + done, tokens.begin() + done + count}, done, blocks, 0, count};
    auto picks = program.run({chunk}, std::vector<Draw>(count, greedy)).picks;
    for (int row = 0; row < count; row++) {
      logits_file.write(reinterpret_cast<char*>(logits[row]), kTokens * sizeof(float));
      picks_file << picks[row].token << ' ' << picks[row].logprob << '\n';
    }
  }
}
