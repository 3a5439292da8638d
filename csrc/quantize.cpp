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
    Floats signed_v = (lane_numbers() & Distance) != 0 ? -v : v;
    return butterflies_within<2 * Distance>(swap_lanes<Distance>(v) + signed_v);
  }
}

// Unnormalised: the result is sqrt(rotation) times too large.
void hadamard(const float* row, int64_t width, int64_t rotation, float* out) {
  for (int64_t i = 0; i < width; i += kLanes) store(out + i, butterflies_within(load(row + i)));
  for (int64_t distance = kLanes; distance < rotation; distance *= 2) {
    for (int64_t start = 0; start < width; start += 2 * distance) {
      for (int64_t i = start; i < start + distance; i += kLanes) {
        Floats a = load(out + i), b = load(out + i + distance);
        store(out + i, a + b);
        store(out + i + distance, a - b);
      }
    }
  }
}

void quantize(Step& step, Tensor x, int64_t rotation, Tensor values, Tensor scales) {
  parallel_rows(step.rows, x.width, [&](int64_t row) {
    *scales.at(row) = quantize_row(x.at(row), x.width, rotation, values.at<int8_t>(row)).scale;
  });
}
BATON_KERNEL(quantize);

}  // namespace

RowScale quantize_row(const float* row, int64_t width, int64_t rotation, int8_t* out) {
  if (rotation > 1) {
    thread_local Scratch<float> scratch;
    float* rotated = scratch.reserve(width);
    hadamard(row, width, rotation, rotated);
    row = rotated;
  }
  Floats magnitudes = splat(1e-30f);  // An all-zero row must not divide by zero.
  for (int64_t i = 0; i < width; i += kLanes) magnitudes = max(magnitudes, abs(load(row + i)));
  float largest = max_lanes(magnitudes), factor = 127.f / largest;
  Ints sums = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    Ints values = __builtin_convertvector(round(load(row + i) * factor), Ints);
    sums += values;
    store(out + i, __builtin_convertvector(values, Bytes));
  }
  return {largest / (127.f * std::sqrt(static_cast<float>(rotation))), sum_lanes(sums)};
}

}  // namespace baton
