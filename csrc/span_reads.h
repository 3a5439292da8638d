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
    const int64_t pages = work.pages_from(start);
    const int64_t first = std::max<int64_t>(0, work.first_key - start) / kPageSlots;
    seen_ = pages - first, lead_ = std::min<int64_t>(Lead, 2 * seen_);
    for (int64_t p = first; p < pages; ++p) {
      const Page page = work.page<Page>(start + p * kPageSlots, p, kSpanPages);
      halves_[p] = page.keys(), halves_[seen_ + p] = page.values();
    }
    Half* rest = halves_ + seen_ + pages;
    if (start + kSpan < work.length) return list_beginning(work, start + kSpan, rest);
    list_beginning(*work.next, work.next->first_key / kPageSlots * kPageSlots, rest);
  }

  // These are indexed by a page's number in the span, and have only the pages that a query sees.
  const Half* keys() const { return halves_; }
  const Half* values() const { return halves_ + seen_; }

  // What to prefetch with an entry lies this many entries after it.
  int64_t lead() const { return lead_; }

 private:
  void list_beginning(const HeadQueries& work, int64_t position, Half* to) const {
    const int64_t pages = work.pages_from(position);
    for (int64_t i = 0; i < lead_; ++i) {
      const Page page = work.page_near<Page>(position + (i < pages ? i : i - pages) * kPageSlots);
      to[i] = i < pages ? page.keys() : page.values();
    }
  }

  int64_t seen_, lead_;  // `seen_` counts pages.
  Half halves_[2 * kSpanPages + Lead];
};

}  // namespace baton
