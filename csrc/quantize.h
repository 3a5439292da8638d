// Quantises rows to int8. Weights and activations take the same path, which uses only additions and
// single roundings, so every instruction set gives the same bytes.
#pragma once

#include "simd.h"

namespace baton {

struct GroupScale {
  float scale;  // value = scale * int8
  int32_t sum;  // of the int8 values
};

// Rounds values that are `gain` times too large. The scale leaves room for a value of `room`.
BATON_INLINE inline GroupScale round_group(const float* values, int64_t count, float gain,
                                           int8_t* out, float room = 0) {
  Floats magnitudes = splat(room + 1e-30f);  // All zeros must not divide by zero.
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += kLanes) magnitudes = max(magnitudes, abs(load(values + i)));
  float largest = max_lanes(magnitudes), factor = 127.f / largest;
  Ints sums = {};
  auto level = [&](int64_t i) BATON_INLINE {
    Ints rounded = __builtin_convertvector(round(load(values + i) * factor), Ints);
    sums += rounded;
    return rounded;
  };
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes)
    store_bytes(out + i, level(i), level(i + kLanes), level(i + 2 * kLanes), level(i + 3 * kLanes));
  for (; i < count; i += kLanes) store(out + i, to_bytes(level(i)));
  return {largest / (127.f * gain), sum_lanes(sums)};
}

// Returns the largest magnitude of the sum of two neighbours, an even value and the next. With
// that as its `room`, a pair's products with unsigned bytes fit 16 bits.
BATON_INLINE inline float largest_pair(const float* values, int64_t count) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Pairs pairs = load<Pairs>(values + i);
    sums = max(sums, abs((Floats)pairs + (Floats)(pairs >> 32)));
  }
  return max_lanes(sums);
}

// A Hadamard transform of each `rotation` values. It is unnormalised: the result is sqrt(rotation)
// times too large. `out` may be `row`.
void hadamard(const float* row, int64_t width, int64_t rotation, float* out);

// Rounds each `group` values with a scale of their own. With `rotated`, they first pass through an
// orthonormal Hadamard matrix, which spreads outliers and keeps dot products. The group is then a
// power of two.
void quantize_row(const float* row, int64_t width, int64_t group, bool rotated, int8_t* out,
                  GroupScale* scales);

}  // namespace baton
