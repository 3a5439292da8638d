// Divides the indexer's scoring among the threads.
#pragma once

#include "kernel.h"
#include "thread_pool.h"

namespace baton {

// Calls f(row, first key, end) for runs of each row's keys, up to its limit. A row whose limit is
// at most `picks` is skipped, because it will pick all its positions anyway.
template <class F>
void for_index_tasks(const Tensor& limits, int64_t picks, F f) {
  constexpr int kTaskKeys = 4096;
  const int32_t* ends = limits.at<int32_t>(0);
  std::vector<std::pair<int64_t, int64_t>> tasks;
  for (int64_t row = 0; row < limits.width; ++row)
    for (int64_t key = 0; ends[row] > picks && key < ends[row]; key += kTaskKeys)
      tasks.push_back({row, key});
  parallel_for(tasks.size(), [&](int64_t task) {
    auto [row, first] = tasks[task];
    f(row, first, std::min<int64_t>(first + kTaskKeys, ends[row]));
  });
}

}  // namespace baton
