// Products of signed bytes on Arm, for a register block (dot.h) and two words at a time.
//
// `sdot` multiplies a word of one row by a word of four outputs. `smmla` does twice the work: two
// words of two rows by two words of two outputs. Weights keep their layout and are rearranged in
// registers, which pays only if enough rows share them.
#pragma once

#include "simd.h"

#if defined(BATON_SDOT)

namespace baton {

// While it lives, `sums` are in the order that the instructions need. Short sums would not repay
// the change of order, so without LongSums it uses only `sdot`.
template <int Rows, int Vectors, bool LongSums = true>
class SdotBlock {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  static constexpr int kPairs = LongSums && Rows >= 4 ? Rows / 2 : 0;  // of rows, for `smmla`
#else
  static constexpr int kPairs = 0;
#endif

 public:
  BATON_INLINE explicit SdotBlock(Ints (&sums)[Rows][Vectors]) : sums_(sums) { swap_halves(); }
  BATON_INLINE ~SdotBlock() { swap_halves(); }

  // `input(row)` gives the address of two words, and `weights(vector, 0 or 1)` those for each.
  template <class Input, class Weights>
  BATON_INLINE void add(Input input, Weights weights) {
    int8x8_t x[Rows];
    unrolled<Rows>([&](int r) BATON_INLINE { x[r] = vld1_s8(input(r)); });
    unrolled<Vectors>([&](int v) BATON_INLINE {
      auto first = (int8x16_t)weights(v, 0), second = (int8x16_t)weights(v, 1);
      unrolled<Rows - 2 * kPairs>([&](int i) BATON_INLINE {
        Ints& sum = sums_[2 * kPairs + i][v];
        sum = vdotq_lane_s32(sum, first, x[2 * kPairs + i], 0);
        sum = vdotq_lane_s32(sum, second, x[2 * kPairs + i], 1);
      });
#if defined(__ARM_FEATURE_MATMUL_INT8)
      auto low = (int8x16_t)vzip1q_s32((int32x4_t)first, (int32x4_t)second);
      auto high = (int8x16_t)vzip2q_s32((int32x4_t)first, (int32x4_t)second);
      unrolled<kPairs>([&](int pair) BATON_INLINE {
        int8x16_t both = vcombine_s8(x[2 * pair], x[2 * pair + 1]);
        sums_[2 * pair][v] = vmmlaq_s32(sums_[2 * pair][v], both, low);
        sums_[2 * pair + 1][v] = vmmlaq_s32(sums_[2 * pair + 1][v], both, high);
      });
#endif
    });
  }

 private:
  // Changes two rows of four outputs into the first two outputs of both and the last two, or back.
  BATON_INLINE void swap_halves() {
    unrolled<kPairs * Vectors>([&](int i) BATON_INLINE {
      Ints& upper = sums_[i / Vectors * 2][i % Vectors];
      Ints& lower = sums_[i / Vectors * 2 + 1][i % Vectors];
      auto a = (int64x2_t)upper, b = (int64x2_t)lower;
      upper = (Ints)vzip1q_s64(a, b), lower = (Ints)vzip2q_s64(a, b);
    });
  }

  Ints (&sums_)[Rows][Vectors];
};

}  // namespace baton

#endif
