#include "quantize.h"

#include <bit>
#include <cmath>

#include "kernel.h"
#include "thread_pool.h"

namespace baton {
namespace {

template <int Distance = 1>
BATON_INLINE inline Floats butterflies_within(Floats v) {
  if constexpr (Distance == kLanes) {
    return v;
  } else {
    Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
    return butterflies_within<2 * Distance>(exact_mul_add(v, signs, swap_lanes<Distance>(v)));
  }
}

// The stages between Count vectors that lie `distance` apart, after those `Within` each vector.
template <int Count, bool Within>
BATON_INLINE inline void butterflies(const float* from, int64_t distance, float* to) {
  Floats v[Count];
  unrolled<Count>([&](int i) BATON_INLINE {
    v[i] = Within ? butterflies_within(load(from + i * distance)) : load(from + i * distance);
  });
  unrolled<std::countr_zero<unsigned>(Count)>([&](int stage) BATON_INLINE {
    unrolled<Count / 2>([&](int pair) BATON_INLINE {
      int i = pair + (pair & -(1 << stage)), j = i + (1 << stage);
      v[j] = std::exchange(v[i], v[i] + v[j]) - v[j];
    });
  });
  unrolled<Count>([&](int i) BATON_INLINE { store(to + i * distance, v[i]); });
}

// Calls f<Count>() with the largest power of two that is above neither `count` nor Most, or with 1.
template <int Most, class F>
BATON_INLINE inline void with_count(int64_t count, F f) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most / 2>(count, f);
  }
  f.template operator()<Most>();
}

// Rotates and rounds weights. `scales` is [rows, groups].
void quantize(Step& step, Tensor x, Tensor values, Tensor scales) {
  parallel_rows(step.rows, x.width, [&](int64_t row) {
    thread_local Scratch<GroupScale> scratch;
    GroupScale* groups = scratch.reserve(scales.width);
    quantize_row(x.at(row), x.width, x.width / scales.width, true, values.at<int8_t>(row), groups);
    for (int64_t g = 0; g < scales.width; ++g) scales.at(row)[g] = groups[g].scale;
  });
}
BATON_KERNEL(quantize);

}  // namespace

// Each pass takes as many stages as fit the registers.
void hadamard(const float* row, int64_t width, int64_t rotation, float* out) {
  int64_t done = 1;
  do {
    int64_t distance = std::max<int64_t>(done, kLanes);
    with_count<kVectorRegisters / 2>(rotation / distance, [&]<int Count>() {
      for (int64_t base = 0; base < width; base += Count * distance) {
        for (int64_t i = base; i < base + distance; i += kLanes) {
          done == 1 ? butterflies<Count, true>(row + i, distance, out + i)
                    : butterflies<Count, false>(out + i, distance, out + i);
        }
      }
      done = Count * distance;
    });
  } while (done < rotation);
}

void quantize_row(const float* row, int64_t width, int64_t group, bool rotated, int8_t* out,
                  GroupScale* scales) {
  float gain = rotated ? std::sqrt(static_cast<float>(group)) : 1.f;
  if (rotated) {
    thread_local Scratch<float> scratch;
    float* result = scratch.reserve(width);
    hadamard(row, width, group, result);
    row = result;
  }
  for (int64_t i = 0; i < width; i += group) *scales++ = round_group(row + i, group, gain, out + i);
}

}  // namespace baton
