// The kernels' threads. They split a kernel's outputs, never a sum, so their number and their
// timing cannot change a result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>

#include "core_share.h"
#include "simd.h"

namespace baton {

// One piece of parallel work. A thread takes runs of consecutive items, so one may prefetch for the
// next.
struct Item {
  int64_t number;
  bool begins_run, ends_run;

  operator int64_t() const { return number; }
};

using Task = void (*)(const void* context, Item item);

// The items from `first` up to `end`.
struct alignas(8) Range {
  int32_t first, end;

  // What one of `owners` threads begins with.
  static Range share(int64_t count, int64_t owner, int64_t owners) {
    return {int32_t(count * owner / owners), int32_t(count * (owner + 1) / owners)};
  }

  bool empty() const { return first == end; }
  Range rest() const { return {first + 1, end}; }

  template <class F>
  void each(F f) const {
    for (int64_t i = first; i < end; ++i) f(Item{i, i == first, i + 1 == end});
  }
};

// The threads of one back end. They start with the first parallel work, so an unused pool has none.
class ThreadPool {
 public:
  ThreadPool();
  ~ThreadPool();

  // Sets the number of threads, the caller's included, and stops those that are running.
  void resize(int threads, CoreShare share);

  // How many threads may compute just now.
  int allowed();

  // Calls task(context, item) for each item below `count`, and returns when all are done.
  void run(int64_t count, Task task, const void* context);

 private:
  class Workers;

  std::mutex mutex_;
  int threads_ = 1;
  CoreShare share_;
  std::unique_ptr<Workers> workers_;
};

// While a PoolScope lives, the functions below use its pool when this thread calls them.
class PoolScope {
 public:
  explicit PoolScope(ThreadPool& pool);
  ~PoolScope();

 private:
  ThreadPool* previous_;
};

int allowed_threads();

// Returns how many of `items` to put in one task: `most`, or fewer if some threads would otherwise
// have no task.
int64_t task_size(int64_t items, int64_t most);

void run_tasks(int64_t count, Task task, const void* context);

// Calls work(item) for each Item below `count`. Not reentrant.
template <class Work>
void parallel_for(int64_t count, const Work& work) {
  auto task = [](const void* context, Item item) { (*static_cast<const Work*>(context))(item); };
  run_tasks(count, task, &work);
}

// Starting a parallel loop takes about as long as copying this many floats.
constexpr int64_t kLoopCost = 8192;

// Calls work(row) for light work on rows of `width` values. The caller does it alone unless it is
// worth waking the other threads for, and then it is spread over them all.
template <class Work>
void parallel_rows(int64_t rows, int64_t width, const Work& work) {
  int64_t run = ceil_div(kLoopCost, width);
  if (rows > run) run = task_size(rows, run);
  parallel_for(ceil_div(rows, run), [&](int64_t item) {
    for (int64_t row = item * run; row < std::min(rows, (item + 1) * run); ++row) work(row);
  });
}

}  // namespace baton
