// The work of causal grouped-query attention, whatever the cache's type.
//
// A KV head's queries are numbered by row, then by query head. One Work (spans.h) takes a run of
// them within a sequence, so the head's keys are read once for them all.
#pragma once

#include "kv_pages.h"
#include "spans.h"

namespace baton {

// q and out are [rows, heads, head_dim]. The step's own keys are in the cache already. A query sees
// `window` keys, its own included, or all of them if that is 0.
struct GroupedLayer {
  Step step;
  Tensor q, cache, sinks, out;
  float scale;
  int64_t window;
  bool non_temporal;  // prefetch.h
  int32_t group = q.parts / cache.parts;
};

struct HeadQueries {
  const GroupedLayer* layer;
  int64_t sequence, head, first_query, queries;
  int64_t first_key = earliest(0), length = limit(queries - 1);  // of the keys that any query sees
  const HeadQueries* next = nullptr;  // in the result of `all_of`, whose last one is its own next

  static std::vector<HeadQueries> all_of(const GroupedLayer& layer) {
    constexpr int kMostQueries = 16 * kBlockRows;
    const Step& step = layer.step;
    int64_t group = layer.group, spans = 0;
    for (int64_t row = 0; row < step.rows; ++row) {
      int64_t keys = step.positions[row] + 1;
      spans += layer.cache.parts * spans_of(layer.window ? std::min(keys, layer.window) : keys);
    }
    int64_t run =
        std::max(heads_together(group, spans), task_size(step.rows * layer.q.parts, kMostQueries));
    std::vector<HeadQueries> works;  // Threads then get about the rows whose keys they stored.
    works.reserve(layer.cache.parts * (step.sequences + step.rows * group / run));
    for (int64_t sequence = 0; sequence < step.sequences; ++sequence) {
      const int64_t first = works.size(), end = step.row_starts[sequence + 1] * group;
      for (int64_t query = step.row_starts[sequence] * group; query < end; query += run)
        works.push_back({&layer, sequence, 0, query, std::min(run, end - query)});
      for (int64_t head = 1, last = works.size(); head < layer.cache.parts; ++head)
        for (int64_t i = first; i < last; ++i) works.emplace_back(works[i]).head = head;
    }
    for (HeadQueries& work : works) work.next = std::min(&work + 1, &works.back());
    return works;
  }

  int64_t width() const { return layer->q.width; }
  const float* input(int64_t query) const { return layer->q.at(row_of(query), head_of(query)); }
  float* output(int64_t query) const { return layer->out.at(row_of(query), head_of(query)); }
  const float* sink(int64_t query) const {
    return layer->sinks ? layer->sinks.at(0) + head_of(query) : nullptr;
  }

  // Calls f<How>(first, count) for each register block's queries. The first block prefetches the
  // keys for the others.
  template <class F>
  void each_block(F f) const {
    if (queries <= kBlockRows && layer->non_temporal)
      return f.template operator()<Hint::kNonTemporal>(0, queries);
    for (int64_t first = 0; first < queries; first += kBlockRows) {
      int64_t count = std::min<int64_t>(kBlockRows, queries - first);
      first ? f.template operator()<Hint::kNone>(first, count)
            : f.template operator()<Hint::kKeep>(first, count);
    }
  }

  // A query sees the keys from `earliest` up to `limit`.
  int64_t limit(int64_t query) const { return layer->step.positions[row_of(query)] + 1; }
  int64_t earliest(int64_t query) const {
    return layer->window ? std::max<int64_t>(0, limit(query) - layer->window) : 0;
  }

  // How many pages a span reads from `position` on, which is where a page begins.
  int64_t pages_from(int64_t position) const {
    return ceil_div(std::min(kSpan - position % kSpan, length - position), kPageSlots);
  }

  // The cache's page that holds a position, or else the nearest one that the queries see.
  template <class Page>
  Page page_near(int64_t position) const {
    position = std::clamp(position, first_key, length - 1);
    return Page::holding(layer->cache, layer->step.slot(sequence, position), head);
  }

  // The page of the 16 positions from `position` on. They are scattered over the cache when the
  // block size is not a multiple of a page, and are then copied to scratch page `index` of `count`.
  template <class Page>
  Page page(int64_t position, int64_t index, int64_t count) const {
    Page copy = page_near<Page>(position);
    if (layer->step.block_size % kPageSlots == 0) return copy;
    thread_local Scratch<typename Page::Value> scratch;
    int64_t size = layer->cache.width, end = std::min(length, position + kPageSlots);
    auto *pages = scratch.reserve((count + 1) * size), *row = pages + count * size;
    std::fill_n(copy.data = pages + index * size, size, 0);
    for (int64_t at = std::max(first_key, position); at < end; ++at) {
      page_near<Page>(at).read(layer->step.slot(sequence, at), row);
      copy.write(at, row);
    }
    return copy;
  }

 private:
  int32_t row_of(int64_t query) const { return int32_t(first_query + query) / layer->group; }
  int64_t head_of(int64_t query) const {
    return head * layer->group + (first_query + query) % layer->group;
  }
};

}  // namespace baton
