// How many of the machine's cores this process may use just now. Each worker on the machine has a
// claim in shared memory, which shared/cores.py writes.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>

namespace baton {

struct CoreShare {
  std::span<const std::atomic<int32_t>> claims;  // Without any, all cores are this process's.
  size_t index = 0;

  // Returns this process's share of `cores`. It rounds the running total of the claims, so that the
  // workers' shares add up to `cores`.
  int of(int cores) const {
    int64_t before = 0, own = 0, total = 0;
    for (size_t i = 0; i < claims.size(); ++i) {
      int32_t claim = claims[i].load(std::memory_order_relaxed);
      if (i == index) before = total, own = claim;
      total += claim;
    }
    if (own == total) return cores;
    return std::max<int>(1, cores * (before + own) / total - cores * before / total);
  }
};

}  // namespace baton
