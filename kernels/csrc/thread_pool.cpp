#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <new>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

// An idle thread spins long enough to bridge two ops, and no longer: the gateway and its clients need the cores too.
constexpr auto kSpin = std::chrono::microseconds(300);
constexpr int kNeighbours = 3;
constexpr std::align_val_t kLine{64};

// One iteration of a spin wait. It yields now and then, because the awaited thread may be queued on this core.
void relax(unsigned turn) {
  if (turn % 128 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes a task from the front or the back of a share. Returns -1 if the share is empty.
int take(std::atomic<uint64_t>& share, bool front) {
  uint64_t seen = share.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    if (share.compare_exchange_weak(seen, front ? seen + 1 : seen - (1ull << 32), std::memory_order_acquire)) {
      return front ? int(uint32_t(seen)) : int(seen >> 32) - 1;
    }
  }
  return -1;
}

}  // namespace

Scratch::~Scratch() { operator delete(data, kLine); }

void Scratch::reserve(size_t wanted) {
  if (wanted <= bytes) return;
  operator delete(std::exchange(data, static_cast<char*>(operator new(wanted, kLine))), kLine);
  bytes = wanted;
}

#if defined(__x86_64__)
FlushDenormals::FlushDenormals() : saved(_mm_getcsr()) { _mm_setcsr(0x9fc0); }
FlushDenormals::~FlushDenormals() { _mm_setcsr(unsigned(saved)); }
#elif defined(__aarch64__)
FlushDenormals::FlushDenormals() {
  asm volatile("mrs %0, fpcr" : "=r"(saved));
  asm volatile("msr fpcr, %0" : : "r"(uint64_t(1) << 24));
}
FlushDenormals::~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved)); }
#else
FlushDenormals::FlushDenormals() : saved(0) {}
FlushDenormals::~FlushDenormals() = default;
#endif

ThreadPool::ThreadPool(int threads) : slots(std::max(1, threads)) {
  for (int self = 1; self < threads; self++) helpers.emplace_back([this, self] { helper_loop(self); });
}

ThreadPool::~ThreadPool() {
  stopping = true;
  for (ThreadSlot& slot : slots) wake(slot);
  for (std::thread& helper : helpers) helper.join();
}

void ThreadPool::set_width(int wanted) {
  wanted = std::clamp(wanted, 1, threads());
  if (wanted != width()) active = wanted;
}

char* ThreadPool::shared_scratch(size_t bytes) {
  shared.reserve(bytes);
  return shared.data;
}

void ThreadPool::wake(ThreadSlot& slot) {
  if (!slot.asleep.exchange(false)) return;
  { std::lock_guard lock(slot.mutex); }  // so that the helper is either before its check or in its wait
  slot.wake.notify_one();
}

void ThreadPool::dispatch(int tasks, size_t scratch_bytes, void* erased, Call function) {
  for (ThreadSlot& slot : slots) slot.scratch.reserve(scratch_bytes);
  int used = std::min(width(), tasks);
  if (used <= 1) {
    slots[0].scratch.holds = -1;
    for (int task = 0; task < tasks; task++) function(erased, task, slots[0].scratch);
    return;
  }
  body = erased, call = function, op++;
  unfinished.store(tasks, std::memory_order_relaxed);
  for (int slot = 0; slot < used; slot++) {
    uint64_t begin = uint64_t(tasks) * slot / used, end = uint64_t(tasks) * (slot + 1) / used;
    slots[slot].share.store(begin | end << 32, std::memory_order_release);
  }
  published = op;
  for (int slot = 1; slot < used; slot++) {
    if (slots[slot].asleep) wake(slots[slot]);
  }
  work(0);
  for (unsigned turn = 1; unfinished.load(std::memory_order_acquire); turn++) relax(turn);
}

void ThreadPool::work(int self) {
  ThreadSlot& mine = slots[self];
  int done = 0;
  // Helpers steal only from neighbours, or an op would cost O(threads^2). Thread 0 scans all, so no task is left.
  for (int offset = 0, reach = self ? std::min(threads(), kNeighbours + 1) : threads(); offset < reach; offset++) {
    for (int task; (task = take(slots[(self + offset) % threads()].share, offset == 0)) >= 0; done++) {
      if (std::exchange(mine.last_op, op) != op) mine.scratch.holds = -1;
      call(body, task, mine.scratch);
    }
  }
  if (done) unfinished.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::helper_loop(int self) {
  FlushDenormals mode;
  ThreadSlot& slot = slots[self];
  uint64_t seen = 0;
  auto has_work = [&] { return published != seen && self < width(); };
  while (!stopping) {
    auto deadline = Clock::now() + kSpin;
    for (unsigned turn = 1; !has_work() && self < width(); turn++) {
      relax(turn);
      if (turn % 128 == 0 && Clock::now() > deadline) break;
    }
    if (has_work()) {
      seen = published;
      work(self);
      continue;
    }
    std::unique_lock lock(slot.mutex);
    slot.asleep = true;
    if (!has_work() && !stopping) slot.wake.wait(lock, [&] { return !slot.asleep; });
    slot.asleep = false;
  }
}

}  // namespace baton
