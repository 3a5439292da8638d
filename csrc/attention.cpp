// Grouped-query attention over a paged cache of floats (kv_pages.h), for prefill and decode alike.
//
// Order of summation: a score over the head's dimensions and a span's values over its positions,
// both ascending (dot.h). A key that a query cannot see adds an exact zero.
#include "lane_sums.h"
#include "span_reads.h"

namespace baton {
namespace {

constexpr int kPagesAhead = 4;

// A Kernel of spans.h.
template <class Dot>
class HeadAttention : public FloatScores {
  using Input = typename Dot::Input;
  using Value = typename Dot::Weight;
  static constexpr int kGroup = Dot::kGroup;

 public:
  explicit HeadAttention(const HeadQueries& work) : work_(work), dim_(work.width()) {
    thread_local Scratch<Input> inputs;
    inputs_ = inputs.reserve(work.queries * dim_);
    for (int64_t i = 0; i < work.queries; ++i) {
      const float* query = work.input(i);
      for (int64_t d = 0; d < dim_; d += kLanes)
        Dot::store_input(inputs_ + i * dim_ + d, load(query + d));
    }
  }

  void span(int64_t start, const Partials& out) {
    reads_.find(work_, start);
    work_.each_block([&]<Hint How>(int64_t first, int64_t count) {
      attend<How>(start, first, count, out.from(first));
    });
  }

 private:
  template <Hint How>
  void attend(int64_t start, int64_t first, int64_t count, const Partials& out) {
    int64_t hidden = std::max<int64_t>(0, work_.earliest(first) - start);
    int64_t visible = std::min<int64_t>(kSpan, work_.limit(first + count - 1) - start);
    if (visible <= hidden) return void(std::fill_n(out.of, count, Partial{}));
    int64_t skipped = hidden / kPageSlots, pages = ceil_div(visible, kPageSlots) - skipped;
    keys_ = reads_.keys() + skipped, values_ = reads_.values() + skipped;
    start += skipped * kPageSlots;
    alignas(kCacheLine) float scores[kBlockRows][kSpan];
    alignas(kCacheLine) Input weights[kBlockRows][kSpan];
    score<How>(first, count, pages, scores);
    for (int64_t r = 0; r < count; ++r)
      out.of[r] = weigh(scores[r], work_.earliest(first + r) - start,
                        work_.limit(first + r) - start, pages * kPageSlots, weights[r]);
    for_blocks(count, 0, dim_ / kLanes, [&]<int Rows, int Vectors>(int64_t v0) {
      add_values<How, Rows, Vectors>(v0, pages, weights, out.values);
    });
  }

  // Turns `padded` scores, of which those from `first` up to `end` count, into weights.
  Partial weigh(float* scores, int64_t first, int64_t end, int64_t padded, Input* weights) const {
    first = std::clamp<int64_t>(first, 0, padded), end = std::clamp<int64_t>(end, 0, padded);
    if (first == end) return std::fill_n(weights, padded, 0), Partial{};
    std::fill_n(scores, first, -kInfinity);
    std::fill(scores + end, scores + padded, -kInfinity);
    Floats largest = splat(-kInfinity);
    for (int64_t i = 0; i < padded; i += kLanes) largest = max(largest, load(scores + i));
    float top = max_lanes(largest), scale = unit(work_);
    LaneSums<kPageSlots> totals;
    for (int64_t page = 0; page < padded; page += kPageSlots) {
      for (int64_t i = 0; i < kPageSlots; i += kLanes) {
        Floats weight = exp((load(scores + page + i) - top) * scale);
        totals.at(i) += weight;
        Dot::store_input(weights + page + i, weight);
      }
    }
    return {top, totals.total()};
  }

  template <Hint How>
  void score(int64_t first, int64_t count, int64_t pages, float (*scores)[kSpan]) const {
    const Input* inputs = inputs_ + first * dim_;
    for_blocks(count, 0, pages * kPageSlots / kLanes, [&]<int Rows, int Vectors>(int64_t v0) {
      score_block<How, Rows, Vectors>(inputs, v0, scores);
    });
  }

  // This and add_values are not inlined, because they would then run out of registers.
  template <Hint How, int Rows, int Vectors>
  BATON_NOINLINE void score_block(const Input* inputs, int64_t v0, float (*scores)[kSpan]) const {
    const Value* const* pages = keys_ + v0 / kPageVectors;
    const int64_t lead = reads_.lead();
    auto key = [&](int64_t pages_on, int v, int64_t word) {
      return pages[pages_on + v / kPageVectors] +
             (word * kPageSlots + (v0 % kPageVectors + v % kPageVectors) * kLanes) * kGroup;
    };
    Block<Dot, Rows, Vectors> block;
    block.template accumulate<How>(
        0, dim_ / kGroup, [&](int r, int64_t word) { return inputs + r * dim_ + word * kGroup; },
        [&](int v, int64_t word) { return key(0, v, word); },
        [&](int v, int64_t word) { return key(lead, v, word); });
    block.each([&](int r, int v, Floats sum) { store(scores[r] + (v0 + v) * kLanes, sum); });
  }

  template <Hint How, int Rows, int Vectors>
  BATON_NOINLINE void add_values(int64_t v0, int64_t pages, const Input (*weights)[kSpan],
                                 float* sums) const {
    const int64_t dim = dim_;
    Block<Dot, Rows, Vectors> block;
    for (int64_t p = 0; p < pages; ++p) {
      const Value* values = values_[p] + v0 * kLanes * kGroup;
      const Value* ahead = values_[p + reads_.lead()] + v0 * kLanes * kGroup;
      block.template accumulate<How>(
          0, kPageSlots / kGroup,
          [&](int r, int64_t word) { return weights[r] + p * kPageSlots + word * kGroup; },
          [&](int v, int64_t word) { return values + (word * dim + v * kLanes) * kGroup; },
          [&](int v, int64_t word) { return ahead + (word * dim + v * kLanes) * kGroup; });
    }
    block.each([&](int r, int v, Floats sum) { store(sums + r * dim + (v0 + v) * kLanes, sum); });
  }

  const HeadQueries& work_;
  int64_t dim_;
  Input* inputs_;
  SpanReads<Page<Dot>, kPagesAhead> reads_;
  const Value *const *keys_, *const *values_;  // from the first page that a block of queries sees
};

// head_queries.h explains the arguments.
void attention(Step& step, Tensor q, Tensor cache, int64_t window, Tensor sinks, float scale,
               bool non_temporal, Tensor out) {
  const GroupedLayer layer{
      window ? step.windowed() : step, q, cache, sinks, out, scale, window, non_temporal};
  with_cache_dot(cache, [&]<class Dot>(Dot) {
    attend_by_spans<HeadAttention<Dot>>(HeadQueries::all_of(layer));
  });
}
BATON_KERNEL(attention);

}  // namespace
}  // namespace baton
