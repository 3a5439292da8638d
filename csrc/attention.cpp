// Causal grouped-query attention over the paged cache (kv_pages.h), for prefill and decode alike.
//
// A KV head's queries are numbered by row, then by query head. One task takes a run of them within
// a sequence, so the head's keys are read once for them all. With a window, it reads only
// the pages that its queries can see.
//
// Order of summation: a score over the head's dimensions and an output over key positions, both
// ascending (dot.h), with a correction at each multiple of kSpan (softmax.h).
#include "kv_pages.h"
#include "softmax.h"
#include "thread_pool.h"

namespace baton {
namespace {

constexpr int kTaskQueries = 16 * kBlockRows;
constexpr int kSpanPages = kSpan / kPageSlots;
constexpr int kPagesAhead = 4;

// One task: a run of one KV head's queries within one sequence.
struct Work {
  int64_t sequence, head, first_query, queries;
};

// A layer's arguments. A query sees `window` keys, its own included, or all of them if that is 0.
struct Layer {
  Tensor q, cache, sinks;
  float scale;
  int64_t window;
};

// Computes one task, a span of keys at a time.
template <class Dot>
class HeadAttention {
  using Input = typename Dot::Input;
  using Value = typename Dot::Weight;
  static constexpr int kGroup = Dot::kGroup;

 public:
  HeadAttention(const Step& step, const Layer& layer, Work work)
      : step_(step),
        q_(layer.q),
        cache_(layer.cache),
        sinks_(layer.sinks),
        scale_(layer.scale),
        work_(work),
        window_(layer.window),
        dim_(q_.width),
        heads_(q_.parts / cache_.parts),
        first_key_(earliest(0)),
        length_(limit(work.queries - 1)) {}

  void run(const Tensor& out) {
    thread_local Scratch<Input> inputs;
    thread_local Scratch<float> weighted;
    thread_local std::vector<RunningSoftmax> softmaxes;
    inputs_ = inputs.reserve(work_.queries * dim_);
    weighted_ = weighted.reserve(work_.queries * dim_);
    softmaxes.assign(work_.queries, {});
    softmaxes_ = softmaxes.data();
    for (int64_t i = 0; sinks_ && i < work_.queries; ++i)
      softmaxes_[i] = RunningSoftmax(sinks_.at(0)[head_of(i)] / scale_);
    std::fill_n(weighted_, work_.queries * dim_, 0.f);
    for (int64_t i = 0; i < work_.queries; ++i)
      for (int64_t d = 0; d < dim_; d += kLanes)
        Dot::store_input(inputs_ + i * dim_ + d, load(address(q_, i) + d));

    for (int64_t start = first_key_ / kSpan * kSpan; start < length_; start += kSpan) {
      find_pages(start);
      for (int64_t first = 0; first < work_.queries; first += kBlockRows)
        attend(start, first, std::min<int64_t>(kBlockRows, work_.queries - first));
    }
    for (int64_t i = 0; i < work_.queries; ++i)
      softmaxes_[i].normalize(weighted_ + i * dim_, dim_, address(out, i));
  }

 private:
  int64_t head_of(int64_t query) const {
    return work_.head * heads_ + (work_.first_query + query) % heads_;
  }

  float* address(const Tensor& tensor, int64_t query) const {
    return tensor.at((work_.first_query + query) / heads_, head_of(query));
  }

  // A query sees the keys from `earliest` up to `limit`.
  int64_t limit(int64_t query) const {
    return step_.positions[(work_.first_query + query) / heads_] + 1;
  }

  int64_t earliest(int64_t query) const {
    return window_ ? std::max<int64_t>(0, limit(query) - window_) : 0;
  }

  Page<Dot> page_at(int64_t position) const {
    return Page<Dot>::holding(cache_, step_.slot(work_.sequence, position), work_.head);
  }

  // Copies 16 positions into one scratch page. They are scattered over the cache when the block
  // size is not a multiple of a page.
  Page<Dot> gather_page(int64_t position, int64_t index) const {
    thread_local Scratch<Value> scratch;
    Value* pages = scratch.reserve((kSpanPages + 1) * cache_.width);
    Value* row = pages + kSpanPages * cache_.width;
    Page<Dot> page{pages + index * cache_.width, dim_};
    std::fill_n(page.data, cache_.width, Value{});
    int64_t end = std::min(length_, position + kPageSlots);
    for (int64_t at = std::max(first_key_, position); at < end; ++at) {
      page_at(at).read(step_.slot(work_.sequence, at), row);
      page.write(at, row);
    }
    return page;
  }

  // Lists the pages that a span reads, in order: its keys, its values, and then the next span's
  // first keys, which are only prefetched.
  void find_pages(int64_t start) {
    pages_ = ceil_div(std::min<int64_t>(kSpan, length_ - start), kPageSlots);
    for (int64_t p = std::max<int64_t>(0, first_key_ - start) / kPageSlots; p < pages_; ++p) {
      int64_t position = start + p * kPageSlots;
      Page<Dot> page = step_.block_size % kPageSlots ? gather_page(position, p) : page_at(position);
      reads_[p] = page.keys();
      reads_[pages_ + p] = page.values();
    }
    for (int64_t p = 0; p < kPagesAhead; ++p)
      reads_[2 * pages_ + p] =
          page_at(std::min(start + kSpan + p * kPageSlots, length_ - 1)).keys();
  }

