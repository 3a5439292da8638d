// One span of attention over int8 pages, in which both products are exact sums of integers.
// docs/arithmetic.md defines every step.
#pragma once

#include "int8_queries.h"

namespace baton {

constexpr int kRun = 64, kRunPages = kRun / kPageSlots;  // keys whose weights share a scale
constexpr int kRuns = kSpan / kRun;
constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f, kTopWeight = 0x1p20f;

// kTopWeight * 2^x for x up to 0, to about four digits. It is exact at 0, and 0 below -40.
BATON_INLINE inline Floats weight_of(Floats x) {
  Floats shifted = x + kRounder, fraction = x - (shifted - kRounder);
  Floats series = splat(0.0550089f * kTopWeight);
  for (float term : {0.242211f, 0.693283f, 1.f})
    series = mul_add(series, fraction, splat(term * kTopWeight));
  return x >= -40.f ? (Floats)((Words)series + ((Words)shifted << 23)) : Floats{};
}

// The Dot for signed values in the lanes, times weights from 0 to 127.
struct DotValues : DotInt8 {
  using Weight = int8_t;
  static constexpr bool kLongSums = false;

  BATON_INLINE static Ints weights(const Weight* from, int) { return load<Ints>(from); }
  BATON_INLINE static Sum add(Sum sum, Ints values, Ints x) { return DotInt8::add(sum, x, values); }
};

// The arithmetic of a Kernel of spans.h, whose class sets `pages_` for each span. Scores are in
// powers of two.
class Int8Span {
 public:
  static float unit(const auto&) { return kLn2; }
  static Partial sink(const auto&, float logit) { return {logit * kLog2E, kTopWeight}; }

  static void finish(const float* values, int64_t width, float total, float* out) {
    hadamard(values, width, rotation_of(width), out);
    float factor = 1.f / (total * rotation_of(width));
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(out + i) * factor);
  }

 protected:
  Int8Span(const auto& work, RowShape shape)
      : shape_(shape),
        head_(part(work, 0, shape.value)),
        tail_(part(work, shape.value, shape.key)),
        seen_by_all_{work.earliest(work.queries - 1), work.limit(0)} {}

  // Computes the span from `start` on, for one register block's queries.
  template <Hint How>
  void attend(const auto& work, int64_t start, int64_t first, int64_t count, const Partials& out) {
    Seen seen[kBlockRows];
    std::fill_n(seen, kBlockRows, Seen{0, kSpan});
    const bool is_cut = start < seen_by_all_.first || start + kSpan > seen_by_all_.end;
    for (int64_t r = 0; is_cut && r < count; ++r) {
      seen[r] = {std::clamp<int64_t>(work.earliest(first + r) - start, 0, kSpan),
                 std::clamp<int64_t>(work.limit(first + r) - start, 0, kSpan)};
    }
    attend_block<How>(first, {seen, seen + count}, out.from(first));
  }

  const RowShape shape_;
  const int8_t* const* pages_;  // Only those with keys that a query sees are read.
  // What to prefetch while a page's keys are read, and while its values are.
  const int8_t *const *with_keys_, *const *with_values_;

 private:
  // Some keys that a query sees.
  struct Seen {
    int64_t first, end;
  };

  // A row's weights, lane by lane: their total, and each run's largest times its value's scale.
  struct Weighed {
    Ints total;
    Floats largest[kRuns];
  };

  int64_t values_at() const { return kPageSlots * (shape_.key + kScaleBytes); }

  static QueryPart part(const auto& work, int64_t begin, int64_t end) {
    return {work.queries, begin, end, work.layer->scale * kLog2E,
            [&](int64_t q) { return work.input(q); }};
  }

  template <Hint How>
  void attend_block(int64_t first, std::span<const Seen> seen, const Partials& out) {
    const int64_t count = seen.size(), hidden = seen.front().first, visible = seen.back().end;
    if (visible <= hidden) return void(std::fill_n(out.of, count, Partial{}));
    begin_ = hidden / kRun * kRun, end_ = round_up(visible, kRun);
    first_page_ = hidden / kPageSlots, end_page_ = ceil_div(visible, kPageSlots);
    std::fill(value_scales_ + begin_, value_scales_ + first_page_ * kPageSlots, 0);
    std::fill(value_scales_ + end_page_ * kPageSlots, value_scales_ + end_, 0);
    score<How, false>(head_, first, count);
    if (tail_) score<Hint::kNone, true>(tail_, first, count);
    for (int64_t r = 0; r < count; ++r) out.of[r].top = top_of(r, seen[r]);
    // Folding a row's lanes is one long chain of steps, so the rows take it side by side.
    Weighed weighed[kBlockRows];
    for (int64_t r = 0; r < count; ++r) weigh(r, out.of[r].top, weighed[r]);
    Floats factors[kBlockRows];
    for (int64_t r = 0; r < count; ++r) {
      out.of[r].total = sum_lanes(weighed[r].total);
      weight_scales_[r] = max_lanes_of_each(weighed[r].largest) * (1.f / 127);
      factors[r] = 1 / weight_scales_[r];
    }
    for (int64_t r = 0; r < count; ++r) round_weights(r, factors[r]);
    std::fill_n(out.values, count * out.width, 0.f);
    for_blocks(count, 0, shape_.value / kLanes, [&]<int Rows, int Vectors>(int64_t v0) {
      add_values<How, Rows, Vectors>(v0, out.values);
    });
  }

