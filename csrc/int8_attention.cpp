// Grouped-query and latent attention over an int8 cache. int8_span.h has their arithmetic.
#include "head_queries.h"
#include "int8_span.h"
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
    int64_t pages = ceil_div(std::min<int64_t>(kSpan, work_.length - start), kPageSlots);
    for (int64_t p = 0; p < pages; ++p)
      pages_[p] = work_.page<Int8Page>(start + p * kPageSlots, p, kSpanPages).data;
    // A span reads its keys and then its values. After those come the next span's keys.
    auto read = [&](int64_t i) -> const int8_t* {
      if (i < 2 * pages) return i < pages ? pages_[i] : pages_[i - pages] + values_at();
      return work_.page_near<Int8Page>(start + kSpan + (i - 2 * pages) * kPageSlots).data;
    };
    for (int64_t p = 0; p < pages; ++p)
      with_keys_[p] = read(p + kPagesAhead), with_values_[p] = read(pages + p + kPagesAhead);
    work_.each_block([&]<Hint How>(int64_t first, int64_t count) {
      attend<How>(work_, start, first, count, out);
    });
  }

 private:
  const HeadQueries& work_;
};

// It copies each span's rows into pages, which costs little beside the products of many heads.
class LatentSpan : public Int8Span {
 public:
  explicit LatentSpan(const TokenHeads& work)
      : Int8Span(work, RowShape::latent(work.layer->q.width, work.width())), work_(work) {}

  void span(int64_t start, const Partials& out) {
    int64_t count = std::min<int64_t>(kSpan, work_.limit(0) - start);
    gather_pages(
        shape_, count, [&](int64_t key) { return work_.key<int8_t>(start + key); }, pages_);
    for (auto* unused : {with_keys_, with_values_}) std::fill_n(unused, kSpanPages, pages_[0]);
    for (int64_t first = 0; first < work_.queries; first += kBlockRows)
      attend<Hint::kNone>(work_, start, first, std::min<int64_t>(kBlockRows, work_.queries - first),
                          out);
  }

 private:
  const TokenHeads& work_;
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
