// Choosing a token's experts, and adding up what they return.
//
// Order of summation: a token's experts in the order of their rank, wherever they ran.
#include <cmath>

#include "elementary.h"
#include "kernel.h"
#include "lane_sums.h"
#include "prefetch.h"
#include "top_k.h"

namespace baton {
namespace {

enum Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };  // as in shared/ops/interface.py

Floats sqrt_softplus(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(elementary::softplus(x[i]));
  return x;
}

// Sets the merit of every expert outside the `kept` best groups to -inf. A merit is what experts
// are ranked by: the score plus the bias, or the logit if there is no bias.
void keep_best_groups(float* merits, int64_t experts, int64_t groups, int64_t kept,
                      int64_t ranked_by) {
  thread_local std::vector<Ranked> best;
  thread_local std::vector<float> totals;
  int64_t size = experts / groups;
  totals.assign(groups, 0);
  for (int64_t group = 0; group < groups; ++group) {
    top_k(merits + group * size, size, ranked_by, best);
    for (const Ranked& expert : best) totals[group] += expert.score;
  }
  top_k(totals.data(), groups, groups, best);
  for (int64_t i = kept; i < groups; ++i)
    std::fill_n(merits + best[i].index * size, size, -kInfinity);
}

// `RoutingRule` and `Ops.route` in shared/ops/interface.py explain the arguments.
RowWork route(Tensor logits, Tensor bias, Tensor gains, Tensor fixed, bool normalized,
              int32_t scoring, float scale, int64_t groups, int64_t kept_groups,
              int64_t group_ranked_by, Tensor choices, Tensor weights) {
  int64_t experts = logits.width;
  return RowWork(1, 16 * experts, [=](const Step&, int64_t row, int64_t) {
    thread_local std::vector<Ranked> best;
    thread_local Scratch<float> scratch;
    float* scores = scratch.reserve(2 * round_up(experts, kLanes));
    float* merits = scores + round_up(experts, kLanes);
    float largest = *std::max_element(logits.at(row), logits.at(row) + experts);
    LaneSums<> all;
    for (int64_t i = 0; i < experts; i += kLanes) {
      Floats logit = load_first(logits.at(row) + i, experts - i, -kInfinity);
      Floats score = scoring == kSoftmax   ? exp(logit - largest)
                     : scoring == kSigmoid ? sigmoid(logit)
                                           : sqrt_softplus(logit);
      all.at(i) += score;
      store(scores + i, score);
      store(merits + i, bias ? score + load_first(bias.at(0) + i, experts - i, 0) : logit);
    }
    if (kept_groups < groups)
      keep_best_groups(merits, experts, groups, kept_groups, group_ranked_by);
    top_k(merits, experts, choices.width, best);
    for (int64_t i = 0; fixed && i < choices.width; ++i) best[i].index = fixed.at(row)[i];
    float total = 1e-20f;
    for (const Ranked& expert : best) total += scores[expert.index];
    if (!normalized) total = scoring == kSoftmax ? all.total() : 1;
    for (int64_t i = 0; i < choices.width; ++i) {
      choices.at<int32_t>(row)[i] = best[i].index;
      weights.at(row)[i] = scores[best[i].index] / total * scale;
      if (gains) weights.at(row)[i] *= gains.at(0)[best[i].index];
    }
  });
}
BATON_KERNEL(route);

void count_choices(Step& step, Tensor choices, Tensor loads) {
  for (int64_t row = 0; row < step.rows; ++row)
    for (int64_t i = 0; i < choices.width; ++i)
      ++loads.at<uint32_t>(0)[choices.at<int32_t>(row)[i]];
}
BATON_KERNEL(count_choices);

// out[row] = residual[row] + scale * sum over parts of weights[row, part] * x[row, part]
RowWork combine(Tensor x, Tensor weights, float scale, Tensor residual, Tensor out) {
  return RowWork(1, x.parts * x.width, [=](const Step&, int64_t row, int64_t) {
    // Part by part, because one long read is faster than several short ones in turn.
    thread_local Scratch<Floats> scratch;
    const int64_t vectors = ceil_div(x.width, kLanes);
    Floats* sums = scratch.reserve(vectors);
    std::fill_n(sums, vectors, Floats{});
    float *to = out.at(row), *rest = residual ? residual.at(row) : nullptr;
    if (rest) prefetch_all(rest, x.width);
    prefetch_all<true>(to, x.width);
    for (int64_t part = 0; part < x.parts; ++part) {
      const float* from = x.at(row, part);
      const Floats weight = splat(weights.at(row)[part]);
      for (int64_t v = 0; v < vectors; ++v) {
        __builtin_prefetch(from + x.part_stride + v * kLanes);
        sums[v] = mul_add(load(from + v * kLanes), weight, sums[v]);
      }
    }
    for (int64_t v = 0; v < vectors; ++v)
      store(to + v * kLanes, rest ? load(rest + v * kLanes) + sums[v] * scale : sums[v] * scale);
  });
}
BATON_KERNEL(combine);

}  // namespace
}  // namespace baton
