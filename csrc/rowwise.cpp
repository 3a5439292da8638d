// Light kernels in which a row's result depends on that row alone. Activations are fp32.
//
// Order of summation: that of lane_sums.h.
#include <cmath>

#include "elementary.h"
#include "kernel.h"
#include "lane_sums.h"
#include "prefetch.h"
#include "thread_pool.h"

namespace baton {
namespace {

RowWork embed(Tensor table, float scale, Tensor out) {
  return RowWork(1, out.width, [=](const Step& step, int64_t row, int64_t) {
    int64_t token = step.tokens[row];
    for (int64_t i = 0; i < out.width; i += kLanes) {
      Floats v = table.type == Type::kBf16 ? load_floats(table.at<Bf16>(token) + i)
                                           : load_floats(table.at(token) + i);
      store(out.at(row) + i, v * scale);
    }
  });
}
BATON_KERNEL(embed);

// Normalises each part of each row: RMSNorm, or LayerNorm if `centered`.
RowWork norm(Tensor x, Tensor weight, Tensor bias, float epsilon, bool centered, Tensor out) {
  return RowWork(x.parts, x.width, [=](const Step&, int64_t row, int64_t part) {
    const float* from = x.at(row, part);
    float* to = out.at(row, part);
    prefetch_all(from, x.width), prefetch_all<true>(to, x.width);
    LaneSums<> sums, squares;
    for (int64_t i = 0; centered && i < x.width; i += kLanes) sums.at(i) += load(from + i);
    float mean = centered ? sums.total() / x.width : 0;
    for (int64_t i = 0; i < x.width; i += kLanes)
      squares.at(i) += (load(from + i) - mean) * (load(from + i) - mean);
    float factor = 1.f / std::sqrt(squares.total() / x.width + epsilon);
    for (int64_t i = 0; i < x.width; i += kLanes) {
      Floats scaled = (load(from + i) - mean) * factor * load(weight.at(0) + i);
      store(to + i, bias ? scaled + load(bias.at(0) + i) : scaled);
    }
  });
}
BATON_KERNEL(norm);

// Each part of `out` is that of `first`, then that of `second`.
RowWork concat(Tensor first, Tensor second, Tensor out) {
  return RowWork(out.parts, out.width, [=](const Step&, int64_t row, int64_t part) {
    float* rest = std::copy_n(first.at(row, part), first.width, out.at(row, part));
    std::copy_n(second.at(row, part), second.width, rest);
  });
}
BATON_KERNEL(concat);

// out = sigmoid(gates) * x. A part has a gate for each value, or one for all.
RowWork sigmoid_gate(Tensor gates, Tensor x, Tensor out) {
  return RowWork(out.parts, out.width, [=](const Step&, int64_t row, int64_t part) {
    const float* gate = gates.at(row, part);
    for (int64_t i = 0; i < out.width; i += kLanes) {
      Floats logits = gates.width == 1 ? splat(*gate) : load(gate + i);
      store(out.at(row, part) + i, sigmoid(logits) * load(x.at(row, part) + i));
    }
  });
}
BATON_KERNEL(sigmoid_gate);

// out = (x + y) * factor, which has one value if it is there.
RowWork add(Tensor x, Tensor y, Tensor factor, Tensor out) {
  return RowWork(1, out.width, [=](const Step&, int64_t row, int64_t) {
    float scale = factor ? *factor.at(0) : 1;
    for (int64_t i = 0; i < out.width; i += kLanes)
      store(out.at(row) + i, (load(x.at(row) + i) + load(y.at(row) + i)) * scale);
  });
}
BATON_KERNEL(add);

// x = cap * tanh(x / cap)
RowWork soft_cap(Tensor x, float cap) {
  return RowWork(1, 4 * x.width, [=](const Step&, int64_t row, int64_t) {
    for (int64_t i = 0; i < x.width; i += kLanes)
      store(x.at(row) + i, (2.f * sigmoid(load(x.at(row) + i) * (2 / cap)) - 1.f) * cap);
  });
}
BATON_KERNEL(soft_cap);

// out[row] = scale * [cosines, sines] of the row's position plus `offset`, times each frequency.
// The angle is rounded to fp32 as it was in training, and the rest is in doubles.
RowWork rotary_angles(Tensor frequencies, double scale, int32_t offset, Tensor out) {
  int64_t pairs = frequencies.width;
  return RowWork(1, 32 * pairs, [=](const Step& step, int64_t row, int64_t) {
    for (int64_t i = 0; i < pairs; ++i) {
      float angle = static_cast<float>(step.positions[row] + offset) * frequencies.at(0)[i];
      auto [cos, sin] = elementary::cos_sin(angle);
      out.at(row)[i] = cos * scale;
      out.at(row)[pairs + i] = sin * scale;
    }
  });
}
BATON_KERNEL(rotary_angles);

template <int Stride>
void rotate_pairs(float* first, float* second, const float* __restrict angles, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    float a = first[i * Stride], b = second[i * Stride], cos = angles[i], sin = angles[pairs + i];
    first[i * Stride] = a * cos - b * sin;
    second[i * Stride] = b * cos + a * sin;
  }
}

// Rotates each part in place. Dimension i pairs with i + width / 2, or 2i with 2i + 1.
RowWork rotate(Tensor x, Tensor angles, bool interleaved) {
  int64_t pairs = x.width / 2;
  return RowWork(x.parts, x.width, [=](const Step&, int64_t row, int64_t part) {
    float* head = x.at(row, part);
    interleaved ? rotate_pairs<2>(head, head + 1, angles.at(row), pairs)
                : rotate_pairs<1>(head, head + pairs, angles.at(row), pairs);
  });
}
BATON_KERNEL(rotate);

// Keeps the step's output rows. Every later kernel of the program sees only those.
void keep_outputs(Step& step, Tensor x, Tensor out) {
  step.rows = step.outputs;
  step.rank_rows = step.rank_output_rows;
  parallel_rows(step.rows, x.width, [&](int64_t row) {
    std::copy_n(x.at(step.output_rows[row]), x.width, out.at(row));
  });
}
BATON_KERNEL(keep_outputs);

}  // namespace
}  // namespace baton