  void attend(int64_t start, int64_t first, int64_t count) {
    int64_t hidden = std::max<int64_t>(0, earliest(first) - start);
    int64_t visible = std::min<int64_t>(kSpan, limit(first + count - 1) - start);
    if (visible <= hidden) return;
    int64_t skipped = hidden / kPageSlots, pages = ceil_div(visible, kPageSlots) - skipped;
    keys_ = reads_ + skipped, start += skipped * kPageSlots;
    alignas(kCacheLine) float scores[kBlockRows][kSpan];
    alignas(kCacheLine) Input weights[kBlockRows][kSpan];
    float corrections[kBlockRows];
    score(first, count, pages, scores);
    for (int64_t r = 0; r < count; ++r)
      corrections[r] = softmaxes_[first + r].template add_span<Dot>(
          scores[r], earliest(first + r) - start, limit(first + r) - start, pages * kPageSlots,
          scale_, weights[r]);
    add_values(first, count, pages, weights, corrections);
  }

  void score(int64_t first, int64_t count, int64_t pages, float (*scores)[kSpan]) const {
    const Input* inputs = inputs_ + first * dim_;
    for_blocks(count, 0, pages * kPageSlots / kLanes, [&]<int Rows, int Vectors>(int64_t v0) {
      score_block<Rows, Vectors>(inputs, v0, scores);
    });
  }

  // This and add_values_block are not inlined, because they would then run out of registers.
  template <int Rows, int Vectors>
  BATON_NOINLINE void score_block(const Input* inputs, int64_t v0, float (*scores)[kSpan]) const {
    constexpr int kPageVectors = kPageSlots / kLanes;
    const Value* const* pages = keys_ + v0 / kPageVectors;
    auto key = [&](int pages_on, int v, int64_t word) {
      return pages[pages_on + v / kPageVectors] +
             (word * kPageSlots + (v0 % kPageVectors + v % kPageVectors) * kLanes) * kGroup;
    };
    Block<Dot, Rows, Vectors> block;
    block.accumulate(
        0, dim_ / kGroup, [&](int r, int64_t word) { return inputs + r * dim_ + word * kGroup; },
        [&](int v, int64_t word) { return key(0, v, word); },
        [&](int v, int64_t word) { return key(kPagesAhead, v, word); });
    block.each([&](int r, int v, Floats sum) { store(scores[r] + (v0 + v) * kLanes, sum); });
  }

  void add_values(int64_t first, int64_t count, int64_t pages, const Input (*weights)[kSpan],
                  const float* corrections) {
    for_blocks(count, 0, dim_ / kLanes, [&]<int Rows, int Vectors>(int64_t v0) {
      add_values_block<Rows, Vectors>(first, v0, pages, weights, corrections);
    });
  }

  template <int Rows, int Vectors>
  BATON_NOINLINE void add_values_block(int64_t first, int64_t v0, int64_t pages,
                                       const Input (*weights)[kSpan], const float* corrections) {
    const int64_t dim = dim_;
    float* sums = weighted_ + first * dim + v0 * kLanes;
    Block<Dot, Rows, Vectors> block;
    block.each([&](int r, int v, Floats& sum) {
      sum = load(sums + r * dim + v * kLanes) * corrections[r];
    });
    for (int64_t p = 0; p < pages; ++p) {
      const Value* values = keys_[pages_ + p] + v0 * kLanes * kGroup;
      const Value* ahead = keys_[pages_ + p + kPagesAhead] + v0 * kLanes * kGroup;
      block.accumulate(
          0, kPageSlots / kGroup,
          [&](int r, int64_t word) { return weights[r] + p * kPageSlots + word * kGroup; },
          [&](int v, int64_t word) { return values + (word * dim + v * kLanes) * kGroup; },
          [&](int v, int64_t word) { return ahead + (word * dim + v * kLanes) * kGroup; });
    }
    block.each([&](int r, int v, Floats sum) { store(sums + r * dim + v * kLanes, sum); });
  }

  const Step& step_;
  const Tensor &q_, &cache_, &sinks_;
  float scale_;
  Work work_;
  int64_t window_, dim_, heads_, first_key_, length_, pages_ = 0;
  Input* inputs_ = nullptr;
  float* weighted_ = nullptr;
  RunningSoftmax* softmaxes_ = nullptr;
  const Value* reads_[2 * kSpanPages + kPagesAhead];
  const Value* const* keys_ = nullptr;  // in `reads_`, the first page that a block of queries sees
};

// q and out are [rows, heads, head_dim]. The step's own keys are in the cache already.
void attention(Step& whole, Tensor q, Tensor cache, int64_t window, Tensor sinks, float scale,
               Tensor out) {
  const Step step = window ? whole.windowed() : whole;
  const Layer layer{q, cache, sinks, scale, window};
  int64_t heads = q.parts / cache.parts, run = task_size(step.rows * q.parts, kTaskQueries);
  std::vector<Work> tasks;
  for (int64_t head = 0; head < cache.parts; ++head) {
    for (int64_t sequence = 0; sequence < step.sequences; ++sequence) {
      int64_t end = step.row_starts[sequence + 1] * heads;
      for (int64_t query = step.row_starts[sequence] * heads; query < end; query += run)
        tasks.push_back({sequence, head, query, std::min(run, end - query)});
    }
  }
  with_cache_dot(cache, [&]<class Dot>(Dot) {
    parallel_for(tasks.size(),
                 [&](int64_t i) { HeadAttention<Dot>(step, layer, tasks[i]).run(out); });
  });
}
BATON_KERNEL(attention);

}  // namespace
}  // namespace baton
