// The layout of one layer's keys and values: [pages, heads, 2, 16 * head_dim].
//
// A page is 16 consecutive slots, whatever the block size. Both halves are laid out as weights for
// dot.h, so attention multiplies straight out of the cache:
//   keys    [head_dim / kGroup, 16 slots, kGroup]   summed over the head's dimensions
//   values  [16 slots / kGroup, head_dim, kGroup]   summed over slots
#pragma once

#include "dot.h"
#include "kernel.h"

namespace baton {

constexpr int kPageSlots = 16;

// One head's share of one page.
template <class Dot>
struct Page {
  using Value = typename Dot::Weight;
  static constexpr int kGroup = Dot::kGroup;

  Value* data;
  int64_t dim;

  static int64_t dim_of(const Tensor& cache) { return cache.width / (2 * kPageSlots); }

  static Page holding(const Tensor& cache, int64_t slot, int64_t head) {
    return {cache.at<Value>(slot / kPageSlots, head), dim_of(cache)};
  }

  Value* keys() const { return data; }
  Value* values() const { return data + kPageSlots * dim; }

  // `row` is a key followed by its value.
  void write(int64_t slot, const Value* row) const {
    Value *key = key_at(slot), *value = value_at(slot);
    for (int64_t d = 0, end = dim; d < end; d += kGroup)
      std::memcpy(key + d * kPageSlots, row + d, 4);
    for (int64_t d = 0, end = dim; d < end; ++d) value[d * kGroup] = row[end + d];
  }

  void read(int64_t slot, Value* row) const {
    const Value *key = key_at(slot), *value = value_at(slot);
    for (int64_t d = 0, end = dim; d < end; d += kGroup)
      std::memcpy(row + d, key + d * kPageSlots, 4);
    for (int64_t d = 0, end = dim; d < end; ++d) row[end + d] = value[d * kGroup];
  }

 private:
  Value* key_at(int64_t slot) const { return keys() + slot % kPageSlots * kGroup; }
  Value* value_at(int64_t slot) const {
    return values() + slot % kPageSlots / kGroup * dim * kGroup + slot % kGroup;
  }
};

}  // namespace baton
