// Samples tokens and computes log-probabilities. The caller supplies the random number.
//
// A draw walks the candidates until their weights add up to `uniform` times the total. It walks in
// order of rank when top-k, top-p or min-p cuts the vocabulary, and in order of token id otherwise.
//
// A weight is a multiple of 2^-32, so sums of weights are exact in doubles, in any order.
#include <cmath>
#include <numeric>

#include "elementary.h"
#include "kernel.h"
#include "thread_pool.h"
#include "top_k.h"

namespace baton {
namespace {

struct Draw {
  double temperature, top_k, top_p, min_p, uniform;
};

// Cuts a row into stretches of whole vectors. Several of them are for the pool's threads.
struct Stretches {
  static constexpr int kMost = 16, kShortest = 8192;

  int64_t tokens, count;

  // Calls work(number, first token, end) for each.
  template <class Work>
  void each(const Work& work) const {
    if (count == 1) return work(0, 0, tokens);
    int64_t size = round_up(ceil_div(tokens, count), kLanes);
    parallel_for(count, [&](int64_t n) { work(n, n * size, std::min(tokens, (n + 1) * size)); });
  }
};

float largest_of(const float* logits, int64_t count) {
  Floats even = splat(-kInfinity), odd = even;
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    even = max(load_first(logits + i, count - i, -kInfinity), even);
    odd = max(load_first(logits + i + kLanes, count - i - kLanes, -kInfinity), odd);
  }
  return max_lanes(max(even, odd));
}

// Adds up whole vectors of weights.
double total_of(const float* weights, int64_t count) {
  double sums[kLanes] = {};
  for (int64_t i = 0; i < count; i += kLanes)
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += weights[i + lane];
  return std::accumulate(sums, sums + kLanes, 0.0);
}

// Each token's weight, exp((logit - largest) / temperature), valid until this thread's next call.
struct Weights {
  float* of;
  float largest, factor;
  double total = 0;

  Weights(const float* logits, Stretches stretches, double temperature) {
    thread_local Scratch<float> scratch;
    of = scratch.reserve(round_up(stretches.tokens, kLanes));
    float tops[Stretches::kMost];
    stretches.each([&](int64_t n, int64_t first, int64_t end) {
      tops[n] = largest_of(logits + first, end - first);
    });
    largest = largest_of(tops, stretches.count);
    factor = 1 / temperature;
    double totals[Stretches::kMost] = {};
    stretches.each([&](int64_t n, int64_t first, int64_t end) {
      totals[n] = weigh(logits + first, end - first, largest, factor, of + first);
    });
    for (double each : totals) total += each;
  }

