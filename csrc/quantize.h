// Quantises rows to int8. Weights and activations take the same path, which uses only additions and
// single roundings, so every instruction set gives the same bytes.
#pragma once

#include <functional>

#include "simd.h"

namespace baton {

struct GroupScale {
  float scale;  // value = scale * int8
  int32_t sum;  // of the int8 values
};

// The largest magnitude in each lane.
BATON_INLINE inline Floats largest_magnitudes(const float* values, int64_t count) {
  Floats largest = {};
  int64_t i = 0;
  auto at = [&](int v) BATON_INLINE { return abs(load(values + i + v * kLanes)); };
  for (; i + 4 * kLanes <= count; i += 4 * kLanes)
    largest = max(largest, max(at(0), at(1), at(2), at(3)));
  for (; i < count; i += kLanes) largest = max(largest, at(0));
  return largest;
}

// Rounds `factor` times the values to bytes. Returns their sum in each lane.
BATON_INLINE inline Ints round_scaled(const float* values, int64_t count, float factor,
                                      int8_t* out) {
  Ints sums = {};
  int64_t i = 0;
  auto level = [&](int v)
                   BATON_INLINE { return to_nearest(load(values + i + v * kLanes) * factor); };
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    Ints a = level(0), b = level(1), c = level(2), d = level(3);
    store_bytes(out + i, a, b, c, d);
    sums += (a + b) + (c + d);
  }
  for (; i < count; i += kLanes) {
    Ints a = level(0);
    store(out + i, to_bytes(a));
    sums += a;
  }
  return sums;
}

// Finding a scale is a long chain of dependent steps, so several groups take it side by side.
constexpr int kGroupsTogether = 4;

// Rounds each of `groups` runs of `count` values, which are `gain` times too large. A group's scale
// leaves room for every lane of room(its values, count). Calls take(number, scale) for each group,
// whose bytes go to out(number).
template <class Room, class Out, class Take>
BATON_INLINE inline void round_groups(const float* values, int64_t groups, int64_t count,
                                      float gain, Room room, Out out, Take take) {
  for (int64_t first = 0; first < groups; first += kGroupsTogether) {
    auto each_group = [&](auto f) BATON_INLINE {
      unrolled<kGroupsTogether>([&](int g) BATON_INLINE {
        if (first + g < groups) f(g, values + (first + g) * count);
      });
    };
    Floats magnitudes[kGroupsTogether] = {};
    each_group([&](int g, const float* from) BATON_INLINE {
      magnitudes[g] = max(room(from, count) + 1e-30f, largest_magnitudes(from, count));  // never 0
    });
    const Floats largest = max_lanes_of_each(magnitudes);
    const Floats factors = 127.f / largest, scales = largest / (127.f * gain);
    Ints sums[kGroupsTogether] = {};
    each_group([&](int g, const float* from) BATON_INLINE {
      sums[g] = round_scaled(from, count, factors[g], out(first + g));
    });
    const Ints totals = fold_lanes_of_each(sums, std::plus());
    each_group([&](int g, const float*)
                   BATON_INLINE { take(first + g, GroupScale{scales[g], totals[g]}); });
  }
}

constexpr auto no_room = [](const float*, int64_t) BATON_INLINE { return Floats{}; };

// Room for the sum of any two neighbours, an even value and the next. With it, a pair's products
// with unsigned bytes fit 16 bits.
constexpr auto room_for_pairs = [](const float* values, int64_t count) BATON_INLINE {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Pairs pairs = load<Pairs>(values + i);
    sums = max(sums, abs((Floats)pairs + (Floats)(pairs >> 32)));
  }
  return sums;
};

// A Hadamard transform of each `rotation` values. It is unnormalised: the result is sqrt(rotation)
// times too large. `out` may be `row`.
void hadamard(const float* row, int64_t width, int64_t rotation, float* out);

// Rounds each `group` values with a scale of their own. With `rotated`, they first pass through an
// orthonormal Hadamard matrix, which spreads outliers and keeps dot products. The group is then a
// power of two.
void quantize_row(const float* row, int64_t width, int64_t group, bool rotated, int8_t* out,
                  GroupScale* scales);

}  // namespace baton
