// DeepSeek's indexer: score(query, key) = sum over heads of weight * relu(q . k).
//
// Queries are [sequences * n] rows, n for each of the step's sequences from `first_sequence` on.
// Row i sees the first limits[i] keys; a padding row has a limit of 0.
//
// Order of summation: q . k as in dot.h, then the heads as in lane_sums.h. The int8 form
// is in int8_indexer.cpp.
#include <numeric>

#include "index_tasks.h"
#include "key_rows.h"
#include "lane_sums.h"
#include "thread_pool.h"
#include "top_k.h"

namespace baton {
namespace {

// Writes scores[row] up to the row's limit.
void index_scores(Step& step, Tensor q, Tensor weights, Tensor limits, int64_t first_sequence,
                  int64_t n, int64_t picks, Tensor cache, int64_t rate, Tensor scores) {
  with_cache_dot(cache, [&]<class Dot>(Dot) {
    for_index_tasks(limits, picks, [&](int64_t row, int64_t first, int64_t end) {
      HeadLanes<Dot> queries(q, row, 0, q.parts);
      thread_local Scratch<float> scratch;
      float* head_weights = scratch.reserve(queries.lanes);
      std::fill(std::copy_n(weights.at(row), q.parts, head_weights), head_weights + queries.lanes,
                0);
      for (int64_t start = first; start < end; start += kRowSpan) {
        KeySpan<Dot> keys(q.width, std::min<int64_t>(kRowSpan, end - start), [&](int64_t k) {
          return cache.at<typename Dot::Weight>(
              step.slot(first_sequence + row / n, (start + k) * rate));
        });
        LaneSums<16> sums[kRowSpan];
        queries.score(keys, [&](int64_t key, int64_t head, Floats products) BATON_INLINE {
          sums[key].at(head) += max(products, Floats{}) * load(head_weights + head);
        });
        for (int64_t k = 0; k < keys.count; ++k) scores.at(row)[start + k] = sums[k].total();
      }
    });
  });
}
BATON_KERNEL(index_scores);

// picks[row] = the best positions below the row's limit in ascending order, then -1.
void top_positions(Step&, Tensor scores, Tensor limits, Tensor picks) {
  parallel_for(picks.rows, [&](int64_t row) {
    int32_t* to = picks.at<int32_t>(row);
    int64_t limit = limits.at<int32_t>(0)[row];
    if (limit <= picks.width) {
      std::iota(to, to + limit, 0);
      std::fill(to + limit, to + picks.width, -1);
      return;
    }
    thread_local std::vector<Ranked> best;
    top_k(scores.at(row), limit, picks.width, best);
    for (int64_t i = 0; i < picks.width; ++i) to[i] = best[i].index;
    std::sort(to, to + picks.width);
  });
}
BATON_KERNEL(top_positions);

}  // namespace
}  // namespace baton
