// Attention as partial results for spans of keys, which are merged in ascending order.
//
// Spans lie at fixed positions, and a span's result depends only on its query and on the keys that
// the query sees there. So any thread may compute any span, beside any other queries.
#pragma once

#include <cmath>

#include "kv_pages.h"
#include "thread_pool.h"

namespace baton {

constexpr int kSpan = 256, kSpanPages = kSpan / kPageSlots;

// About how many spans' worth of work some keys are.
inline int64_t spans_of(int64_t keys) { return std::max<int64_t>(1, (keys + kSpan / 2) / kSpan); }

// Returns how many of the `heads` that share their keys to take together: all of them, unless the
// step's `spans` are too few for the threads.
inline int64_t heads_together(int64_t heads, int64_t spans) {
  return ceil_div(heads, std::max<int64_t>(1, allowed_threads() / std::max<int64_t>(1, spans)));
}

// The largest score of some keys, and the sum of their weights, which are relative to that score.
// The sum of their weighted values goes with it.
struct Partial {
  float top = -kInfinity, total = 0;
};

// The results of several queries.
struct Partials {
  Partial* of;
  float* values;  // [queries, width]
  int64_t width;

  Partials from(int64_t query) const { return {of + query, values + query * width, width}; }

  // A difference of 1 between two scores is `unit` nats.
  void merge(const Partials& span, int64_t queries, float unit) const {
    const Partials into = *this, added = span;
    for (int64_t first = 0; first < queries; first += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, queries - first);
      float rises[kLanes] = {}, kept[kLanes], shares[kLanes];
      for (int64_t i = 0; i < count; ++i)
        rises[i] = added.of[first + i].top - into.of[first + i].top;
      const Floats rise = load(rises), lower = exp(-abs(rise) * unit);
      store(kept, rise > 0 ? lower : splat(1)), store(shares, rise > 0 ? splat(1) : lower);
      for (int64_t i = 0; i < count; ++i)
        into.from(first + i).merge_one(added.from(first + i), kept[i], shares[i]);
    }
  }

 private:
  // `kept` is the weight of the result so far, and `share` that of the span's.
  BATON_INLINE void merge_one(const Partials& span, float kept, float share) const {
    const Partial all = *of, added = *span.of;
    if (added.total == 0) return;
    *of = {std::max(all.top, added.top), all.total * kept + added.total * share};
    for (int64_t i = 0; i < width; i += kLanes)
      store(values + i, mul_add(load(span.values + i), splat(share), load(values + i) * kept));
  }
};

class PartialsRoom {
 public:
  Partials reserve(int64_t queries, int64_t width) {
    return {of_.reserve(queries), values_.reserve(queries * width), width};
  }

 private:
  Scratch<Partial> of_;
  Scratch<float> values_;
};

// Runs one layer's attention. A Work is some queries that read the same keys (head_queries.h,
// token_heads.h), from its `first_key` up to its `length`. A Kernel is made from a Work, and has:
//   span(start, partials)      computes the span from `start` on
//   unit(work)                 for Partials::merge
//   sink(work, logit)          the Partial of a key that has no value
//   finish(values, total, out) turns a query's sums into its result
//
// Unless whole Works load the threads evenly, one with much of a thread's share of the spans is
// divided among the threads.
template <class Kernel, class Work>
class SpanAttention {
 public:
  explicit SpanAttention(const std::vector<Work>& works) : works_(works) {
    for (const Work& work : works) {
      int64_t count = all_of(work).end - all_of(work).first;
      spans_ += count, longest_ = std::max(longest_, count);
    }
  }

  void run() {
    if (is_even())
      return parallel_for(works_.size(), [&](int64_t i) { compute(all_of(works_[i])); });
    cut_pieces();
    parallel_for(pieces_.size(), [&](int64_t i) { compute(pieces_[i]); });
    parallel_for(divided_.size(), [&](int64_t i) {
      const Piece& whole = divided_[i];
      merge(whole, [&](int64_t span) { return kept(whole, span); });
    });
  }

 private:
  static constexpr int64_t kMostKept = 1 << 24;  // floats

  struct Piece {
    const Work* work;
    int64_t first, end;  // spans
    int64_t place = -1;  // in `kept_`, of the divided work's first result
  };

  static Piece all_of(const Work& work) {
    return {&work, work.first_key / kSpan, ceil_div(work.length, kSpan)};
  }

  bool is_even() const {
    const int64_t threads = allowed_threads();
    return threads == 1 || 9 * round_up(works_.size(), threads) * longest_ <= 10 * spans_;
  }

  void cut_pieces() {
    int64_t share = task_size(spans_, spans_ + 1), run = ceil_div(share, 4), places = 0, width = 0;
    for (const Work& work : works_) {
      Piece whole = all_of(work);
      int64_t count = whole.end - whole.first, results = count * work.queries;
      width = work.width();
      if (count <= run || 2 * count <= share || (places + results) * width > kMostKept) {
        pieces_.push_back(whole);
        continue;
      }
      whole.place = std::exchange(places, places + results);
      divided_.push_back(whole);
      for (int64_t first = whole.first; first < whole.end; first += run)
        pieces_.push_back({&work, first, std::min(first + run, whole.end), whole.place});
    }
    thread_local PartialsRoom room;
    kept_ = room.reserve(places, width);
  }

  Partials kept(const Piece& piece, int64_t span) const {
    return kept_.from(piece.place + (span - all_of(*piece.work).first) * piece.work->queries);
  }

  void compute(const Piece& piece) const {
    Kernel kernel(*piece.work);
    if (piece.place >= 0) {
      for (int64_t span = piece.first; span < piece.end; ++span)
        kernel.span(span * kSpan, kept(piece, span));
      return;
    }
    thread_local PartialsRoom room;
    Partials latest = room.reserve(piece.work->queries, piece.work->width());
    merge(piece, [&](int64_t span) { return kernel.span(span * kSpan, latest), latest; });
  }

  template <class Results>
  static void merge(const Piece& piece, Results results_of) {
    thread_local PartialsRoom room;
    const Work& work = *piece.work;
    Partials all = room.reserve(work.queries, work.width());
    std::fill_n(all.values, work.queries * all.width, 0.f);
    for (int64_t q = 0; q < work.queries; ++q)
      all.of[q] = work.sink(q) ? Kernel::sink(work, *work.sink(q)) : Partial{};
    for (int64_t span = piece.first; span < piece.end; ++span)
      all.merge(results_of(span), work.queries, Kernel::unit(work));
    for (int64_t q = 0; q < work.queries; ++q)
      Kernel::finish(all.from(q).values, all.width, all.of[q].total, work.output(q));
  }

  const std::vector<Work>& works_;
  int64_t spans_ = 0, longest_ = 0;  // of all works, and of the longest
  std::vector<Piece> pieces_, divided_;
  Partials kept_;
};

template <class Kernel, class Work>
void attend_by_spans(const std::vector<Work>& works) {
  SpanAttention<Kernel, Work>(works).run();
}

// What the kernels for caches of floats have in common. Their scores are not yet scaled.
struct FloatScores {
  static float unit(const auto& work) { return work.layer->scale; }
  static Partial sink(const auto& work, float logit) { return {logit / unit(work), 1}; }

  static void finish(const float* values, int64_t width, float total, float* out) {
    float factor = 1.f / total;
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(values + i) * factor);
  }
};

}  // namespace baton
