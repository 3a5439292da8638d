// Choosing a token's experts, and adding up what they return.
//
// Order of summation: a token's experts in the order of their rank, wherever they ran.
#include "kernel.h"
#include "thread_pool.h"
#include "top_k.h"

namespace baton {
namespace {

// The largest logits, weighted by a softmax over the chosen ones.
void route(Step& step, Tensor logits, Tensor choices, Tensor weights) {
  parallel_rows(step.rows, 16 * logits.width, [&](int64_t row) {
    thread_local std::vector<Ranked> best;
    top_k(logits.at(row), logits.width, choices.width, best);
    float total = 0, *weight = weights.at(row);
    for (int64_t i = 0; i < choices.width; ++i) {
      choices.at<int32_t>(row)[i] = best[i].index;
      total += weight[i] = exp(splat(best[i].score - best[0].score))[0];
    }
    for (int64_t i = 0; i < choices.width; ++i) weight[i] /= total;
  });
}
BATON_KERNEL(route);

// out[row] = residual[row] + scale * sum over parts of weights[row, part] * x[row, part]
void combine(Step& step, Tensor x, Tensor weights, float scale, Tensor residual, Tensor out) {
  parallel_rows(step.rows, x.parts * x.width, [&](int64_t row) {
    for (int64_t i = 0; i < x.width; i += kLanes) {
      Floats sum = {};
      for (int64_t part = 0; part < x.parts; ++part)
        sum = mul_add(load(x.at(row, part) + i), splat(weights.at(row)[part]), sum);
      store(out.at(row) + i, load(residual.at(row) + i) + sum * scale);
    }
  });
}
BATON_KERNEL(combine);

}  // namespace
}  // namespace baton
