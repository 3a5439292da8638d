// Multiplies one group of int8 inputs by one group of levels (code_readers.h).
// Its sum is an exact integer, of the inputs times the levels less their centre.
#pragma once

#include "code_readers.h"
#include "dot_int8.h"

namespace baton {

// One group of a row's inputs, in the form that a CodeDot's `prepare` gives them.
template <int Bytes>
struct InputGroup {
  int8_t values[Bytes];
  int32_t start;    // what a sum starts from, to cancel the levels' centre
  int32_t restart;  // the same for the group's second half, if the CodeDot kRestarts
};

// Inputs that a CodeDot takes as they are.
struct PlainInputs {
  static constexpr int kInputBytes = 1;  // of an InputGroup, for each input
  static constexpr bool kRestarts = false;

  template <int Group>
  BATON_INLINE static Ints input(const InputGroup<Group>& group, int word) {
    return load<int32_t>(group.values + 4 * word) + Ints{};
  }
};

// Puts two numbers of 16 bits in each lane.
BATON_INLINE inline Ints pair(Ints low, Ints high) {
  return (Ints)(((Words)low & 0xffff) | (Words)high << 16);
}

// What a group's sum of 32 bits is worth: `times(sum, multiplier(n))` is n times `total(sum)`.
struct WideSum {
  BATON_INLINE static Ints total(Ints sum) { return sum; }
  BATON_INLINE static Ints multiplier(Ints n) { return n; }
  BATON_INLINE static Ints times(Ints sum, Ints multiplier) { return sum * multiplier; }
};

// The arithmetic where 32-bit sums are as fast as any.
template <Fits Fit>
struct CodeDot : WideSum, PlainInputs {
  // Completes a group that holds the rounded inputs, which add up to `sum`.
  template <int Group>
  static void prepare(InputGroup<Group>& group, int32_t sum, int32_t centre) {
    group.start = -centre * sum;
  }
  BATON_INLINE static Ints weights(Ints levels, int) { return levels; }
  BATON_INLINE static Ints add(Ints sum, Ints w, Ints x) { return DotInt8::add(sum, w, x); }
};

#if defined(BATON_MADDUBS)

// Returns the start of two sums of 16 bits: that of each word's first pair, and that of its second.
template <int Count>
BATON_INLINE inline int32_t narrow_start(const int8_t* values, int32_t centre) {
  __m128i sums = {};
  for (int i = 0; i < Count; i += 16)
    sums = _mm_add_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8(1), load<__m128i>(values + i)));
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
  return _mm_cvtsi128_si32(_mm_mullo_epi16(sums, _mm_set1_epi16(-centre)));
}

// AVX2 adds pairs of products in 16 bits, and narrow levels can stay there for a whole group. A
// sum may wrap on the way, but it starts from the centre's correction and so ends in range.
template <>
struct CodeDot<Fits::kHalfGroup> : PlainInputs {
  template <int Group>
  static void prepare(InputGroup<Group>& group, int32_t, int32_t centre) {
    group.start = narrow_start<Group>(group.values, centre);
  }
  BATON_INLINE static Ints weights(Ints levels, int) { return levels; }
  // This is assembly because GCC would reorder the additions, and run out of registers.
  BATON_INLINE static Ints add(Ints sum, Ints w, Ints x) {
    Ints pairs;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=x"(pairs) : "x"(w), "x"(x));
    return sum;
  }
  BATON_INLINE static Ints total(Ints sum) { return times(sum, multiplier(Ints{} + 1)); }
  BATON_INLINE static Ints multiplier(Ints n) { return pair(n, n); }
  BATON_INLINE static Ints times(Ints sum, Ints multiplier) {
    return add_pairs(Ints{}, sum, multiplier);
  }
};

// Halfway through a group, its sums are widened and set aside, and new ones begin.
template <>
struct CodeDot<Fits::kEight> : CodeDot<Fits::kHalfGroup> {
  static constexpr bool kRestarts = true;

  static void prepare(InputGroup<32>& group, int32_t, int32_t centre) {
    group.start = narrow_start<16>(group.values, centre);
    group.restart = narrow_start<16>(group.values + 16, centre);
  }
  BATON_INLINE static Ints widened(Ints sum) { return CodeDot<Fits::kHalfGroup>::total(sum); }
  BATON_INLINE static Ints total(Ints wide) { return wide; }
};

// A pair of products with wide levels would saturate, unless each input's sign moves to its level.
// One exclusive or does that and takes off the centre of 128. It turns w into -w - 1 and not into
// -w, which `start` makes up for.
template <>
struct CodeDot<Fits::kProduct> : WideSum {
  static constexpr int kInputBytes = 2;  // the magnitudes, and then the masks
  static constexpr bool kRestarts = false;
  struct Input {
    Ints magnitudes, masks;
  };

