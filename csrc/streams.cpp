// Hyper-connections: several residual streams, which are mixed around each block.
//
// Order of summation: streams in ascending order.
#include "kernel.h"

namespace baton {
namespace {

// Divides each of a square's n lines by its sum. A line's values are `along` apart.
void normalize_lines(float* square, int64_t n, int64_t along, float epsilon) {
  for (int64_t line = 0; line < n; ++line) {
    float *first = square + line * (along == 1 ? n : 1), sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += first[i * along];
    for (int64_t i = 0; i < n; ++i) first[i * along] /= sum + epsilon;
  }
}

// Turns logits into a nearly doubly stochastic matrix, in place.
void sinkhorn(float* square, int64_t n, int64_t rounds, float epsilon) {
  for (float* row = square; row < square + n * n; row += n) {
    float largest = *std::max_element(row, row + n);
    for (int64_t i = 0; i < n; ++i) row[i] = exp(splat(row[i] - largest))[0];
  }
  normalize_lines(square, n, 1, 0);
  for (int64_t i = 0; i < n * n; ++i) square[i] += epsilon;
  for (int64_t round = 0; round < rounds; ++round) {
    if (round) normalize_lines(square, n, 1, epsilon);
    normalize_lines(square, n, n, epsilon);
  }
}

// `Ops.stream_weights` in shared/ops/interface.py explains the arguments.
RowWork stream_weights(Tensor logits, Tensor scales, Tensor biases, int64_t streams, int64_t rounds,
                       float epsilon, Tensor out) {
  return RowWork(1, 8 * rounds * out.width, [=](const Step&, int64_t row, int64_t) {
    float* to = out.at(row);
    for (int64_t i = 0; i < out.width; ++i) {
      int64_t part = std::min<int64_t>(i / streams, 2);
      float logit = logits.at(row)[i] * scales.at(0)[part] + biases.at(0)[i];
      float gate = sigmoid(splat(logit))[0];
      to[i] = part == 0 ? gate + epsilon : part == 1 ? 2 * gate : logit;
    }
    if (out.width > streams) sinkhorn(to + 2 * streams, streams, rounds, epsilon);
  });
}
BATON_KERNEL(stream_weights);

// `streams` and `out` are [rows, n, width], and y is [rows, width].
RowWork mix_streams(Tensor streams, Tensor y, Tensor weights, Tensor out) {
  int64_t n = streams.parts;
  return RowWork(n, n * y.width, [=](const Step&, int64_t row, int64_t to) {
    const float* own = weights.at(row) + to;
    for (int64_t i = 0; i < y.width; i += kLanes) {
      Floats sum = load(y.at(row) + i) * own[n];
      for (int64_t from = 0; from < n; ++from)
        sum += load(streams.at(row, from) + i) * own[(2 + from) * n];
      store(out.at(row, to) + i, sum);
    }
  });
}
BATON_KERNEL(mix_streams);

}  // namespace
}  // namespace baton
