#include "thread_pool.h"

#include <atomic>
#include <chrono>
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
// only for helpers that have joined in, so one that has no core at the moment delays nobody, and
// helpers may come and go with the process's share of the cores.
class ThreadPool {
 public:
  ThreadPool(int threads, CoreShare share) : seats_(threads), share_(share) {
    for (int id = 1; id < threads; ++id) helpers_.emplace_back([this, id] { help(id); });
  }

  ~ThreadPool() {
    stopping_ = true;
    invited_ = 1;
    invite(seats_.size());
    for (std::thread& helper : helpers_) helper.join();
  }

  int allowed() const { return share_.of(seats_.size()); }

  void run(int64_t count, Task task, const void* context) {
    task_ = task;
    context_ = context;
    count_ = count;
    owners_ = threads();
    for (int id = 0; id < owners_; ++id) {
      seats_[id].next.store(count * id / owners_, std::memory_order_relaxed);
      seats_[id].end = count * (id + 1) / owners_;
    }
    open_ = true;
    invited_ = 1;
    work(0);
    open_ = false;
    while (!spin_until(kSpin, [&] { return joined_ == 0; })) std::this_thread::yield();
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  struct Seat {
    alignas(kCacheLine) std::atomic<int64_t> next;
    int64_t end;
    alignas(kCacheLine) std::atomic<uint32_t> invitations = 0;
  };

  int threads() const { return std::min<int64_t>(allowed(), count_); }

  void invite(int threads) {
    for (int id = invited_; id < threads; ++id) {
      ++seats_[id].invitations;
      seats_[id].invitations.notify_one();
    }
    invited_ = threads;
  }

  // Whether thread `id` takes another item. The caller's always does, and calls in the others.
  bool goes_on(int id) {
    if (id == 0) invite(threads());
    return id == 0 || id < allowed();
  }

  void work(int id) try {
    for (int i = 0; i < owners_; ++i) {
      Seat& seat = seats_[(id + i) % owners_];
      for (int64_t item; goes_on(id) && (item = seat.next++) < seat.end;) task_(context_, item);
    }
  } catch (...) {
    std::lock_guard lock(failure_mutex_);
    failure_ = std::current_exception();
  }

  void help(int id) {
    std::atomic<uint32_t>& invitations = seats_[id].invitations;
    for (uint32_t seen = 0; !stopping_;) {
      spin_until(kSpin, [&] { return invitations != seen || id >= allowed(); });
      invitations.wait(seen);
      seen = invitations;
      ++joined_;
      if (open_) work(id);
      --joined_;
    }
  }

  std::vector<Seat> seats_;
  CoreShare share_;
  std::vector<std::thread> helpers_;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  int owners_ = 0, invited_ = 0;
  std::atomic<bool> open_ = false, stopping_ = false;
  alignas(kCacheLine) std::atomic<int> joined_ = 0;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
};

std::mutex pool_mutex;
ThreadPool* pool = nullptr;  // Left alive at exit, when a step may still be running.

}  // namespace

void set_threads(int threads, CoreShare share) {
  std::lock_guard lock(pool_mutex);
  delete std::exchange(pool, nullptr);
  if (threads > 1) pool = new ThreadPool(threads, share);
}

int64_t task_size(int64_t items, int64_t most) {
  std::lock_guard lock(pool_mutex);
  return std::clamp<int64_t>(items / (pool ? pool->allowed() : 1), 1, most);
}

void run_tasks(int64_t count, Task task, const void* context) {
  if (count > 1) {
    std::lock_guard lock(pool_mutex);
    if (pool) return pool->run(count, task, context);
  }
  for (int64_t item = 0; item < count; ++item) task(context, item);
}

}  // namespace baton
