// Samples tokens and computes log-probabilities. The caller supplies the random number.
//
// A draw walks the candidates until their weights add up to `uniform` times the total. It walks in
// order of rank when top-k, top-p or min-p cuts the vocabulary, and in order of token id otherwise.
//
// A weight is a multiple of 2^-32, so sums of weights are exact in doubles, in any order.
#include <cmath>

#include "elementary.h"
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
  float largest, factor;
  double total = 0;

  Weights(const float* logits, int64_t count, double temperature) {
    thread_local Scratch<float> scratch;
    of = scratch.reserve(round_up(count, kLanes));
    largest = largest_of(logits, count);
    factor = 1 / temperature;
    using Doubles = double __attribute__((vector_size(2 * sizeof(Floats))));
    Doubles sums = {};
    for (int64_t i = 0; i < count; i += kLanes) {
      Floats weight = exp((load_first(logits + i, count - i, -kInfinity) - largest) * factor);
      weight = weight < 0x1p-9f ? (weight + 0x1p-9f) - 0x1p-9f : weight;
      store(of + i, weight);
      sums += __builtin_convertvector(weight, Doubles);
    }
    for (int i = 0; i < kLanes; ++i) total += sums[i];
  }
};

int32_t most_likely(const float* logits, int64_t count) {
  int64_t index = std::find(logits, logits + count, largest_of(logits, count)) - logits;
  return index < count ? index : 0;
}

int32_t draw_from_all(const Weights& weights, int64_t count, double uniform) {
  double mark = uniform * weights.total, sum = 0;
  int32_t token = 0;
  for (int32_t i = 0; i < count && sum <= mark; ++i) {
    if (weights.of[i] > 0) token = i;
    sum += weights.of[i];
  }
  return token;
}

// Walks tokens in order of rank without sorting them all: it sorts only the band of logits in which
// a walk ends.
class Ranking {
 public:
  // Ranks the tokens that weigh at least `lightest`.
  Ranking(const float* logits, const Weights& weights, int64_t count, float lightest)
      : logits_(logits), weights_(weights), count_(count) {
    thread_local Scratch<int32_t> scratch;
    int32_t* bands = bands_ = scratch.reserve(round_up(count, kLanes));
    const float *of = weights.of, largest = weights.largest, factor = weights.factor * kBandsPerNat;
    for (int64_t i = 0; i < count; i += kLanes) {
      Ints counts = load(of + i) >= lightest;
      Floats height = (load_first(logits + i, count - i, -kInfinity) - largest) * factor;
      Ints band = __builtin_convertvector(-max(height, splat(1 - kBands)), Ints);
      store(bands + i, counts ? band : kBands + lane_numbers());
      if (!any_lane(counts)) continue;
      for (int64_t token = i; token < i + kLanes; ++token) masses_[bands[token]] += of[token];
    }
  }

  // Returns the first token at which the running sum of weights exceeds `mass`, or reaches it if
  // `reaching_suffices`, and that sum with the token included.
  std::pair<int32_t, double> walk(double mass, bool reaching_suffices) const {
    auto is_enough = [&](double sum) { return reaching_suffices ? sum >= mass : sum > mass; };
    int32_t band = 0;
    double sum = 0, ahead = 0;
    for (int32_t next = 0; next < kBands && !(next > 0 && is_enough(ahead)); ++next) {
      if (masses_[next] > 0) band = next, sum = ahead;
      ahead += masses_[next];
    }
    thread_local std::vector<Ranked> sorted;
    sorted.clear();
    for (int32_t i = 0; i < count_; i += kLanes) {
      if (!any_lane(load<Ints>(bands_ + i) == band)) continue;
      for (int32_t token = i; token < i + kLanes; ++token)
        if (bands_[token] == band) sorted.push_back({logits_[token], token});
    }
    std::sort(sorted.begin(), sorted.end());
    int32_t token = 0;
    for (const Ranked& next : sorted)
      if (is_enough(sum += weights_.of[token = next.index])) break;
    return {token, sum};
  }

 private:
  static constexpr int kBandsPerNat = 32, kBands = 32 * kBandsPerNat;

  const float* logits_;
  const Weights& weights_;
  int64_t count_;
  int32_t* bands_;                       // of each token
  double masses_[kBands + kLanes] = {};  // Those past kBands take the tokens that are too light.
};

int32_t draw_from_nucleus(const float* logits, const Weights& weights, int64_t count,
                          const Draw& draw) {
  // Tokens this light cannot add up to 1 - top_p.
  double negligible = 0.99 * (1 - draw.top_p) * weights.total / count;
  Ranking ranking(logits, weights, count, std::max({negligible, draw.min_p, 1e-37}));
  double mass = ranking.walk(draw.top_p * weights.total, true).second;
  return ranking.walk(draw.uniform * mass, false).first;
}

int32_t draw_from_top_k(const float* logits, const Weights& weights, int64_t count,
                        const Draw& draw) {
  thread_local std::vector<Ranked> best;
  top_k(logits, count, draw.top_k, best);
  double total = 0, mass = 0;
  for (const Ranked& token : best) total += weights.of[token.index];
  size_t kept = 0;
  for (; kept < best.size() && mass < draw.top_p * total; ++kept) {
    if (weights.of[best[kept].index] < float(draw.min_p)) break;
    mass += weights.of[best[kept].index];
  }
  double mark = draw.uniform * mass, sum = 0;
  int32_t token = 0;
  for (size_t i = 0; i < kept && sum <= mark; ++i) sum += weights.of[token = best[i].index];
  return token;
}

int32_t draw_token(const float* logits, int64_t count, const Draw& draw) {
  if (draw.temperature == 0) return most_likely(logits, count);
  Weights weights(logits, count, draw.temperature);
  if (draw.top_k > 0) return draw_from_top_k(logits, weights, count, draw);
  if (draw.top_p < 1 || draw.min_p > 0) return draw_from_nucleus(logits, weights, count, draw);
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
      values.at(row)[i] = (scores[token[i]] - weights.largest) - elementary::log(weights.total);
  });
}
BATON_KERNEL(logprobs);

}  // namespace
}  // namespace baton
