// Selects the largest scores. A tie goes to the lowest index, here and in every kernel that uses
// this.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"

namespace baton {

struct Ranked {
  float score;
  int32_t index;

  // "Comes first", so that sorting puts the best at the front.
  bool operator<(const Ranked& other) const {
    return score > other.score || (score == other.score && index < other.index);
  }
};

constexpr int kFewScores = 32 * kLanes;

// `top_k` for up to kFewScores, such as a router's. Taking the best k times has no branch that
// depends on the scores.
inline void top_of_few(const float* scores, int64_t count, int64_t k, std::vector<Ranked>& best) {
  constexpr int32_t kTaken = std::numeric_limits<int32_t>::max();
  const int64_t vectors = ceil_div(count, kLanes);
  Floats left[kFewScores / kLanes];
  Ints indices[kFewScores / kLanes];
  for (int64_t v = 0; v < vectors; ++v) {
    Floats own = load_first(scores + v * kLanes, count - v * kLanes, -kInfinity);
    left[v] = max(own, splat(-kInfinity));
    indices[v] = lane_numbers() + int32_t(v * kLanes);
  }
  auto lower = [](Ints a, Ints b) { return a < b ? a : b; };
  for (int32_t taken = -1; k; --k) {
    Floats tops = splat(-kInfinity);
    for (int64_t v = 0; v < vectors; ++v) {
      left[v] = indices[v] == taken ? splat(-kInfinity) : left[v];
      indices[v] = indices[v] == taken ? Ints{} + kTaken : indices[v];
      tops = max(tops, left[v]);
    }
    float top = max_lanes(tops);
    Ints first = Ints{} + kTaken;
    for (int64_t v = 0; v < vectors; ++v) first = left[v] == top ? lower(first, indices[v]) : first;
    taken = fold_lanes(first, lower);
    best.push_back({top, taken});
  }
}

// Fills `best` with the min(k, count) largest scores, best first. NaN ranks with -inf.
inline void top_k(const float* scores, int64_t count, int64_t k, std::vector<Ranked>& best) {
  best.clear();
  k = std::min(k, count);
  if (k == 0) return;
  if (count <= kFewScores && k <= 16) return top_of_few(scores, count, k, best);
  // Collects whatever beats the k-th best so far, and cuts the list back to k when it has doubled.
  auto cut = [&] {
    std::nth_element(best.begin(), best.begin() + k - 1, best.end());
    best.resize(k);
    return best.back().score;
  };
  int32_t i = 0;
  for (; i < k; ++i) best.push_back({scores[i] > -kInfinity ? scores[i] : -kInfinity, i});
  float bar = cut();
  auto beats = [&](auto score) { return score > bar; };
  for (; (i = find_next<Floats>(scores, i, count, beats)) < count; ++i) {
    best.push_back({scores[i], i});
    if (static_cast<int64_t>(best.size()) == 2 * k) bar = cut();
  }
  cut();
  std::sort(best.begin(), best.end());
}

}  // namespace baton
