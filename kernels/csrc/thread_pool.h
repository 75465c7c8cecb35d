// A work-stealing thread pool that runs the tasks of one op at a time.
//
// Each thread starts on a contiguous share of the tasks, and then steals from the end of its neighbours' shares. An
// op ends when its tasks do, with no barrier, so a thread that is descheduled between tasks delays nobody.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace baton {

// A thread's own memory, aligned to a cache line.
struct Scratch {
  char* data = nullptr;
  size_t bytes = 0;
  int holds = -1;  // lets an op's tasks reuse what `data` holds; reset to -1 for each op

  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch();
  void reserve(size_t wanted);
};

// Flushes denormals to zero on this thread while it lives. Every thread that does arithmetic holds one.
class FlushDenormals {
  uint64_t saved;

 public:
  FlushDenormals();
  ~FlushDenormals();
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return int(slots.size()); }
  int width() const { return active.load(std::memory_order_relaxed); }
  // Sets how many threads take part in an op. The others go to sleep at once.
  void set_width(int width);
  // Returns memory that all threads share across `run`s. It is valid until the next call of this function.
  char* shared_scratch(size_t bytes);

  template <class Body>
  void run(int tasks, size_t scratch_bytes, Body body) {
    dispatch(tasks, scratch_bytes, &body,
             [](void* erased, int task, Scratch& scratch) { (*static_cast<Body*>(erased))(task, scratch); });
  }

  // Runs light work on each row, several rows to a task, because a few rows are not worth waking a thread.
  template <class Body>
  void run_rows(int rows, size_t scratch_bytes, Body body) {
    constexpr int kRows = 8;
    run((rows + kRows - 1) / kRows, scratch_bytes, [&](int task, Scratch& scratch) {
      for (int row = task * kRows; row < rows && row < (task + 1) * kRows; row++) body(row, scratch);
    });
  }

 private:
  using Call = void (*)(void*, int, Scratch&);

  struct alignas(128) ThreadSlot {
    std::atomic<uint64_t> share{0};  // next task in the low half, end in the high half
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;
    alignas(128) Scratch scratch;
    uint64_t last_op = 0;
  };

  void dispatch(int tasks, size_t scratch_bytes, void* body, Call call);
  void work(int self);
  void helper_loop(int self);
  void wake(ThreadSlot& slot);

  std::vector<ThreadSlot> slots;  // the first belongs to the calling thread
  std::vector<std::thread> helpers;
  Scratch shared;
  // `body` and `call` are read only by a thread that holds a task, and so cannot change under it.
  alignas(128) void* body = nullptr;
  Call call = nullptr;
  uint64_t op = 0;
  std::atomic<uint64_t> published{0};
  std::atomic<int> active{1};
  std::atomic<bool> stopping{false};
  alignas(128) std::atomic<int> unfinished{0};
};

}  // namespace baton
