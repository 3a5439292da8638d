// Multi-head latent attention in its absorbed form, dense or over selected keys (key_rows.h). The
// leading dimensions of a key also serve as its value.
//
// Order of summation: a score over the key's width, and an output over the token's keys in order of
// position, with a correction every kRowSpan keys. The keys of a window come first. No token shares
// a sum with another.
#include "key_rows.h"
#include "thread_pool.h"

namespace baton {
namespace {

constexpr int kTaskHeads = 64;

// Attention for up to kTaskHeads heads of one token. Heads are the last dimension of every array,
// so the softmax runs lane by lane.
template <class Dot>
class LatentHeads {
  using Input = typename Dot::Input;
  using Weight = typename Dot::Weight;
  static constexpr int kGroup = Dot::kGroup;

 public:
  LatentHeads(const HeadLanes<Dot>& queries, int64_t width, float scale)
      : queries_(queries), width_(width), scale_(scale) {
    thread_local Scratch<float> weighted;
    thread_local Scratch<Input> values;
    weighted_ = weighted.reserve(width * kTaskHeads);
    values_ = values.reserve(kRowSpan * width);
    std::fill_n(weighted_, width * kTaskHeads, 0.f);
    std::fill_n(largest_, kTaskHeads, -kInfinity);
  }

  // It must come before any key. See RunningSoftmax in softmax.h.
  void set_sink(int64_t head, float logit) { largest_[head] = logit / scale_, total_[head] = 1; }

  // Adds `count` keys of a cache. Key i is in slot(i).
  template <class Slot>
  void add_keys(const Tensor& cache, int64_t count, Slot slot) {
    for (int64_t start = 0; start < count; start += kRowSpan)
      add({cache, std::min<int64_t>(kRowSpan, count - start),
           [&](int64_t key) { return slot(start + key); }});
  }

  void finish(int64_t head, float* out) const {
    float factor = 1.f / total_[head];
    for (int64_t d = 0; d < width_; ++d) out[d] = weighted_[d * kTaskHeads + head] * factor;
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
        Block<Dot, Rows, Vectors> block;
        float* sums = weighted_ + d0 * kTaskHeads + v0 * kLanes;
        auto sum_at = [&](int r, int v) { return sums + r * kTaskHeads + v * kLanes; };
        block.each([&](int r, int v, Floats& sum) {
          sum = load(sum_at(r, v)) * load(correction_ + (v0 + v) * kLanes);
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

  const HeadLanes<Dot>& queries_;
  int64_t width_;
  float scale_;
  float* weighted_;  // [width, heads]
  Input* values_;
  alignas(kCacheLine) float scores_[kRowSpan][kTaskHeads];
  alignas(kCacheLine) Weight weights_[kRowSpan * kTaskHeads];
  float largest_[kTaskHeads], correction_[kTaskHeads], total_[kTaskHeads] = {};
};

// q is [rows, heads, key width] and out [rows, heads, value width]. A row sees its last `window`
// positions in `recent`, and then keys of `cache`, which has one for each `rate` positions. Either
// cache may be absent. `selection` holds the numbers of a row's keys in ascending order, then -1.
// Without it, the row sees every key whose positions end by its own.
void latent_attention(Step& step, Tensor q, Tensor recent, int64_t window, Tensor cache,
                      int64_t rate, Tensor selection, Tensor sinks, float scale, Tensor out) {
  const Step windowed = step.windowed();
  int64_t run = round_up(task_size(step.rows * q.parts, kTaskHeads), kLanes);
  int64_t tasks_per_row = ceil_div(q.parts, run);
  with_cache_dot(cache ? cache : recent, [&]<class Dot>(Dot) {
    parallel_for(step.rows * tasks_per_row, [&](int64_t task) {
      int64_t row = task / tasks_per_row, first_head = task % tasks_per_row * run;
      int64_t heads = std::min(run, q.parts - first_head);
      int64_t sequence = step.sequence_of(row), end = step.positions[row] + 1;
      int64_t near = std::min(end, window), far = cache ? end / rate : 0;
      const int32_t* picks = selection.at<int32_t>(row);
      if (selection) far = std::find(picks, picks + selection.width, -1) - picks;

      HeadLanes<Dot> queries(q, row, first_head, heads);
      LatentHeads<Dot> attention(queries, out.width, scale);
      for (int64_t head = 0; sinks && head < heads; ++head)
        attention.set_sink(head, sinks.at(0)[first_head + head]);
      attention.add_keys(recent, near,
                         [&](int64_t key) { return windowed.slot(sequence, end - near + key); });
      attention.add_keys(whole_keys(cache, rate), far, [&](int64_t key) {
        return step.slot(sequence, (selection ? picks[key] : key) * rate);
      });
      for (int64_t head = 0; head < heads; ++head)
        attention.finish(head, out.at(row, first_head + head));
    });
  });
}
BATON_KERNEL(latent_attention);

// Stores the step's rows at the step's slots. With a `rate`, only the last row of each group
// counts.
void append_rows(Step& step, Tensor x, Tensor cache, bool windowed, int64_t rate) {
  const int32_t* slots = windowed ? step.window_slots : step.slots;
  with_cache_dot(cache, [&]<class Dot>(Dot) {
    parallel_rows(step.rows, x.width, [&](int64_t row) {
      if ((step.positions[row] + 1) % rate) return;
      auto* to = cache.at<typename Dot::Weight>(slots[row] + 1 - rate);
      for (int64_t d = 0; d < x.width; d += kLanes) store_floats(to + d, load(x.at(row) + d));
    });
  });
}
BATON_KERNEL(append_rows);

}  // namespace
}  // namespace baton
