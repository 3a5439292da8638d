// Light kernels in which a row's result depends on that row alone. Activations are fp32.
//
// Order of summation: lane by lane in ascending order, then across lanes in a fixed tree.
#include <cmath>

#include "kernel.h"
#include "thread_pool.h"

namespace baton {
namespace {

void embed(Step& step, Tensor table, float scale, Tensor out) {
  parallel_rows(step.rows, out.width, [&](int64_t row) {
    int64_t token = step.tokens[row];
    for (int64_t i = 0; i < out.width; i += kLanes) {
      Floats v = table.type == Type::kBf16 ? load_floats(table.at<Bf16>(token) + i)
                                           : load_floats(table.at(token) + i);
      store(out.at(row) + i, v * scale);
    }
  });
}
BATON_KERNEL(embed);

// Normalises each part of each row.
void rms_norm(Step& step, Tensor x, Tensor weight, float epsilon, Tensor out) {
  parallel_rows(step.rows * x.parts, x.width, [&](int64_t item) {
    const float* from = x.at(item / x.parts, item % x.parts);
    float* to = out.at(item / x.parts, item % x.parts);
    Floats squares = {};
    for (int64_t i = 0; i < x.width; i += kLanes)
      squares = mul_add(load(from + i), load(from + i), squares);
    float factor = 1.f / std::sqrt(sum_lanes(squares) / x.width + epsilon);
    for (int64_t i = 0; i < x.width; i += kLanes)
      store(to + i, load(from + i) * factor * load(weight.at(0) + i));
  });
}
BATON_KERNEL(rms_norm);

// out[row] = scale * [cosines, sines] of the row's position times each frequency. The angle is
// rounded to fp32 as it was in training; the rest is double, so that no libm's last bit shows.
void rotary_angles(Step& step, Tensor frequencies, double scale, Tensor out) {
  int64_t pairs = frequencies.width;
  parallel_rows(step.rows, 32 * pairs, [&](int64_t row) {
    for (int64_t i = 0; i < pairs; ++i) {
      double angle = static_cast<float>(step.positions[row]) * frequencies.at(0)[i];
      out.at(row)[i] = std::cos(angle) * scale;
      out.at(row)[pairs + i] = std::sin(angle) * scale;
    }
  });
}
BATON_KERNEL(rotary_angles);

// Rotates each part in place. Dimension i pairs with i + width / 2.
void rotate(Step& step, Tensor x, Tensor angles) {
  int64_t pairs = x.width / 2;
  parallel_rows(step.rows, x.parts * x.width, [&](int64_t row) {
    const float *cosines = angles.at(row), *sines = cosines + pairs;
    for (int64_t part = 0; part < x.parts; ++part) {
      float* __restrict first = x.at(row, part);
      float* __restrict second = first + pairs;
      for (int64_t i = 0; i < pairs; ++i) {
        float a = first[i], b = second[i];
        first[i] = a * cosines[i] - b * sines[i];
        second[i] = b * cosines[i] + a * sines[i];
      }
    }
  });
}
BATON_KERNEL(rotate);

// Keeps the step's output rows. Every later kernel of the program sees only those.
void keep_outputs(Step& step, Tensor x, Tensor out) {
  step.rows = step.outputs;
  parallel_rows(step.rows, x.width, [&](int64_t row) {
    std::copy_n(x.at(step.output_rows[row]), x.width, out.at(row));
  });
}
BATON_KERNEL(keep_outputs);

}  // namespace
}  // namespace baton
