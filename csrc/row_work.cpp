#include "row_work.h"

#include "kernel.h"
#include "thread_pool.h"

namespace baton {

void RowQueue::finish() {
  run(waiting_, step_.rows);
  waiting_.clear();
}

void RowQueue::finish_with(const RowWork& last, int64_t rows) {
  if (rows != step_.rows) finish();
  add(last);
  run(waiting_, rows);
  waiting_.clear();
}

// Where whole rows would leave threads idle, heavy work gets a loop of its own.
void RowQueue::run(Works works, int64_t rows) const {
  if (works.empty() || rows == 0) return;
  const int64_t threads = allowed_threads();
  auto is_heavy = [&](const RowWork* work) {
    int64_t spared = ceil_div(rows, threads) * work->parts - ceil_div(rows * work->parts, threads);
    return spared * work->cost > kLoopCost && threads > rows;
  };
  const size_t light = std::ranges::find_if(works, is_heavy) - works.begin();
  if (light) run_by_rows(works.first(light), rows);
  if (light == works.size()) return;
  run_by_parts(*works[light], rows);
  run(works.subspan(light + 1), rows);
}

void RowQueue::run_by_rows(Works works, int64_t rows) const {
  int64_t cost = 0;
  for (const RowWork* work : works) cost += work->parts * work->cost;
  parallel_rows(rows, cost, [works, &step = step_](int64_t row) {
    for (const RowWork* work : works) work->compute(step, row, 0, work->parts);
  });
}

void RowQueue::run_by_parts(const RowWork& work, int64_t rows) const {
  parallel_rows(rows * work.parts, work.cost, [&](int64_t item) {
    work.compute(step_, item / work.parts, item % work.parts, item % work.parts + 1);
  });
}

}  // namespace baton
