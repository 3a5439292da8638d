// Caches of plain rows, [slots, width]: MLA's latent and the indexer's keys.
//
// All heads share such a key. So here the keys are dot.h's inputs, and one token's queries are laid
// out as its weights, with one head in each lane. Any slot can then be read at the same cost, which
// sparse attention needs. A cache with one key for each `rate` positions spreads it over their
// slots, which lie in one block.
#pragma once

#include <algorithm>

#include "dot.h"
#include "kernel.h"

namespace baton {

constexpr int kRowSpan = 128;  // keys handled at a time

// Some heads of one token's queries, laid out as [width / kGroup, heads, kGroup], with zero heads
// to fill the last vector. Valid until this thread makes another HeadLanes.
template <class Dot>
class HeadLanes {
  using Weight = typename Dot::Weight;

 public:
  HeadLanes(const Tensor& q, int64_t row, int64_t first_head, int64_t heads)
      : lanes(round_up(heads, kLanes)), words_(q.width / Dot::kGroup) {
    thread_local Scratch<Weight> scratch;
    data_ = scratch.reserve((lanes + 1) * q.width);
    Weight* head = data_ + lanes * q.width;
    for (int64_t h = 0; h < lanes; ++h) {
      for (int64_t d = 0; d < q.width; d += kLanes)
        store_floats(head + d, h < heads ? load(q.at(row, first_head + h) + d) : Floats{});
      for (int64_t word = 0; word < words_; ++word)
        std::memcpy(data_ + (word * lanes + h) * Dot::kGroup, head + word * Dot::kGroup, 4);
    }
  }

  // Calls f(key, first lane, scores) for each key, and for each vector of heads in ascending order.
  template <class Keys, class F>
  void score(const Keys& keys, F f) const {
    const Weight* data = data_;
    int64_t stride = lanes, vectors = lanes / kLanes;
    for (int64_t k0 = 0; k0 < keys.count; k0 += kBlockRows) {
      keys.prefetch(k0 + 2 * kBlockRows, kBlockRows);
      for_blocks(keys.count - k0, 0, vectors, [&]<int Rows, int Vectors>(int64_t v0) {
        Block<Dot, Rows, Vectors> block;
        block.accumulate(
            0, words_, [&](int r, int64_t word) { return keys.rows[k0 + r] + word * Dot::kGroup; },
            [&](int v, int64_t word) {
              return data + (word * stride + (v0 + v) * kLanes) * Dot::kGroup;
            });
        block.each([&](int r, int v, Floats sum) { f(k0 + r, (v0 + v) * kLanes, sum); });
      });
    }
  }

  const int64_t lanes;

 private:
  int64_t words_;
  Weight* data_;
};

// Up to kRowSpan keys as inputs for dot.h. Valid until this thread makes another.
template <class Dot>
struct KeySpan {
  using Input = typename Dot::Input;
  using Stored = typename Dot::Weight;

  const Input* rows[kRowSpan];
  int64_t count, width;

  // `row_of(k)` gives the address of key k.
  template <class Row>
  KeySpan(int64_t width, int64_t count, Row row_of) : count(count), width(width) {
    if constexpr (std::is_same_v<Input, Stored>) {
      for (int64_t k = 0; k < count; ++k) rows[k] = row_of(k);
      prefetch(0, 2 * kBlockRows);
    } else {
      thread_local Scratch<Input> scratch;
      Input* widened = scratch.reserve(kRowSpan * width);
      for (int64_t k = 0; k < count; ++k, widened += width) {
        const Stored* key = row_of(k);
        for (int64_t d = 0; d < width; d += kLanes) store(widened + d, load_floats(key + d));
        rows[k] = widened;
      }
    }
  }

  BATON_INLINE void prefetch(int64_t first, int64_t keys) const {
    for (int64_t k = first; k < std::min(count, first + keys); ++k)
      for (int64_t d = 0; d < width; d += kCacheLine / sizeof(Input))
        __builtin_prefetch(rows[k] + d);
  }
};

}  // namespace baton
