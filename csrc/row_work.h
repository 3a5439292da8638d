// Light work in which a row's result depends on that row alone, such as a norm.
//
// Starting a parallel loop takes about as long as such work does. So it waits in a queue until
// another kernel needs its results, and then one loop takes each row through all of it. So a row
// must read no other row and no cache. It may overwrite only the same row of an earlier input,
// which shared/ops/native/arena.py sees to.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace baton {

struct Step;

struct RowWork {
  // A row has `parts` parts, each of which takes about as long as copying `cost` floats.
  // f(step, row, part) computes one.
  template <class F>
  RowWork(int64_t parts, int64_t cost, F f)
      : parts(parts),
        cost(cost),
        compute([f](const Step& step, int64_t row, int64_t first, int64_t end) {
          const F own = f;  // GCC would otherwise load what it has captured after each store.
          for (int64_t part = first; part < end; ++part) own(step, row, part);
        }) {}

  int64_t parts, cost;
  std::function<void(const Step&, int64_t row, int64_t first_part, int64_t end)> compute;
};

class RowQueue {
 public:
  explicit RowQueue(const Step& step) : step_(step) {}

  // `work` must live until the queue is finished, and the step's rows must stay the same.
  void add(const RowWork& work) { waiting_.push_back(&work); }

  // Does all the waiting work.
  void finish();

  // Does that, and then `last` for a number of rows of its own.
  void finish_with(const RowWork& last, int64_t rows);

 private:
  using Works = std::span<const RowWork* const>;

  void run(Works works, int64_t rows) const;
  void run_by_rows(Works works, int64_t rows) const;
  void run_by_parts(const RowWork& work, int64_t rows) const;

  const Step& step_;
  std::vector<const RowWork*> waiting_;
};

}  // namespace baton
