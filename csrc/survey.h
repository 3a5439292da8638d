// Shows how the kernels would divide their work among more threads than the machine has, for
// benchmarks/scaling.py. During a survey the caller computes every piece itself, and times it.
#pragma once

#include <ctime>
#include <optional>

#include "kernel.h"
#include "thread_pool.h"

namespace baton {

struct Survey {
  static constexpr int kPiece = -1, kJoin = -2;  // Other marks are the caller's labels.

  int threads;
  Tensor log;  // of doubles, [rows, 2]: a mark, and the thread's CPU time
  int64_t marks = 0;

  void mark(int kind) {
    if (marks == log.rows) throw std::length_error("the survey's log is full");
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    double* row = log.at<double>(marks++);
    row[0] = kind, row[1] = now.tv_sec + 1e-9 * now.tv_nsec;
  }

  void run(int64_t count, Task task, const void* context) {
    for (int id = 0; id < threads; ++id)
      Range::share(count, id, threads).each([&](Item item) { mark(kPiece), task(context, item); });
    mark(kJoin);
  }
};

inline thread_local std::optional<Survey> current_survey;

}  // namespace baton
