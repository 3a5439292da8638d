#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "spin.h"

namespace baton {
namespace {

// Long enough to bridge the gap between two kernels, short enough to leave an idle core alone.
constexpr auto kSpin = std::chrono::microseconds(100);

// Each thread owns a range of the items and then helps with the others' ranges. The caller waits
// only for helpers that have joined in, so one that has no core at the moment delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : ranges_(threads) {
    for (int id = 1; id < threads; ++id) helpers_.emplace_back([this, id] { help(id); });
  }

  ~ThreadPool() {
    stopping_ = true;
    announce();
    for (std::thread& helper : helpers_) helper.join();
  }

  void run(int64_t count, Task task, const void* context) {
    task_ = task;
    context_ = context;
    int64_t threads = ranges_.size();
    for (int64_t id = 0; id < threads; ++id) {
      ranges_[id].next.store(count * id / threads, std::memory_order_relaxed);
      ranges_[id].end = count * (id + 1) / threads;
    }
    open_ = true;
    announce();
    work(0);
    open_ = false;
    while (!spin_until(kSpin, [&] { return joined_ == 0; })) std::this_thread::yield();
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  struct alignas(kCacheLine) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void announce() {
    ++round_;
    if (sleeping_ == 0) return;
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

  void work(size_t id) try {
    for (size_t i = 0; i < ranges_.size(); ++i) {
      Range& range = ranges_[(id + i) % ranges_.size()];
      for (int64_t item; (item = range.next++) < range.end;) task_(context_, item);
    }
  } catch (...) {
    std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }

  void help(int id) {
    for (uint64_t seen = 0; !stopping_;) {
      auto announced = [&] { return round_ != seen; };
      if (!spin_until(kSpin, announced)) {
        std::unique_lock lock(mutex_);
        ++sleeping_;
        wake_.wait(lock, announced);
        --sleeping_;
      }
      seen = round_;
      ++joined_;
      if (open_) work(id);
      --joined_;
    }
  }

  std::vector<Range> ranges_;
  std::vector<std::thread> helpers_;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<uint64_t> round_ = 0;
  std::atomic<bool> open_ = false, stopping_ = false;
  std::atomic<int> joined_ = 0, sleeping_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr failure_;
};

std::mutex pool_mutex;
ThreadPool* pool = nullptr;  // Left alive at exit, when a step may still be running.

}  // namespace

void set_threads(int threads) {
  std::lock_guard lock(pool_mutex);
  delete std::exchange(pool, nullptr);
  if (threads > 1) pool = new ThreadPool(threads);
}

void run_tasks(int64_t count, Task task, const void* context) {
  if (count > 1) {
    std::lock_guard lock(pool_mutex);
    if (pool) return pool->run(count, task, context);
  }
  for (int64_t item = 0; item < count; ++item) task(context, item);
}

}  // namespace baton
