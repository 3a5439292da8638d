// The indexer (indexer.cpp) over an int8 cache. The heads' weights are rounded to integers too, so
// the sum over the heads is exact in doubles. A row's scores all lack one positive factor, which
// does not change their order.
#include <cmath>

#include "index_tasks.h"
#include "int8_queries.h"

namespace baton {
namespace {

constexpr float kHeaviest = 32767;

// Returns each head's weight times its query's scale, as integers. They are valid until this
// thread's next call.
const float* round_weights(const QueryPart& queries, const float* weights, int64_t heads) {
  thread_local Scratch<float> scratch;
  float *rounded = scratch.reserve(heads), largest = 0x1p-100f;
  for (int64_t h = 0; h < heads; ++h)
    largest = std::max(largest, std::fabs(rounded[h] = weights[h] * queries.scale(h)));
  for (int64_t h = 0; h < heads; ++h)
    rounded[h] = round(splat(rounded[h] * (kHeaviest / largest)))[0];
  return rounded;
}

void int8_index_scores(Step& step, Tensor q, Tensor weights, Tensor limits, int64_t first_sequence,
                       int64_t n, int64_t picks, Tensor cache, int64_t rate, Tensor scores) {
  using Doubles = double __attribute__((vector_size(2 * sizeof(Ints))));
  const RowShape shape = RowShape::latent(q.width, 0);
  for_index_tasks(limits, picks, [&](int64_t row, int64_t first, int64_t end) {
    QueryPart queries(q.parts, 0, q.width, 1, [&](int64_t head) { return q.at(row, head); });
    const float* head_weights = round_weights(queries, weights.at(row), q.parts);
    for (int64_t start = first; start < end; start += kSpan) {
      int64_t count = std::min<int64_t>(kSpan, end - start);
      const int8_t* pages[kSpanPages];
      gather_pages(
          shape, count,
          [&](int64_t key) {
            return cache.at<int8_t>(step.slot(first_sequence + row / n, (start + key) * rate));
          },
          pages);
      Doubles sums[kSpan / kLanes] = {};
      for (int64_t head = 0; head < q.parts; head += kBlockRows) {
        alignas(kCacheLine) int32_t products[kBlockRows][kSpan];
        auto keep = [&](int64_t key, auto& block) BATON_INLINE {
          block.each([&](int r, int v, Ints own) { store(products[r] + key + v * kLanes, own); });
        };
        queries.multiply<Hint::kNone>(head, q.parts - head, pages, pages, 0,
                                      ceil_div(count, kPageSlots), keep);
        for (int64_t r = 0; r < std::min<int64_t>(kBlockRows, q.parts - head); ++r) {
          for (int64_t v = 0; v * kLanes < count; ++v) {
            Ints own = load<Ints>(products[r] + v * kLanes);
            sums[v] += __builtin_convertvector(own > 0 ? own : 0, Doubles) *
                       double(head_weights[head + r]);
          }
        }
      }
      for (int64_t key = 0; key < count; ++key) {
        const int8_t* word =
            pages[key / kPageSlots] + kPageSlots * q.width + key % kPageSlots * kScaleBytes;
        scores.at(row)[start + key] = float(sums[key / kLanes][key % kLanes]) *
                                      std::bit_cast<float>(load<uint32_t>(word) << 16);
      }
    }
  });
}
BATON_KERNEL(int8_index_scores);

}  // namespace
}  // namespace baton
