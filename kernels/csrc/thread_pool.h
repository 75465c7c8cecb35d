// Runs the tasks of one op on several threads.
//
// Each thread starts on a contiguous share of the tasks, and then takes from the end of its neighbours' shares. An
// op is over when its tasks are, so a thread that the system has paused between tasks delays nobody.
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
  int holds = -1;  // for an op to note what `data` holds; -1 when the op starts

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

  int threads() const { return int(lanes.size()); }
  int width() const { return active.load(std::memory_order_relaxed); }
  // Threads beyond `width` go to sleep at once.
  void set_width(int width);
  // Memory that outlives one `run`, until the next call.
  char* shared_scratch(size_t bytes);

  template <class Body>
  void run(int tasks, size_t scratch_bytes, Body body) {
    dispatch(tasks, scratch_bytes, &body,
             [](void* erased, int task, Scratch& scratch) { (*static_cast<Body*>(erased))(task, scratch); });
  }

  // For light work on each row: a few rows are not worth waking a thread.
  template <class Body>
  void run_rows(int rows, size_t scratch_bytes, Body body) {
    constexpr int kRows = 8;
    run((rows + kRows - 1) / kRows, scratch_bytes, [&](int task, Scratch& scratch) {
      for (int row = task * kRows; row < rows && row < (task + 1) * kRows; row++) body(row, scratch);
    });
  }

 private:
  using Call = void (*)(void*, int, Scratch&);

  struct alignas(128) Lane {
    std::atomic<uint64_t> share{0};  // next task in the low half, end in the high half
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;
    alignas(128) Scratch scratch;
    uint64_t last_op = 0;
  };

  void dispatch(int tasks, size_t scratch_bytes, void* body, Call call);
  void work(int self);
  void help(int self);
  void wake(Lane& lane);

  std::vector<Lane> lanes;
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
