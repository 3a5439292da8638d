// Prefetching of weights, of the KV cache and of activations.
#pragma once

#include "simd.h"

namespace baton {

// What a thread reads only once can be fetched as non-temporal, so that it pushes less out
// of the caches. Processors differ in what they make of that hint, so shared/ops/native/tuning.py
// measures whether to give it. What is in the caches already needs no prefetch at all.
enum class Hint { kKeep, kNonTemporal, kNone };

template <Hint How = Hint::kKeep>
BATON_INLINE inline void prefetch_line(const void* line) {
  if constexpr (How != Hint::kNone) __builtin_prefetch(line, 0, How == Hint::kKeep ? 2 : 0);
}

// Asks for some values all at once. If another core had them last, their lines would otherwise come
// over a few at a time.
template <bool ToWrite = false, class T>
BATON_INLINE inline void prefetch_all(const T* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(T))
    __builtin_prefetch(values + i, ToWrite);
}

}  // namespace baton
