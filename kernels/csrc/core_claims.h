// How the workers on one host share its cores: a table in a file that all of them map.
//
// A busy worker renews its claim at every op, and counts the live claims of others on the same cores. Claims
// expire, so that a frozen or dead worker keeps nothing.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

namespace baton {

class CoreClaims {
 public:
  struct Claim {
    std::atomic<int64_t> until;  // microseconds of the host's monotonic clock
    std::atomic<uint64_t> cores;  // a bit for each core, modulo 64
  };

  CoreClaims(std::span<Claim> table, int slot, uint64_t cores) : table(table), mine(table[slot]), cores(cores) {}

  void renew();
  void release();
  int rivals() const;

 private:
  std::span<Claim> table;
  Claim& mine;
  uint64_t cores;
};

}  // namespace baton
