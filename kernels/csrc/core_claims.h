// Lets the workers on one host share its cores, through a table in a file that all of them map.
//
// A busy worker renews its claim before every op, and counts other workers' live claims on the same cores. Claims
// expire, so that a frozen or dead worker holds no cores.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

namespace baton {

class CoreClaims {
 public:
  static constexpr int kWords = 15;  // so that a claim fills two cache lines

  struct Claim {
    std::atomic<int64_t> until;  // microseconds of the host's monotonic clock
    std::atomic<uint64_t> cores[kWords];  // a bit for each core
  };

  CoreClaims(std::span<Claim> table, int slot, std::span<const int> cores);

  void renew();
  void release();
  int count_contenders() const;

 private:
  std::span<Claim> table;
  Claim& mine;
  uint64_t cores[kWords] = {};
};

}  // namespace baton
