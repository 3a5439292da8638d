#include "quantize.h"

#include <bit>
#include <cmath>

#include "kernel.h"
#include "thread_pool.h"

namespace baton {
namespace {

// The stages within each of Count vectors. Each stage is applied to all the vectors before the
// next, so that their latencies overlap.
template <int Distance = 1, int Count>
BATON_INLINE inline void butterflies_within(Floats (&v)[Count]) {
  if constexpr (Distance < kLanes) {
    Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
    unrolled<Count>(
        [&](int i) BATON_INLINE { v[i] = exact_mul_add(v[i], signs, swap_lanes<Distance>(v[i])); });
    butterflies_within<2 * Distance>(v);
  }
}

// The stages between Count vectors that lie `distance` apart, after those `Within` each vector.
template <int Count, bool Within>
BATON_INLINE inline void butterflies(const float* from, int64_t distance, float* to) {
  Floats v[Count];
  unrolled<Count>([&](int i) BATON_INLINE { v[i] = load(from + i * distance); });
  if constexpr (Within) butterflies_within(v);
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
  auto stages_from = [&](uint64_t distance) { return std::bit_width(rotation / distance / 2); };
  with_constant<0, kMostStages>(stages_from(kLanes), [&]<int Stages>() BATON_INLINE {
    for (int64_t i = 0; i < width; i += kLanes << Stages)
      butterflies<1 << Stages, true>(row + i, kLanes, out + i);
  });
  for (int64_t distance = kLanes << kMostStages; distance < rotation; distance <<= kMostStages) {
    with_constant<1, kMostStages>(stages_from(distance), [&]<int Stages>() {
      for (int64_t base = 0; base < width; base += distance << Stages)
        for (int64_t i = base; i < base + distance; i += kLanes)
          butterflies<1 << Stages, false>(out + i, distance, out + i);
    });
  }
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
  round_groups(
      row, width / group, group, gain, no_room, [&](int64_t g) { return out + g * group; },
      [&](int64_t g, GroupScale scale) { scales[g] = scale; });
}

}  // namespace baton
