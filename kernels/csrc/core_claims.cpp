#include "core_claims.h"

#include <chrono>

namespace baton {
namespace {

constexpr int64_t kLifetime = 500'000;  // microseconds

int64_t now() {
  using namespace std::chrono;
  return duration_cast<microseconds>(steady_clock::now().time_since_epoch()).count();
}

// An expiry too far in the future was written under another clock: before a reboot, or on another host.
bool live(int64_t until, int64_t time) { return until > time && until < time + 2 * kLifetime; }

}  // namespace

CoreClaims::CoreClaims(std::span<Claim> table, int slot, std::span<const int> own) : table(table), mine(table[slot]) {
  for (int core : own) cores[core / 64 % kWords] |= uint64_t(1) << core % 64;
}

void CoreClaims::renew() {
  int64_t time = now();
  if (live(mine.until, time) && mine.until > time + kLifetime * 9 / 10) return;  // spare the readers' CPU caches
  for (int word = 0; word < kWords; word++) mine.cores[word] = cores[word];
  mine.until = time + kLifetime;
}

void CoreClaims::release() { mine.until = 0; }

int CoreClaims::count_contenders() const {
  int64_t time = now();
  int count = 0;
  for (const Claim& claim : table) {
    if (&claim == &mine || !live(claim.until, time)) continue;
    uint64_t shared = 0;
    for (int word = 0; word < kWords; word++) shared |= claim.cores[word] & cores[word];
    count += shared != 0;
  }
  return count;
}

}  // namespace baton