  // A page's scales are read only after its keys, because they would not have arrived earlier.
  template <Hint How, bool IsSecond>
  void score(const QueryPart& part, int64_t first, int64_t count) {
    for (int64_t r = 0; r < count; ++r)
      query_scales_[r] = part.scale(first + r), tops_[r] = splat(-kInfinity);
    auto scale = [this]<int Rows, int Vectors>(size_t key,
                                               Block<DotInt8, Rows, Vectors>& block) BATON_INLINE {
      Floats key_scales[Vectors];
      const int64_t at = kPageSlots * shape_.key;
      const bool is_apart = shape_.value_at;
      unrolled<Vectors>([&](int v) BATON_INLINE {
        const size_t own = key + v * kLanes;
        const int8_t* words = pages_[own / kPageSlots] + at + own % kPageSlots * kScaleBytes;
        key_scales[v] = part_scales(words, IsSecond);
        store(value_scales_ + own, part_scales(words, is_apart));
      });
      unrolled<Rows>([&](int r) BATON_INLINE {
        const float query_scale = query_scales_[r];
        Floats top = tops_[r];
        unrolled<Vectors>([&](int v) BATON_INLINE {
          float* place = scores_[r] + key + v * kLanes;
          Floats own = to_floats(block.sums[r][v]) * key_scales[v] * query_scale;
          if (IsSecond) own = load(place) + own;
          store(place, own);
          top = max(top, own);
        });
        tops_[r] = top;
      });
    };
    part.multiply<How>(first, count, pages_, with_keys_, first_page_, end_page_, scale);
  }

  // Returns a row's largest score, after hiding those that its query does not see.
  float top_of(int64_t r, Seen seen) {
    if (seen.first == begin_ && seen.end == end_) return max_lanes(tops_[r]);
    float* scores = scores_[r];
    std::fill(scores + begin_, scores + std::clamp(seen.first, begin_, end_), -kInfinity);
    std::fill(scores + std::clamp(seen.end, begin_, end_), scores + end_, -kInfinity);
    Floats top = splat(-kInfinity);
    for (int64_t i = begin_; i < end_; i += kLanes) top = max(top, load(scores + i));
    return max_lanes(top);
  }

  // Replaces a row's scores by their weights times their values' scales.
  BATON_INLINE void weigh(int64_t r, float top, Weighed& out) {
    Ints total = {};
    Floats* largest = out.largest;
    std::fill_n(largest, kRuns, splat(0x1p-100f));
    for (size_t i = begin_, end = end_; i < end; i += 4 * kLanes) {
      Floats weights[4];
      unrolled<4>([&](int v)
                      BATON_INLINE { weights[v] = load(scores_[r] + i + v * kLanes) - top; });
      unrolled<4>([&](int v) BATON_INLINE { weights[v] = weight_of(weights[v]); });
      unrolled<4>([&](int v) BATON_INLINE {
        total += to_nearest(weights[v]);
        store(scores_[r] + i + v * kLanes, weights[v] *= load(value_scales_ + i + v * kLanes));
      });
      largest[i / kRun] =
          max(largest[i / kRun], max(weights[0], weights[1], weights[2], weights[3]));
    }
    out.total = total;
  }

  void round_weights(int64_t r, const Floats& factors) {
    for (size_t i = begin_, end = end_; i < end; i += 4 * kLanes) {
      float factor = factors[i / kRun];
      auto level = [&](int v) { return to_nearest(load(scores_[r] + i + v * kLanes) * factor); };
      store_bytes(weights_[r] + i, level(0), level(1), level(2), level(3));
    }
  }

  template <Hint How, int Rows, int Vectors>
  BATON_NOINLINE void add_values(int64_t v0, float* sums) const {
    const int64_t width = shape_.value, offset = v0 * kLanes * 4, at = values_at() + offset;
    auto of = [width](const int8_t* values) {
      return [=](int v, int64_t word) { return values + (word * width + v * kLanes) * 4; };
    };
    for (int64_t p = first_page_, end_page = end_page_; p < end_page;) {
      const int64_t run = p / kRunPages;
      Block<DotValues, Rows, Vectors> block;
      for (int64_t end = std::min((run + 1) * kRunPages, end_page); p < end; ++p) {
        auto weight = [&](int r, int64_t word) { return weights_[r] + p * kPageSlots + word * 4; };
        if (v0 == 0) prefetch_line<How>(with_values_[p] + kPageSlots * width);  // for the scales
        block.template accumulate<How>(0, kPageSlots / 4, weight, of(pages_[p] + at),
                                       of(with_values_[p] + offset));
      }
      float* row = sums + v0 * kLanes;
      // GCC would otherwise keep every vector's address on the stack.
      asm volatile("" : "+r"(row));
      unrolled<Rows>([&](int r) BATON_INLINE {
        const Floats scale = splat(weight_scales_[r][run]);
        unrolled<Vectors>([&](int v) BATON_INLINE {
          float* to = row + r * width + v * kLanes;
          store(to, mul_add(to_floats(block.sums[r][v]), scale, load(to)));
        });
      });
    }
  }

  const QueryPart head_, tail_;
  const Seen seen_by_all_;  // Unlike the others, it is not counted from a span's start.
  // What a block of queries sees of the span, in whole runs and in pages.
  int64_t begin_, end_, first_page_, end_page_;
  alignas(kCacheLine) float scores_[kBlockRows][kSpan], value_scales_[kSpan];
  float query_scales_[kBlockRows];
  Floats tops_[kBlockRows];  // of all its scores, hidden ones too
  alignas(kCacheLine) int8_t weights_[kBlockRows][kSpan];
  Floats weight_scales_[kBlockRows];  // with a lane for each run
};

}  // namespace baton
