// Prefetching of weights and of the KV cache.
#pragma once

#include "simd.h"

namespace baton {

// Weights that a thread reads only once can be fetched as non-temporal, so that they push less out
// of the caches. Processors differ in what they make of that hint, so shared/ops/native/tuning.py
// measures whether to give it.
enum class Hint { kKeep, kNonTemporal };

template <Hint How = Hint::kKeep>
BATON_INLINE inline void prefetch_line(const void* line) {
  __builtin_prefetch(line, 0, How == Hint::kKeep ? 2 : 0);
}

}  // namespace baton
