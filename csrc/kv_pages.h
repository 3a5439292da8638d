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

constexpr int kPageSlots = 16, kPageVectors = kPageSlots / kLanes;

// One head's keys and values in one page.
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

  static bool is_whole_vectors(const Tensor& cache) {
    return dim_of(cache) % (kLanes * kGroup) == 0;
  }

  // Writes all the page's slots at once, from rows that are `stride` apart. This and read_all need
  // is_whole_vectors().
  void write_all(const Value* rows, int64_t stride) const {
    for (int64_t slot = 0; slot < kPageSlots; slot += kLanes)
      for (int64_t d = 0; d < dim; d += kLanes * kGroup)
        copy_transposed(rows + slot * stride + d, stride, key_at(slot) + d * kPageSlots,
                        kKeyStride);
    each_value_vector(rows, stride, [](const Value* even, const Value* odd, Value* words) {
      if constexpr (kGroup == 1) {
        store(words, load(even));
      } else {
        store(words, paired(load<Halves>(even), load<Halves>(odd)));
      }
    });
  }

  void read_all(Value* rows, int64_t stride) const {
    for (int64_t slot = 0; slot < kPageSlots; slot += kLanes)
      for (int64_t d = 0; d < dim; d += kLanes * kGroup)
        copy_transposed(key_at(slot) + d * kPageSlots, kKeyStride, rows + slot * stride + d,
                        stride);
    each_value_vector(rows, stride, [](Value* even, Value* odd, const Value* words) {
      if constexpr (kGroup == 1) {
        store(even, load(words));
      } else {
        store(even, __builtin_convertvector(load<Words>(words), Halves));
        store(odd, __builtin_convertvector(load<Words>(words) >> 16, Halves));
      }
    });
  }

 private:
  static constexpr int64_t kKeyStride = kPageSlots * kGroup;

  static void copy_transposed(const Value* from, int64_t from_stride, Value* to,
                              int64_t to_stride) {
    Ints square[kLanes];
    for (int i = 0; i < kLanes; ++i) square[i] = load<Ints>(from + i * from_stride);
    transpose(square);
    for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, square[i]);
  }

  // For each vector of values, calls f(its address in the row of a word's first slot, its address
  // in the row of the word's last slot, the address of their words in the page).
  template <class Row, class F>
  void each_value_vector(Row* rows, int64_t stride, F f) const {
    for (int64_t slot = 0, end = dim; slot < kPageSlots; slot += kGroup) {
      Row* row = rows + slot * stride + end;
      for (int64_t d = 0; d < end; d += kLanes)
        f(row + d, row + (kGroup - 1) * stride + d, value_at(slot) + d * kGroup);
    }
  }

  Value* key_at(int64_t slot) const { return keys() + slot % kPageSlots * kGroup; }
  Value* value_at(int64_t slot) const {
    return values() + slot % kPageSlots / kGroup * dim * kGroup + slot % kGroup;
  }
};

}  // namespace baton
