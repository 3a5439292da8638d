// The Dot (dot.h) for int8. Its sums are exact, so every instruction set gives the same bits.
//
// Weights are stored as w + 128, because x86 multiplies unsigned by signed bytes. A sum therefore
// comes out too large by kExcess times the sum of the inputs, which first_sum (tile.h) cancels.
// Arm multiplies signed bytes, and so takes the 128 off as it loads a weight.
#pragma once

#include "dot.h"

namespace baton {

struct DotInt8 {
  using Weight = uint8_t;
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kGroup = 4, kSteps = 1;
  static constexpr bool kLongSums = true;  // sdot.h
#if defined(BATON_SDOT)
  static constexpr int32_t kExcess = 0;
#else
  static constexpr int32_t kExcess = 128;
#endif

  BATON_INLINE static Ints weights(const Weight* from, int) {
    return (Ints)(load<Words>(from) ^ (kExcess ? 0 : 0x80808080));
  }
  BATON_INLINE static Ints input(const Input* from, int) { return load<int32_t>(from) + Ints{}; }

  // On x86 these use assembly because, with intrinsics, GCC copies every accumulator to another
  // register and back.
#if defined(__AVX512VNNI__)
  static constexpr bool kSaturates = false;

  BATON_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
  }
#elif defined(__AVXVNNI__)
  static constexpr bool kSaturates = false;

  BATON_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
    return sum;
  }
#elif defined(BATON_MADDUBS)
  static constexpr bool kSaturates = true;

  BATON_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    static constexpr Ints kOnes = Ints{} + 0x00010001;
    Ints pairs = (Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
    asm("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+x"(sum), "+x"(pairs) : "m"(kOnes));
    return sum;
  }
#elif defined(BATON_SDOT)
  static constexpr bool kSaturates = false;

  BATON_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x);
  }
#else
  static constexpr bool kSaturates = false;

  // A product fits 16 bits, so the even and the odd bytes each take one 16-bit multiply.
  BATON_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
    Ints even = (Ints)(((Shorts)w & 0xff) * ((Shorts)((Words)x << 8) >> 8));
    Ints odd = (Ints)((((Shorts)w >> 8) & 0xff) * ((Shorts)x >> 8));
    auto both_halves = [](Ints v) { return ((Ints)((Words)v << 16) >> 16) + (v >> 16); };
    return sum + both_halves(even) + both_halves(odd);
  }
#endif
};

// Adds the two products of each lane's pairs of 16 bits.
BATON_INLINE inline Ints add_pairs(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif defined(BATON_MADDUBS)
  return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(BATON_NEON)
  auto x = (int16x8_t)a, y = (int16x8_t)b;
  return sum + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
  auto low = [](Ints v) { return (Ints)((Words)v << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// A spill is an input that is taken out of its row and multiplied on its own.
//
// AVX2 adds two neighbouring products in 16 bits, which saturates if their inputs add up to more
// than 128. About one pair in thirty does, and the first of such a pair is spilled. That costs far
// less than guarding every product: moving each weight's sign to the input is about 10% slower, and
// Winograd's inner product in 16 bits about 6%. Adding up four words in 16 bits would need bounded
// weights, or inputs that are rounded to fit, which raises the KL divergence by a fifth.
struct Spill {
  int32_t word;
  int16_t values[2];  // the first input of each of the word's pairs, or 0

  // `w` is a vector of that word's weights.
  BATON_INLINE Ints add_to(Ints sum, Ints w) const {
    return add_pairs(sum, w & 0x00ff00ff, load<int32_t>(values) + Ints{});
  }
};

#if defined(BATON_MADDUBS)
// Moves a row's spills to `spills`, which needs room for one for each word. Returns their end.
// A row may be only half a vector long, so this takes 128 bits at a time.
inline Spill* take_spills(int8_t* row, int32_t words, Spill* spills) {
  using Pairs = int16_t __attribute__((vector_size(16)));
  for (int32_t first = 0; first < words; first += 64) {
    int32_t taken[64];
    uint64_t spilling = 0;  // a bit for each of those words
    for (int32_t i = 0; i < std::min(64, words - first); i += 4) {
      int8_t* own = row + (first + i) * DotInt8::kGroup;
      Pairs pairs = load<Pairs>(own), firsts = (Pairs)_mm_slli_epi16((__m128i)pairs, 8) >> 8;
      Pairs saturates = (Pairs)_mm_abs_epi16((__m128i)(firsts + (pairs >> 8))) > 128;
      store(own, pairs & ~(saturates & 0xff));
      store(taken + i, firsts & saturates);
      spilling |= uint64_t(_mm_movemask_ps((__m128)_mm_or_si128(
                      (__m128i)saturates, _mm_slli_epi32((__m128i)saturates, 16))))
                  << i;
    }
    each_bit(spilling, [&](int i) BATON_INLINE {
      spills->word = first + i;
      store(spills++->values, taken[i]);
    });
  }
  return spills;
}
#endif

}  // namespace baton
