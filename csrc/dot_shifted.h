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

struct DotShifted;

#if defined(__AVX2__) && !defined(__AVX512VNNI__)

using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
constexpr Shorts kLowUnit = Shorts{} + 1, kHighUnit = Shorts{} + 256;

// A sum takes two registers, so a block is one vector wide. This is assembly, without casts,
// because GCC would otherwise keep copies of the sums on the stack.
struct DotShifted : DotInt8 {
  struct Sum {
    Shorts wrapped, high;
  };

  BATON_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    Shorts pairs;
    asm("vpmaddubsw %4, %3, %2; vpaddw %2, %0, %0; vpsraw $8, %2, %2; vpaddw %2, %1, %1"
        : "+x"(sum.wrapped), "+x"(sum.high), "=x"(pairs)
        : "x"(w), "x"(x));
    return sum;
  }

  BATON_INLINE static Ints total(Sum sum) {
    Ints low, high;
    asm("vpsllw $8, %3, %0; vpsubw %0, %2, %0; vpmaddwd %4, %0, %0; vpmaddwd %5, %3, %1"
        : "=&x"(low), "=x"(high)
        : "x"(sum.wrapped), "x"(sum.high), "m"(kLowUnit), "m"(kHighUnit));
    return low + high;
  }
};

#endif

}  // namespace baton
