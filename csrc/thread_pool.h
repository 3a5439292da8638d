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

using Task = void (*)(const void* context, int64_t item);

// How `count` items are dealt to the threads at first: each owns a range of consecutive ones.
struct Ranges {
  int64_t count, owners;

  int64_t first_of(int64_t owner) const { return count * owner / owners; }

  // Whether a range begins or ends just before `item`.
  bool begin_at(int64_t item) const { return first_of(ceil_div(item * owners, count)) == item; }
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

// Calls work(0) ... work(count - 1). A thread takes the items of its own range first,
// so an item may prefetch for the next. Not reentrant.
template <class Work>
void parallel_for(int64_t count, const Work& work) {
  auto task = [](const void* context, int64_t item) { (*static_cast<const Work*>(context))(item); };
  run_tasks(count, task, &work);
}

// Calls work(row) for light work on rows of `width` values. The caller does it alone unless it is
// worth waking the other threads for, and then it is spread over them all.
template <class Work>
void parallel_rows(int64_t rows, int64_t width, const Work& work) {
  int64_t run = ceil_div(8192, width);
  if (rows > run) run = task_size(rows, run);
  parallel_for(ceil_div(rows, run), [&](int64_t item) {
    for (int64_t row = item * run; row < std::min(rows, (item + 1) * run); ++row) work(row);
  });
}

}  // namespace baton
