// The halves of pages that one span of grouped-query attention reads, and what to prefetch with
// each of them.
#pragma once

#include "head_queries.h"

namespace baton {

// A span reads the keys of all its pages and then their values. Its thread most likely goes on to
// the next span, or else to the next work's first, so the list ends with the beginning of that.
template <class Page, int Lead>
class SpanReads {
  using Half = const typename Page::Value*;

 public:
  void find(const HeadQueries& work, int64_t start) {
    pages_ = work.pages_from(start), lead_ = std::min<int64_t>(Lead, 2 * pages_);
    for (int64_t p = std::max<int64_t>(0, work.first_key - start) / kPageSlots; p < pages_; ++p) {
      const Page page = work.page<Page>(start + p * kPageSlots, p, kSpanPages);
      halves_[p] = page.keys(), halves_[pages_ + p] = page.values();
    }
    if (start + kSpan < work.length) return append(work, start + kSpan);
    append(work.next(), work.next().first_key / kPageSlots * kPageSlots);
  }

  // These have an entry for each page in which a query sees a key.
  const Half* keys() const { return halves_; }
  const Half* values() const { return halves_ + pages_; }

  // What to prefetch with an entry lies this many entries after it.
  int64_t lead() const { return lead_; }

 private:
  void append(const HeadQueries& work, int64_t position) {
    const int64_t pages = work.pages_from(position);
    for (int64_t i = 0; i < lead_; ++i) {
      const Page page = work.page_near<Page>(position + (i < pages ? i : i - pages) * kPageSlots);
      halves_[2 * pages_ + i] = i < pages ? page.keys() : page.values();
    }
  }

  int64_t pages_, lead_;
  Half halves_[2 * kSpanPages + Lead];
};

}  // namespace baton
