// One persistent pool. Threads split a kernel's outputs, never a sum, so their number and their
// timing cannot change a result.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core_share.h"
#include "simd.h"

namespace baton {

void set_threads(int threads, CoreShare share);

// How many of `items` to put in one task: `most`, unless threads would then go without.
int64_t task_size(int64_t items, int64_t most);

using Task = void (*)(const void* context, int64_t item);
void run_tasks(int64_t count, Task task, const void* context);

// Calls work(0) ... work(count - 1). A thread takes consecutive items while it has any of its own,
// so an item may prefetch for the next. Not reentrant.
template <class Work>
void parallel_for(int64_t count, const Work& work) {
  auto task = [](const void* context, int64_t item) { (*static_cast<const Work*>(context))(item); };
  run_tasks(count, task, &work);
}

// For light work on rows of `width` values: hands them out in runs worth waking a thread for.
template <class Work>
void parallel_rows(int64_t rows, int64_t width, const Work& work) {
  int64_t run = ceil_div(8192, width);
  parallel_for(ceil_div(rows, run), [&](int64_t item) {
    for (int64_t row = item * run; row < std::min(rows, (item + 1) * run); ++row) work(row);
  });
}

}  // namespace baton
