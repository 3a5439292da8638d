// Another way to the exact sums of dot_int8.h on AVX2, with half as many multiplications.
//
// The usual way widens each pair of products to 32 bits, which takes a second multiplication. This
// one keeps two sums of 16 bits: that of the pairs, which wraps, and that of their high bytes. The
// whole sum follows from the two. It is a quarter faster on a core with one integer multiplier,
// such as Zen 2, but takes one more instruction, so shared/ops/native/tuning.py measures both ways.
// Attention's sums are too short to gain from it.
#pragma once

#include "dot_int8.h"

namespace baton {

// The most words that a shifted sum may take. Their low bytes must add up to less than 2^15.
constexpr int kMostShiftedWords = 128;

template <class Dot>
constexpr bool kCanShift = std::is_same_v<Dot, DotInt8> && DotInt8::kSaturates;

#if defined(BATON_MADDUBS)

using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
constexpr Shorts kLowUnit = Shorts{} + 1, kHighUnit = Shorts{} + 256;

BATON_INLINE inline Ints shifted_total(Shorts wrapped, Shorts high) {
  Ints lows, highs;
  asm("vpsllw $8, %3, %0; vpsubw %0, %2, %0; vpmaddwd %4, %0, %0; vpmaddwd %5, %3, %1"
      : "=&x"(lows), "=x"(highs)
      : "x"(wrapped), "x"(high), "m"(kLowUnit), "m"(kHighUnit));
  return lows + highs;
}

// Calls take(row, sum) with the sums of the words from `begin` up to `end`, a multiple of four, for
// Rows rows and one vector of outputs. A sum takes two registers, so there is no room for a second
// vector. `input(row, word)` and `weights(word)` give addresses. `prefetch(second)` is called for
// the first and the second cache line's worth of weights in each four words.
template <int Rows, class Input, class Weights, class Prefetch, class Take>
BATON_INLINE inline void multiply_shifted(int64_t begin, int64_t end, Input input, Weights weights,
                                          Prefetch prefetch, Take take) {
  // Adding each product two products later makes the multiplier wait less for its port. This is
  // assembly because GCC would reorder it, and keep copies of the sums on the stack.
  constexpr int kWords = 4, kProducts = kWords * Rows, kLag = 2;
  struct {
    Shorts wrapped, high;
  } sums[Rows] = {};
  Shorts pairs[kLag + 1];
  Ints w;
  static_assert(kLag == 2);
  // Six rows need every register, and GCC finds enough only if these four keep theirs throughout.
  asm("" : "=x"(w), "=x"(pairs[0]), "=x"(pairs[1]), "=x"(pairs[2]));
  for (int64_t word = begin; word < end; word += kWords) {
    unrolled<kProducts + kLag>([&](int i) BATON_INLINE {
      if (i < kProducts) {
        if (i % (Rows * kLineVectors) == 0) prefetch(i > 0);
        if (i % Rows == 0)
          asm volatile("vmovdqu %1, %0" : "+x"(w) : "m"(*(const Ints*)weights(word + i / Rows)));
        auto* x = reinterpret_cast<const int32_t*>(input(i % Rows, word + i / Rows));
        asm volatile("vpbroadcastd %2, %0; vpmaddubsw %0, %1, %0"
                     : "+&x"(pairs[i % (kLag + 1)])
                     : "x"(w), "m"(*x));
      }
      if (int j = i - kLag; j >= 0) {
        asm volatile("vpaddw %2, %0, %0; vpsraw $8, %2, %2; vpaddw %2, %1, %1"
                     : "+x"(sums[j % Rows].wrapped), "+x"(sums[j % Rows].high),
                       "+x"(pairs[j % (kLag + 1)]));
      }
    });
  }
  unrolled<Rows>([&](int r)
                     BATON_INLINE { take(r, shifted_total(sums[r].wrapped, sums[r].high)); });
}

#endif

}  // namespace baton
