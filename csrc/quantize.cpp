#include "quantize.h"

#include <cmath>

#include "kernel.h"
#include "thread_pool.h"

namespace baton {
namespace {

template <int Distance = 1>
Floats butterflies_within(Floats v) {
  if constexpr (Distance == kLanes) {
    return v;
  } else {
    Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
    return butterflies_within<2 * Distance>(exact_mul_add(v, signs, swap_lanes<Distance>(v)));
  }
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

void hadamard(const float* row, int64_t width, int64_t rotation, float* out) {
  for (int64_t i = 0; i < width; i += kLanes) store(out + i, butterflies_within(load(row + i)));
  for (int64_t distance = kLanes; distance < rotation; distance *= 2) {
    for (int64_t pair = 0; pair < width / 2; pair += kLanes) {
      float* first = out + pair + (pair & -distance);
      Floats a = load(first), b = load(first + distance);
      store(first, a + b);
      store(first + distance, a - b);
    }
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
  for (int64_t i = 0; i < width; i += group) *scales++ = round_group(row + i, group, gain, out + i);
}

}  // namespace baton
