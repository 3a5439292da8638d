// Grouped-query and latent attention over an int8 cache. int8_span.h has their arithmetic.
#include "int8_span.h"
#include "span_reads.h"
#include "token_heads.h"

namespace baton {
namespace {

constexpr int kPagesAhead = 6;

// It multiplies straight out of the cache's pages.
class GroupedSpan : public Int8Span {
 public:
  explicit GroupedSpan(const HeadQueries& work)
      : Int8Span(work, RowShape::grouped(work.width())), work_(work) {}

  void span(int64_t start, const Partials& out) {
    reads_.find(work_, start);
    pages_ = reads_.keys();
    with_keys_ = reads_.keys() + reads_.lead(), with_values_ = reads_.values() + reads_.lead();
    work_.each_block([&]<Hint How>(int64_t first, int64_t count) {
      attend<How>(work_, start, first, count, out);
    });
  }

 private:
  const HeadQueries& work_;
  SpanReads<Int8Page, kPagesAhead> reads_;
};

// It copies each span's rows into pages, which costs little beside the products of many heads.
class LatentSpan : public Int8Span {
 public:
  explicit LatentSpan(const TokenHeads& work)
      : Int8Span(work, RowShape::latent(work.layer->q.width, work.width())), work_(work) {
    pages_ = with_keys_ = with_values_ = copies_;
  }

  void span(int64_t start, const Partials& out) {
    int64_t count = std::min<int64_t>(kSpan, work_.limit(0) - start);
    gather_pages(
        shape_, count, [&](int64_t key) { return work_.key<int8_t>(start + key); }, copies_);
    for (int64_t first = 0; first < work_.queries; first += kBlockRows)
      attend<Hint::kNone>(work_, start, first, std::min<int64_t>(kBlockRows, work_.queries - first),
                          out);
  }

 private:
  const TokenHeads& work_;
  const int8_t* copies_[kSpanPages];
};

// head_queries.h explains the arguments.
void int8_attention(Step& step, Tensor q, Tensor cache, int64_t window, Tensor sinks, float scale,
                    bool non_temporal, Tensor out) {
  const GroupedLayer layer{
      window ? step.windowed() : step, q, cache, sinks, out, scale, window, non_temporal};
  attend_by_spans<GroupedSpan>(HeadQueries::all_of(layer));
}
BATON_KERNEL(int8_attention);

// token_heads.h explains the arguments.
void int8_latent_attention(Step& step, Tensor q, Tensor recent, int64_t window, Tensor cache,
                           int64_t rate, Tensor selection, Tensor sinks, float scale, Tensor out) {
  const LatentLayer layer{step, q, recent, window, cache, rate, selection, sinks, scale, out};
  attend_by_spans<LatentSpan>(TokenHeads::all_of(layer));
}
BATON_KERNEL(int8_latent_attention);

}  // namespace
}  // namespace baton
