#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <numeric>
#include <thread>
#include <vector>

#include "spin.h"
#include "survey.h"

namespace baton {
namespace {

// How long a thread spins before it sleeps: long enough to bridge the gap between two kernels, and
// short enough to leave an idle core alone.
constexpr auto kSpin = std::chrono::microseconds(100);

thread_local ThreadPool* current_pool = nullptr;

}  // namespace

// A pool's running threads: the caller, which is thread 0, and its helpers.
//
// Each thread owns a range of the items. When that is done, it steals the later half of another's,
// so that both still have consecutive items to prefetch. The caller waits only for helpers that
// have joined in, so they may come and go with the process's share of the cores. One that loses its
// core after it has joined in does hold the caller up.
//
// No thread calls the others one by one. Those that spin all watch one counter, and those that
// sleep are woken down a binary tree. Each has a flag of its own to say that it has joined in,
// because threads would take turns at a shared count.
class ThreadPool::Workers {
 public:
  Workers(int threads, CoreShare share) : states_(threads), share_(share) {
    try {
      for (int id = 1; id < threads; ++id) helpers_.emplace_back([this, id] { help(id); });
    } catch (...) {
      stop();  // Destroying a thread that has not been joined would end the process.
      throw;
    }
  }

  ~Workers() { stop(); }

  int allowed() const { return share_.of(states_.size()); }

  void run(int64_t count, Task task, const void* context) {
    task_ = task;
    context_ = context;
    count_ = count;
    const int owners = threads();
    for (int id = 0; id < owners; ++id)
      states_[id].range.store(Range::share(count, id, owners), std::memory_order_relaxed);
    open_ = true;
    invite(owners);
    work(0);
    open_ = false;
    auto busy = states_.begin();
    auto all_left = [&] {
      while (busy != states_.end() && !busy->joined) ++busy;
      return busy == states_.end();
    };
    while (!spin_until(kSpin, all_left)) std::this_thread::yield();
    if (abandoned_ && abandoned_.exchange(false)) work(0);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  struct ThreadState {
    alignas(kCacheLine) std::atomic<Range> range = Range{};  // what the thread has yet to take
    alignas(kCacheLine) std::atomic<int> asleep = false;
    alignas(kCacheLine) std::atomic<bool> joined = false;
  };

  void stop() {
    stopping_ = true;
    for (size_t id = 1; id < states_.size(); ++id) wake(id);
    for (std::thread& helper : helpers_) helper.join();
  }

  int threads() const { return std::min<int64_t>(allowed(), count_); }

  void invite(int threads) {
    invited_.store(threads, std::memory_order_relaxed);
    ++invitations_;
  }

  void wake(int id) {
    std::atomic<int>& asleep = states_[id].asleep;
    if (asleep && asleep.exchange(false)) asleep.notify_one();
  }

  // Whether thread `id` may take another item. Thread 0 always may, and it also invites any helpers
  // that the process's share of the cores now allows.
  bool may_continue(int id) {
    if (id == 0 && threads() != invited_) invite(threads());
    return id == 0 || id < allowed();
  }

  // Takes the later half of another thread's range. The result is empty if all ranges are.
  Range steal(int id) {
    for (size_t i = 1; i < states_.size(); ++i) {
      std::atomic<Range>& other = states_[(id + i) % states_.size()].range;
      for (Range left = other; !left.empty();) {
        const int32_t middle = std::midpoint(left.first, left.end);
        if (other.compare_exchange_weak(left, {left.first, middle})) return {middle, left.end};
      }
    }
    return {};
  }

  void work(int id) {
    std::atomic<Range>& own = states_[id].range;
    for (bool begins_run = true; may_continue(id);) {
      Range left = own;
      if (left.empty()) {
        if ((left = steal(id)).empty()) return;
        own = left.rest();  // The first item is kept back, so that it cannot be stolen to and fro.
        begins_run = true;
      } else if (!own.compare_exchange_weak(left, left.rest())) {
        continue;
      }
      for (int child : {2 * id + 1, 2 * id + 2})
        if (child < invited_) wake(child);
      compute({left.first, std::exchange(begins_run, false), left.rest().empty()});
    }
    if (!own.load().empty()) abandoned_ = true;
  }

  void compute(Item item) {
    try {
      task_(context_, item);
    } catch (...) {
      std::lock_guard lock(failure_mutex_);
      failure_ = std::current_exception();
    }
  }

  void help(int id) {
    std::atomic<int>& asleep = states_[id].asleep;
    for (uint32_t seen = 0; !stopping_;) {
      auto is_invited = [&] { return invitations_ != seen && id < invited_; };
      spin_until(kSpin, [&] { return is_invited() || id >= allowed(); });
      if (!is_invited()) {
        asleep = true;
        if (!stopping_ && !is_invited()) asleep.wait(true);
        asleep = false;
      }
      seen = invitations_;
      states_[id].joined = true;
      if (open_) work(id);
      states_[id].joined = false;
    }
  }

  std::vector<ThreadState> states_;
  CoreShare share_;
  std::vector<std::thread> helpers_;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  std::atomic<bool> open_ = false, stopping_ = false;
  // A helper has left with items. If it had stolen them, the caller may have missed them.
  std::atomic<bool> abandoned_ = false;
  alignas(kCacheLine) std::atomic<uint32_t> invitations_ = 0;
  std::atomic<int> invited_ = 0;  // the threads with a lower id
  alignas(kCacheLine) std::mutex failure_mutex_;
  std::exception_ptr failure_;
};

ThreadPool::ThreadPool() = default;
ThreadPool::~ThreadPool() = default;

void ThreadPool::resize(int threads, CoreShare share) {
  std::lock_guard lock(mutex_);
  workers_.reset();
  threads_ = std::max(1, threads);
  share_ = share;
}

int ThreadPool::allowed() {
  std::lock_guard lock(mutex_);
  return share_.of(threads_);
}

void ThreadPool::run(int64_t count, Task task, const void* context) {
  if (count > 1) {
    std::lock_guard lock(mutex_);
    if (!workers_ && threads_ > 1) workers_ = std::make_unique<Workers>(threads_, share_);
    if (workers_) return workers_->run(count, task, context);
  }
  Range::share(count, 0, 1).each([&](Item item) { task(context, item); });
}

PoolScope::PoolScope(ThreadPool& pool) : previous_(std::exchange(current_pool, &pool)) {}
PoolScope::~PoolScope() { current_pool = previous_; }

int allowed_threads() { return current_survey ? current_survey->threads : current_pool->allowed(); }

int64_t task_size(int64_t items, int64_t most) {
  return std::clamp<int64_t>(items / allowed_threads(), 1, most);
}

void run_tasks(int64_t count, Task task, const void* context) {
  if (current_survey) return current_survey->run(count, task, context);
  current_pool->run(count, task, context);
}

}  // namespace baton
