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

// Fills `best` with the min(k, count) largest scores, best first. NaN ranks with -inf.
inline void top_k(const float* scores, int64_t count, int64_t k, std::vector<Ranked>& best) {
  best.clear();
  k = std::min(k, count);
  if (k == 0) return;
  // Collects whatever beats the k-th best so far, and cuts the list back to k when it has doubled.
  auto cut = [&] {
    std::nth_element(best.begin(), best.begin() + k - 1, best.end());
    best.resize(k);
    return best.back().score;
  };
  int32_t i = 0;
  for (; i < k; ++i) best.push_back({scores[i] > -kInfinity ? scores[i] : -kInfinity, i});
  for (float bar = cut(); i < count; ++i) {
    if (!(scores[i] > bar)) continue;
    best.push_back({scores[i], i});
    if (static_cast<int64_t>(best.size()) == 2 * k) bar = cut();
  }
  cut();
  std::sort(best.begin(), best.end());
}

}  // namespace baton
