// From logits to a token and to log-probabilities. The caller supplies the random number.
//
// A draw walks the candidates until their weights add up to its share of the total: in order of
// rank when top-k, top-p or min-p cuts the vocabulary, and in order of token id otherwise.
#include <cmath>

#include "kernel.h"
#include "thread_pool.h"
#include "top_k.h"

namespace baton {
namespace {

struct Draw {
  double temperature, top_k, top_p, min_p, uniform;
};

float largest_of(const float* logits, int64_t count) {
  Floats largest = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes)
    largest = max(load_first(logits + i, count - i, -kInfinity), largest);
  return max_lanes(largest);
}

// Each token's weight, exp((logit - largest) / temperature), valid until this thread's next call.
struct Weights {
  float* of;
  float largest;
  double total = 0;

  Weights(const float* logits, int64_t count, double temperature) {
    thread_local Scratch<float> scratch;
    of = scratch.reserve(round_up(count, kLanes));
    largest = largest_of(logits, count);
    float factor = 1 / temperature;
    constexpr int64_t kRun = 1024;  // fp32 would lose the small weights of a longer sum
    for (int64_t start = 0; start < count; start += kRun) {
      Floats sums = {};
      for (int64_t i = start; i < std::min(count, start + kRun); i += kLanes) {
        Floats weight = exp((load_first(logits + i, count - i, -kInfinity) - largest) * factor);
        store(of + i, weight);
        sums += weight;
      }
      total += sum_lanes(sums);
    }
  }
};

int32_t most_likely(const float* logits, int64_t count) {
  int64_t index = std::find(logits, logits + count, largest_of(logits, count)) - logits;
  return index < count ? index : 0;
}

int32_t draw_from_all(const Weights& weights, int64_t count, double uniform) {
  double left = uniform * weights.total;
  int32_t token = 0;
  for (int32_t i = 0; i < count && left >= 0; ++i) {
    if (weights.of[i] > 0) token = i;
    left -= weights.of[i];
  }
  return token;
}

int32_t draw_from_best(const float* logits, const Weights& weights, int64_t count,
                       const Draw& draw) {
  thread_local std::vector<Ranked> best;
  double total = weights.total;
  if (draw.top_k > 0) {
    top_k(logits, count, draw.top_k, best);
    total = 0;
    for (const Ranked& token : best) total += weights.of[token.index];
  } else {
    // Tokens this light cannot add up to 1 - top_p, so they need no sorting.
    float light = std::max((1 - draw.top_p) * total / count, draw.min_p) * 0.99;
    best.clear();
    for (int32_t i = 0; i < count; ++i)
      if (weights.of[i] >= light) best.push_back({logits[i], i});
    std::sort(best.begin(), best.end());
  }
  size_t kept = 0;
  double mass = 0;
  for (; kept < best.size() && mass < draw.top_p * total; ++kept) {
    if (weights.of[best[kept].index] < draw.min_p) break;
    mass += weights.of[best[kept].index];
  }
  double left = draw.uniform * mass;
  int32_t token = 0;
  for (size_t i = 0; i < kept && left >= 0; ++i) left -= weights.of[token = best[i].index];
  return token;
}

int32_t draw_token(const float* logits, int64_t count, const Draw& draw) {
  if (draw.temperature == 0) return most_likely(logits, count);
  Weights weights(logits, count, draw.temperature);
  if (draw.top_k > 0 || draw.top_p < 1 || draw.min_p > 0)
    return draw_from_best(logits, weights, count, draw);
  return draw_from_all(weights, count, draw.uniform);
}

void sample(Step& step, Tensor logits, Tensor draws, Tensor tokens) {
  parallel_for(step.rows, [&](int64_t row) {
    *tokens.at<int32_t>(row) =
        draw_token(logits.at(row), logits.width, load<Draw>(draws.at<double>(row)));
  });
}
BATON_KERNEL(sample);

// tokens[row] holds a chosen token, then room for the most likely ones, which this fills in.
// `values` gets the log-probability of each.
void logprobs(Step& step, Tensor logits, Tensor tokens, Tensor values) {
  parallel_for(step.rows, [&](int64_t row) {
    thread_local std::vector<Ranked> best;
    const float* scores = logits.at(row);
    int32_t* token = tokens.at<int32_t>(row);
    top_k(scores, logits.width, tokens.width - 1, best);
    for (size_t i = 0; i < best.size(); ++i) token[i + 1] = best[i].index;
    Weights weights(scores, logits.width, 1);
    for (int64_t i = 0; i < tokens.width; ++i)
      values.at(row)[i] = (scores[token[i]] - weights.largest) - std::log(weights.total);
  });
}
BATON_KERNEL(logprobs);

}  // namespace
}  // namespace baton