  template <int Bytes>
  static void prepare(InputGroup<Bytes>& group, int32_t sum, int32_t) {
    int32_t magnitudes = 0;
    for (int i = 0; i < Bytes / 2; ++i) {
      group.values[Bytes / 2 + i] = group.values[i] < 0 ? 0x7f : -0x80;
      magnitudes += group.values[i] = std::abs(group.values[i]);
    }
    group.start = (magnitudes - sum) / 2;
  }
  template <int Bytes>
  BATON_INLINE static Input input(const InputGroup<Bytes>& group, int word) {
    return {PlainInputs::input(group, word), PlainInputs::input(group, Bytes / 8 + word)};
  }
  BATON_INLINE static Ints weights(Ints levels, int) { return levels; }
  BATON_INLINE static Ints add(Ints sum, Ints w, Input x) {
    return DotInt8::add(sum, x.magnitudes, w ^ x.masks);
  }
};

#elif defined(BATON_SDOT)

// Arm multiplies signed bytes, which wide levels are only without their centre.
template <Fits Fit>
  requires(Fit != Fits::kHalfGroup)
struct CodeDot<Fit> : WideSum, PlainInputs {
  template <int Group>
  static void prepare(InputGroup<Group>& group, int32_t, int32_t) {
    group.start = 0;
  }
  BATON_INLINE static Ints weights(Ints levels, int centre) {
    return (Ints)vsubq_u8((uint8x16_t)levels, vdupq_n_u8(centre));
  }
  BATON_INLINE static Ints add(Ints sum, Ints w, Ints x) { return DotInt8::add(sum, w, x); }
};

#endif

// Call this with a sum of a group of `words` words, once it has `done` of them. `kept` is room for
// the first half of a sum that restarts.
template <class Dot, class Input>
BATON_INLINE inline void restart_or_join(Ints& sum, Ints& kept, const Input& input, int done,
                                         int words) {
  if constexpr (Dot::kRestarts) {
    if (2 * done == words) kept = Dot::widened(std::exchange(sum, input.restart + Ints{}));
    if (done == words) sum = kept + Dot::widened(sum);
  }
}

// Whether a block keeps its totals (code_scaling.h) in registers from group to group. That halves
// its size, and spares a store of 512 bits for every eight products.
constexpr bool kHoldsTotals = kLanes == 16;

// Calls take(row, vector, sum) with one group's sums, for Rows rows and the Vectors vectors at
// `codes`. `input(row)` gives an InputGroup. `prefetch()` is called once for each cache line of
// levels.
template <int Rows, int Vectors, class Reader, class Input, class Take, class Prefetch>
BATON_INLINE inline void multiply_group(const Reader& reader, int centre, const char* codes,
                                        Input input, Take take, Prefetch prefetch) {
  using Dot = CodeDot<Reader::kFit>;
  Ints sums[Rows][Vectors];
  unrolled<Rows>([&](int r) BATON_INLINE {
    unrolled<Vectors>([&](int v) BATON_INLINE { sums[r][v] = input(r).start + Ints{}; });
  });
#if defined(BATON_SDOT)
  {
    SdotBlock block(sums);
    unrolled<Reader::kGroup / 8>([&](int pair) BATON_INLINE {
      block.add([&](int r) BATON_INLINE { return input(r).values + 8 * pair; },
                [&](int v, int i) BATON_INLINE {
                  if (v % kLineVectors == 0) prefetch();
                  const char* own = codes + v * sizeof(Ints);
                  return Dot::weights(reader.levels(own, 2 * pair + i), centre);
                });
    });
  }
#else
  Ints kept[Rows][Vectors];
  unrolled<Reader::kGroup / 4>([&](int word) BATON_INLINE {
    Ints w[Vectors];
    unrolled<Vectors>([&](int v) BATON_INLINE {
      if (v % kLineVectors == 0) prefetch();
      w[v] = Dot::weights(reader.levels(codes + v * sizeof(Ints), word), centre);
    });
    unrolled<Rows>([&](int r) BATON_INLINE {
      auto x = Dot::input(input(r), word);
      unrolled<Vectors>([&](int v) BATON_INLINE {
        sums[r][v] = Dot::add(sums[r][v], w[v], x);
        restart_or_join<Dot>(sums[r][v], kept[r][v], input(r), word + 1, Reader::kGroup / 4);
      });
    });
  });
#endif
  unrolled<Rows>([&](int r) BATON_INLINE {
    unrolled<Vectors>([&](int v) BATON_INLINE { take(r, v, sums[r][v]); });
  });
  // A block's results do not fit the registers. Without this, GCC keeps copies on the stack.
  if constexpr (Rows * Vectors > 8 && !kHoldsTotals) asm volatile("" ::: "memory");
}

}  // namespace baton
