// Multiplies one group of int8 inputs by one group of levels (code_readers.h).
//
// Order of summation: a group's sum is an exact integer, of the inputs times the levels less their
// centre. For each stretch in turn, an output takes one fused multiply-add for each of its groups'
// sums, and then one for each of their offsets. Every instruction set therefore has the same bits.
#pragma once

#include "code_readers.h"
#include "dot_int8.h"

namespace baton {

template <int Group>
struct InputGroup {
  int8_t values[Group];
  float scale;
  float total;    // the scale times the sum of the values
  int32_t start;  // what a sum starts from, to cancel the levels' centre
};

// The arithmetic where 32-bit sums are as fast as any.
template <bool Narrow>
struct CodeDot {
  static constexpr int kRegisters = 1;  // that the weights of one vector take

  template <int Group>
  static int32_t start(const InputGroup<Group>&, int32_t sum, int32_t centre) {
    return -centre * sum;
  }
  BATON_INLINE static Ints weights(Ints levels, int) { return levels; }
  BATON_INLINE static Ints add(Ints sum, Ints w, Ints x) { return DotInt8::add(sum, w, x); }
  BATON_INLINE static Ints total(Ints sum) { return sum; }
};

#if defined(__AVX2__) && !defined(__AVX512VNNI__)

// AVX2 adds pairs of products in 16 bits, and narrow levels can stay there for a whole group. A
// sum may wrap on the way, but it starts from the centre's correction and so ends in range.
template <>
struct CodeDot<true> {
  static constexpr int kRegisters = 1;

  template <int Group>
  static int32_t start(const InputGroup<Group>& group, int32_t sum, int32_t centre) {
    int32_t first_pairs = 0;
    for (int i = 0; i < Group; i += 4) first_pairs += group.values[i] + group.values[i + 1];
    return uint16_t(-centre * first_pairs) | uint32_t(-centre * (sum - first_pairs)) << 16;
  }
  BATON_INLINE static Ints weights(Ints levels, int) { return levels; }
  // This is assembly because GCC would reorder the additions, and run out of registers.
  BATON_INLINE static Ints add(Ints sum, Ints w, Ints x) {
    Ints pairs;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=x"(pairs) : "x"(w), "x"(x));
    return sum;
  }
  BATON_INLINE static Ints total(Ints sum) {
    return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
  }
};

// A pair of products with wide levels would saturate, unless each level's sign moves to its input.
template <>
struct CodeDot<false> {
  static constexpr int kRegisters = 2;
  struct Weights {
    __m256i signs, sizes;
  };

  template <int Group>
  static int32_t start(const InputGroup<Group>&, int32_t, int32_t) {
    return 0;
  }
  BATON_INLINE static Weights weights(Ints levels, int centre) {
    __m256i centred = _mm256_sub_epi8((__m256i)levels, _mm256_set1_epi8(centre));
    return {centred, _mm256_abs_epi8(centred)};
  }
  BATON_INLINE static Ints add(Ints sum, Weights w, Ints x) {
    return DotInt8::add(sum, (Ints)w.sizes, (Ints)_mm256_sign_epi8((__m256i)x, w.signs));
  }
  BATON_INLINE static Ints total(Ints sum) { return sum; }
};

#endif

// Adds one group's products to `out`, for Rows rows and the Vectors vectors from `v0` on.
// `input(row)` gives an InputGroup. `prefetch()` is called once for each cache line of levels.
template <int Rows, int Vectors, class Reader, class Input, class Prefetch>
BATON_INLINE inline void multiply_group(const Reader& reader, int centre, const char* codes,
                                        const TileSums& scales, int64_t v0, Input input,
                                        TileSums* out, Prefetch prefetch) {
  using Dot = CodeDot<Reader::kNarrow>;
  Ints sums[Rows][Vectors];
  unrolled<Rows>([&](int r) BATON_INLINE {
    unrolled<Vectors>([&](int v) BATON_INLINE { sums[r][v] = input(r).start + Ints{}; });
  });
  unrolled<Reader::kGroup / 4>([&](int word) BATON_INLINE {
    // A large block has no registers to keep packed words in, so this makes GCC load them again.
    if constexpr (Rows * Vectors > 16) asm volatile("" : "+r"(codes));
    decltype(Dot::weights(Ints{}, 0)) w[Vectors];
    unrolled<Vectors>([&](int v) BATON_INLINE {
      if (v % kLineVectors == 0) prefetch();
      w[v] = Dot::weights(reader.levels(codes + (v0 + v) * sizeof(Ints), word), centre);
    });
    unrolled<Rows>([&](int r) BATON_INLINE {
      Ints x = load<int32_t>(input(r).values + 4 * word) + Ints{};
      unrolled<Vectors>([&](int v) BATON_INLINE { sums[r][v] = Dot::add(sums[r][v], w[v], x); });
    });
  });
  unrolled<Rows>([&](int r) BATON_INLINE {
    Floats scale = splat(input(r).scale);
    unrolled<Vectors>([&](int v) BATON_INLINE {
      Floats& to = out[r][v0 + v];
      to = fused_mul_add(to_floats(Dot::total(sums[r][v])), scales[v0 + v] * scale, to);
    });
  });
  // A block's results do not fit the registers. Without this, GCC keeps copies on the stack.
  if constexpr (Rows * Vectors > 8) asm volatile("" ::: "memory");
}

// Adds the offsets of a stretch's groups to one row's results. The sums were taken about the
// levels' centre, so `offsets` must include the centre times the scale.
template <int Rows, int Group>
BATON_INLINE inline void add_offsets(const TileSums* offsets, int64_t groups,
                                     const InputGroup<Group>* const* inputs, int64_t first,
                                     TileSums* out) {
  constexpr int kVectors = std::min(kTileVectors, block_vectors(Rows));
  for (int v0 = 0; v0 < kTileVectors; v0 += kVectors) {
    Block<DotF32, Rows, kVectors> block;
    block.each([&](int r, int v, Floats& sum) BATON_INLINE { sum = out[r][v0 + v]; });
    for (int64_t g = 0; g < groups; ++g) {
      block.each([&](int r, int v, Floats& sum) BATON_INLINE {
        sum = fused_mul_add(offsets[g][v0 + v], splat(inputs[r][first + g].total), sum);
      });
    }
    block.each([&](int r, int v, Floats sum) BATON_INLINE { out[r][v0 + v] = sum; });
  }
}

}  // namespace baton
