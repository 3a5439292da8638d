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
  constexpr int kMostStages = std::countr_zero<unsigned>(kVectorRegisters / 2);
  int64_t done = 1;
  do {
    int64_t distance = std::max<int64_t>(done, kLanes);
    int stages = std::bit_width<uint64_t>(rotation / distance / 2);
    with_constant<0, kMostStages>(stages, [&]<int Stages>() {
      constexpr int kCount = 1 << Stages;
      for (int64_t base = 0; base < width; base += kCount * distance) {
        for (int64_t i = base; i < base + distance; i += kLanes) {
          done == 1 ? butterflies<kCount, true>(row + i, distance, out + i)
                    : butterflies<kCount, false>(out + i, distance, out + i);
        }
      }
      done = kCount * distance;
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