  static double weigh(const float* logits, int64_t count, float largest, float factor, float* of) {
    for (int64_t i = 0; i < count; i += kLanes) {
      Floats weight = exp((load_first(logits + i, count - i, -kInfinity) - largest) * factor);
      store(of + i, weight < 0x1p-9f ? (weight + 0x1p-9f) - 0x1p-9f : weight);
    }
    return total_of(of, count);
  }
};

int32_t most_likely(const float* logits, int64_t count) {
  const float largest = largest_of(logits, count);
  int64_t index = find_next<Floats>(logits, 0, count, [&](auto logit) { return logit == largest; });
  return index < count ? index : 0;
}

int32_t draw_from_all(const Weights& weights, int64_t count, double uniform) {
  constexpr int kLeap = 1024;  // The walk passes so many tokens at once, until it nears the mark.
  double mark = uniform * weights.total, sum = 0;
  int32_t token = 0, i = 0;
  for (; i + kLeap < count; i += kLeap) {
    double after = sum + total_of(weights.of + i, kLeap);
    if (after > mark) break;
    sum = after;
  }
  for (; i < count && sum <= mark; ++i) {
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
  Ranking(const float* logits, const Weights& weights, Stretches stretches, float lightest)
      : logits_(logits), weights_(weights) {
    thread_local Scratch<int32_t> token_room, band_room;
    thread_local Scratch<Candidates> stretch_room;
    tokens_ = token_room.reserve(stretches.tokens), bands_ = band_room.reserve(stretches.tokens);
    stretches_ = {stretch_room.reserve(stretches.count), size_t(stretches.count)};
    stretches.each([&](int64_t n, int64_t first, int64_t end) {
      stretches_[n].first = first, stretches_[n].end = list_tokens(first, end, lightest);
      sort_into_bands(stretches_[n]);
    });
    for (const Candidates& own : stretches_)
      for (int band = 0; band < kBands; ++band) masses_[band] += own.masses[band];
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
    auto is_in_band = [band](auto each) { return each == band; };
    for (const Candidates& own : stretches_) {
      for (int64_t i = own.first; (i = find_next<Ints>(bands_, i, own.end, is_in_band)) < own.end;
           ++i)
        sorted.push_back({logits_[tokens_[i]], tokens_[i]});
    }
    std::sort(sorted.begin(), sorted.end());
    int32_t token = 0;
    for (const Ranked& next : sorted)
      if (is_enough(sum += weights_.of[token = next.index])) break;
    return {token, sum};
  }

 private:
  static constexpr int kBandsPerNat = 32, kBands = 32 * kBandsPerNat;

  // One stretch's tokens that are heavy enough: where `tokens_` and `bands_` have them, and their
  // weight in each band.
  struct alignas(kCacheLine) Candidates {
    int64_t first, end;
    double masses[kBands];
  };

  // Lists a stretch's candidates from its `first` on, and returns their end.
  int64_t list_tokens(int64_t first, int64_t end, float lightest) const {
    const float* of = weights_.of;
    int32_t* listed = tokens_ + first;
    for (; first < end; first += 64) {
      uint64_t heavy = 0;
      for (int64_t i = 0; i < std::min<int64_t>(64, end - first); i += kLanes)
        heavy |= uint64_t(lane_bits(load(of + first + i) >= lightest)) << i;
      each_bit(heavy, [&](int i) BATON_INLINE { *listed++ = first + i; });
    }
    return listed - tokens_;
  }

  void sort_into_bands(Candidates& own) const {
    const float *logits = logits_, *of = weights_.of;
    const float largest = weights_.largest, factor = weights_.factor * kBandsPerNat;
    int32_t *tokens = tokens_, *bands = bands_;
    std::fill_n(own.masses, kBands, 0);
    for (int64_t i = own.first, end = own.end; i < end; ++i) {
      float depth = (largest - logits[tokens[i]]) * factor;
      own.masses[bands[i] = depth < kBands - 1 ? depth : kBands - 1] += of[tokens[i]];
    }
  }

  const float* logits_;
  const Weights& weights_;
  int32_t *tokens_, *bands_;
  std::span<Candidates> stretches_;
  double masses_[kBands] = {};
};

int32_t draw_from_nucleus(const float* logits, const Weights& weights, Stretches stretches,
                          const Draw& draw) {
  // Tokens this light cannot add up to 1 - top_p.
  double negligible = 0.99 * (1 - draw.top_p) * weights.total / stretches.tokens;
  Ranking ranking(logits, weights, stretches, std::max({negligible, draw.min_p, 1e-37}));
  double mass = ranking.walk(draw.top_p * weights.total, true).second;
  return ranking.walk(draw.uniform * mass, false).first;
}

int32_t draw_from_top_k(const float* logits, int64_t count, const Draw& draw) {
  thread_local std::vector<Ranked> best;
  thread_local std::vector<float> best_logits;
  top_k(logits, count, draw.top_k, best);
  best_logits.clear();
  for (const Ranked& token : best) best_logits.push_back(logits[token.index]);
  const Weights weights(best_logits.data(), {std::ssize(best), 1}, draw.temperature);
  double mass = 0;
  size_t kept = 0;
  for (; kept < best.size() && mass < draw.top_p * weights.total; ++kept) {
    if (weights.of[kept] < float(draw.min_p)) break;
    mass += weights.of[kept];
  }
  double mark = draw.uniform * mass, sum = 0;
  int32_t token = 0;
  for (size_t i = 0; i < kept && sum <= mark; ++i) token = best[i].index, sum += weights.of[i];
  return token;
}

int32_t draw_token(const float* logits, Stretches stretches, const Draw& draw) {
  int64_t count = stretches.tokens;
  if (draw.temperature == 0) return most_likely(logits, count);
  if (draw.top_k > 0) return draw_from_top_k(logits, count, draw);
  Weights weights(logits, stretches, draw.temperature);
  if (draw.top_p < 1 || draw.min_p > 0) return draw_from_nucleus(logits, weights, stretches, draw);
  return draw_from_all(weights, count, draw.uniform);
}

// The threads share the weighing of a lone row. Otherwise each takes whole rows.
void sample(Step& step, Tensor logits, Tensor draws, Tensor tokens) {
  auto draw = [&](int64_t row, int64_t stretches) {
    *tokens.at<int32_t>(row) =
        draw_token(logits.at(row), {logits.width, stretches}, load<Draw>(draws.at<double>(row)));
  };
  if (step.rows != 1) return parallel_for(step.rows, [&](int64_t row) { draw(row, 1); });
  int64_t most = std::min(Stretches::kMost, allowed_threads());
  draw(0, std::clamp<int64_t>(logits.width / Stretches::kShortest, 1, most));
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
    Weights weights(scores, {logits.width, 1}, 1);
    for (int64_t i = 0; i < tokens.width; ++i)
      values.at(row)[i] = (scores[token[i]] - weights.largest) - elementary::log(weights.total);
  });
}
BATON_KERNEL(logprobs);

}  // namespace
}  // namespace baton
