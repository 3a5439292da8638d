// A softmax over keys that arrive span by span.
//
// Spans lie at absolute key positions, and a key that a query cannot see adds an exact zero. So a
// query's result does not depend on which other queries are computed beside it.
#pragma once

#include <algorithm>

#include "simd.h"

namespace baton {

constexpr int kSpan = 256;

class RunningSoftmax {
 public:
  RunningSoftmax() = default;

  // A sink is the score of a key that takes its share of the weight and has no value.
  explicit RunningSoftmax(float sink) : total_{1}, largest_(sink) {}

  // Turns `padded` scores, of which those from `first` up to `end` count, into unnormalised
  // weights. Returns the factor that rescales earlier spans' weights to the new maximum.
  template <class Dot>
  float add_span(float* scores, int64_t first, int64_t end, int64_t padded, float scale,
                 typename Dot::Input* weights) {
    first = std::clamp<int64_t>(first, 0, padded), end = std::clamp<int64_t>(end, 0, padded);
    if (first == end) {
      std::fill_n(weights, padded, 0);
      return 1;
    }
    std::fill_n(scores, first, -kInfinity);
    std::fill(scores + end, scores + padded, -kInfinity);
    Floats largest = splat(largest_);
    for (int64_t i = 0; i < padded; i += kLanes) largest = max(largest, load(scores + i));
    float previous = std::exchange(largest_, max_lanes(largest));
    Floats correction = exp(splat((previous - largest_) * scale));
    Floats total = total_ * correction, shift = splat(largest_);
    for (int64_t i = 0; i < padded; i += kLanes) {
      Floats weight = exp((load(scores + i) - shift) * scale);
      total += weight;
      Dot::store_input(weights + i, weight);
    }
    total_ = total;
    return correction[0];
  }

  void normalize(const float* weighted, int64_t width, float* out) const {
    float factor = 1.f / sum_lanes(total_);
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(weighted + i) * factor);
  }

 private:
  Floats total_ = {};
  float largest_ = -kInfinity;
};

}  // namespace baton
