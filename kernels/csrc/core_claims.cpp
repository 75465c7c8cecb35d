#include "core_claims.h"

#include <chrono>

namespace baton {
namespace {

constexpr int64_t kLifetime = 500'000;

int64_t now() {
  using namespace std::chrono;
  return duration_cast<microseconds>(steady_clock::now().time_since_epoch()).count();
}

// A time beyond any lifetime was written under another clock: before a reboot, or on another host.
bool live(int64_t until, int64_t time) { return until > time && until < time + 2 * kLifetime; }

}  // namespace

void CoreClaims::renew() {
  int64_t time = now();
  if (live(mine.until, time) && mine.until > time + kLifetime * 9 / 10) return;  // spare the others' caches
  mine.cores = cores;
  mine.until = time + kLifetime;
}

void CoreClaims::release() { mine.until = 0; }

int CoreClaims::rivals() const {
  int64_t time = now();
  int count = 0;
  for (const Claim& claim : table) count += &claim != &mine && live(claim.until, time) && claim.cores & cores;
  return count;
}

}  // namespace baton
