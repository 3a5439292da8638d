// Searches for the scales and offsets of 4-bit codes, exactly as `fit_groups` in
// shared/ops/encodings/rounded.py does. Each lane has a group of its own.
#include "kernel.h"
#include "simd.h"
#include "thread_pool.h"

namespace baton {
namespace {

constexpr int kGroup = 32;
constexpr float kGrid = 1024;

BATON_INLINE inline Floats min(Floats a, Floats b) { return a < b ? a : b; }

struct Fit {
  Floats scale, offset;
};

Fit fit(const Floats* values, const Tensor& candidates) {
  Floats low = values[0], high = low, x[kGroup], total = {};
  for (int i = 1; i < kGroup; ++i) low = min(low, values[i]), high = max(high, values[i]);
  Floats unit = max((high - low) / kGrid, splat(1e-30f));
  for (int i = 0; i < kGroup; ++i) total += x[i] = round((values[i] - low) / unit);

  Floats best = splat(-1), scale = best, levels = best;
  for (int64_t c = 0; c < candidates.rows; ++c) {
    Floats slope = splat(candidates.at(c)[0]), intercept = splat(candidates.at(c)[1]);
    Floats sum = {}, squares = {}, products = {};
    for (int i = 0; i < kGroup; ++i) {
      Floats code = round(min(max(x[i] * slope + intercept, Floats{}), splat(15)));
      sum += code;
      squares = exact_mul_add(code, code, squares);
      products = exact_mul_add(code, x[i], products);
    }
    Floats covariance = kGroup * products - sum * total;
    Floats fitted = covariance / max(kGroup * squares - sum * sum, splat(1));
    Ints better = fitted * covariance > best;
    best = better ? fitted * covariance : best;
    scale = better ? fitted : scale;
    levels = better ? sum : levels;
  }
  return {scale * unit, low + (total - scale * levels) / kGroup * unit};
}

// Each row of `groups` is a group, and `out` has its scale and its offset.
void fit_groups(Step& step, Tensor groups, Tensor candidates, Tensor out) {
  parallel_rows(ceil_div(step.rows, kLanes), kLanes * kGroup, [&](int64_t block) {
    int64_t first = block * kLanes, count = std::min<int64_t>(kLanes, step.rows - first);
    Floats values[kGroup] = {};
    for (int64_t lane = 0; lane < count; ++lane) {
      const float* group = groups.at(first + lane);
      for (int i = 0; i < kGroup; ++i) values[i][lane] = group[i];
    }
    auto [scale, offset] = fit(values, candidates);
    for (int64_t lane = 0; lane < count; ++lane) {
      out.at(first + lane)[0] = scale[lane];
      out.at(first + lane)[1] = offset[lane];
    }
  });
}
BATON_KERNEL(fit_groups);

}  // namespace
}  // namespace baton
