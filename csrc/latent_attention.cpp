// Multi-head latent attention in its absorbed form, dense or over selected keys (key_rows.h). The
// leading dimensions of a key also serve as its value.
//
// Order of summation: a score over the key's width, and a span's values in the order of its keys,
// with a correction every kRowSpan keys. No token shares a sum with another.
#include "key_rows.h"
#include "spans.h"
#include "token_heads.h"

namespace baton {
namespace {

// A Kernel of spans.h. Heads are the last dimension of every array, so the softmax runs lane by
// lane.
template <class Dot>
class LatentHeads : public FloatScores {
  using Input = typename Dot::Input;
  using Weight = typename Dot::Weight;
  static constexpr int kGroup = Dot::kGroup;

 public:
  explicit LatentHeads(const TokenHeads& work)
      : work_(work),
        queries_(work.layer->q, work.row, work.first_head, work.queries),
        width_(work.width()),
        scale_(unit(work)) {
    thread_local Scratch<float> weighted;
    thread_local Scratch<Input> values;
    weighted_ = weighted.reserve(width_ * kTaskHeads);
    values_ = values.reserve(kRowSpan * width_);
  }

  void span(int64_t start, const Partials& out) {
    for (int64_t d = 0; d < width_; ++d)
      std::fill_n(weighted_ + d * kTaskHeads, queries_.lanes, 0.f);
    std::fill_n(largest_, kTaskHeads, -kInfinity);
    std::fill_n(total_, kTaskHeads, 0.f);
    for (int64_t end = std::min(start + kSpan, work_.limit(0)); start < end; start += kRowSpan)
      add({work_.layer->q.width, std::min<int64_t>(kRowSpan, end - start),
           [&](int64_t key) { return work_.key<Weight>(start + key); }});
    for (int64_t head = 0; head < work_.queries; ++head)
      out.of[head] = {largest_[head], total_[head]};
    for (int64_t head = 0; head < work_.queries; head += kLanes) {
      for (int64_t d = 0; d < width_; d += kLanes) {
        Ints square[kLanes];
        for (int i = 0; i < kLanes; ++i)
          square[i] = load<Ints>(weighted_ + (d + i) * kTaskHeads + head);
        transpose(square);
        for (int i = 0; i < kLanes && head + i < work_.queries; ++i)
          store(out.from(head + i).values + d, square[i]);
      }
    }
  }

 private:
  void add(const KeySpan<Dot>& keys) {
    queries_.score(keys, [&](int64_t key, int64_t head, Floats scores)
                             BATON_INLINE { store(scores_[key] + head, scores); });
    for (int64_t head = 0; head < queries_.lanes; head += kLanes) weigh(keys.count, head);
    group_values(keys);
    add_values(ceil_div(keys.count, kGroup));
  }

  // Turns scores into unnormalised weights, laid out as [keys / kGroup, heads, kGroup].
  void weigh(int64_t count, int64_t head) {
    Floats previous = load(largest_ + head), largest = previous;
    for (int64_t key = 0; key < count; ++key) largest = max(largest, load(scores_[key] + head));
    Floats correction = exp((previous - largest) * scale_);
    Floats total = load(total_ + head) * correction;
    auto weight = [&](int64_t key) {
      Floats w = key < count ? exp((load(scores_[key] + head) - largest) * scale_) : Floats{};
      total += w;
      return w;
    };
    for (int64_t key = 0; key < count; key += kGroup) {
      Weight* to = weights_ + key * kTaskHeads + head * kGroup;
      Floats first = weight(key);
      if constexpr (kGroup == 1) {
        store(to, first);
      } else {
        store(to, paired(to_bf16(first), to_bf16(weight(key + 1))));
      }
    }
    store(largest_ + head, largest);
    store(total_ + head, total);
    store(correction_ + head, correction);
  }

  // Copies the values into [keys / kGroup, width, kGroup]. A last odd key is repeated, with a
  // weight of zero.
  void group_values(const KeySpan<Dot>& keys) {
    for (int64_t key = 0, width = width_; key < keys.count; key += kGroup) {
      const Input *even = keys.rows[key], *odd = keys.rows[std::min(key + 1, keys.count - 1)];
      Input* to = values_ + key * width;
      if constexpr (kGroup == 1) {
        std::copy_n(even, width, to);
      } else if constexpr (std::is_same_v<Input, Bf16>) {
        for (int64_t d = 0; d < width; d += kLanes)
          store(to + 2 * d, paired(load<Halves>(even + d), load<Halves>(odd + d)));
      } else {
        for (int64_t d = 0; d < width; ++d) to[2 * d] = even[d], to[2 * d + 1] = odd[d];
      }
    }
  }

  void add_values(int64_t words) {
    int64_t width = width_, vectors = queries_.lanes / kLanes;
    const Input* values = values_;
    for (int64_t d0 = 0; d0 < width; d0 += kBlockRows) {
      for_blocks(width - d0, 0, vectors, [&]<int Rows, int Vectors>(int64_t v0) {
        float* sums = weighted_ + d0 * kTaskHeads + v0 * kLanes;
        auto sum_at = [&](int r, int v) { return sums + r * kTaskHeads + v * kLanes; };
        Block<Dot, Rows, Vectors> block([&](int r, int v) {
          return load(sum_at(r, v)) * load(correction_ + (v0 + v) * kLanes);
        });
        block.accumulate(
            0, words,
            [&](int r, int64_t word) { return values + (word * width + d0 + r) * kGroup; },
            [&](int v, int64_t word) {
              return weights_ + (word * kTaskHeads + (v0 + v) * kLanes) * kGroup;
            });
        block.each([&](int r, int v, Floats sum) { store(sum_at(r, v), sum); });
      });
    }
  }

  const TokenHeads& work_;
  const HeadLanes<Dot> queries_;
  int64_t width_;
  float scale_;
  float* weighted_;  // [width, heads]
  Input* values_;
  alignas(kCacheLine) float scores_[kRowSpan][kTaskHeads];
  alignas(kCacheLine) Weight weights_[kRowSpan * kTaskHeads];
  float largest_[kTaskHeads], correction_[kTaskHeads], total_[kTaskHeads];
};

// token_heads.h explains the arguments.
void latent_attention(Step& step, Tensor q, Tensor recent, int64_t window, Tensor cache,
                      int64_t rate, Tensor selection, Tensor sinks, float scale, Tensor out) {
  const LatentLayer layer{step, q, recent, window, cache, rate, selection, sinks, scale, out};
  with_cache_dot(cache ? cache : recent, [&]<class Dot>(Dot) {
    attend_by_spans<LatentHeads<Dot>>(TokenHeads::all_of(layer));
  });
}
BATON_KERNEL(latent_attention);

}  // namespace
}  // namespace baton
