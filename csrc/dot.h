// The one inner loop behind every matrix product and attention score.
//
// Layout: a vector of weights holds one 32-bit word for each of kLanes outputs. A word is kGroup
// consecutive values along the summed dimension: one fp32, two bf16 or four int8.
//
// Order of summation: each output has one accumulator, which takes the words in ascending order.
// The shape of the register block therefore cannot change a bit of the result.
#pragma once

#include <type_traits>

#include "kernel.h"
#include "simd.h"

namespace baton {

// The largest register block: rows of input by vectors of outputs.
#if defined(__AVX512F__)
constexpr int kBlockRows = 6, kBlockVectors = 4;
#else
constexpr int kBlockRows = 4, kBlockVectors = 2;
#endif

struct DotF32 {
  using Weight = float;
  using Input = float;
  using Sum = Floats;
  static constexpr int kGroup = 1;

  static void store_input(Input* to, Floats v) { store(to, v); }
  BATON_INLINE static Floats weights(const Weight* from) { return load(from); }
  BATON_INLINE static Floats input(const Input* from) { return splat(*from); }
  BATON_INLINE static Sum add(Sum sum, Floats w, Floats x) { return mul_add(w, x, sum); }
};

struct DotBf16 {
  using Weight = Bf16;
  using Sum = Floats;
  static constexpr int kGroup = 2;

#if defined(__AVX512BF16__)
  using Input = Bf16;

  static void store_input(Input* to, Floats v) { store_floats(to, v); }
  BATON_INLINE static Ints weights(const Weight* from) { return load<Ints>(from); }
  BATON_INLINE static Ints input(const Input* from) { return load<int32_t>(from) + Ints{}; }
  BATON_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x);
  }
#else
  using Input = float;  // Rounded to bf16 but kept wide, so that the loop need not widen it.
  struct Pair {
    Floats even, odd;
  };

  static void store_input(Input* to, Floats v) { store(to, from_bf16(to_bf16(v))); }
  BATON_INLINE static Pair weights(const Weight* from) {
    Words words = load<Words>(from);
    return {(Floats)(words << 16), (Floats)(words & 0xffff0000)};
  }
  BATON_INLINE static Pair input(const Input* from) { return {splat(from[0]), splat(from[1])}; }
  BATON_INLINE static Sum add(Sum sum, const Pair& w, const Pair& x) {
    return mul_add(w.odd, x.odd, mul_add(w.even, x.even, sum));
  }
#endif
};

// Weights are stored as w + 128. A sum comes out too large by kExcess times the sum of the inputs.
struct DotInt8 {
  using Weight = uint8_t;
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kGroup = 4;

  BATON_INLINE static Ints input(const Input* from) { return load<int32_t>(from) + Ints{}; }

#if defined(__AVX512VNNI__)
  static constexpr int kExcess = 128;

  BATON_INLINE static Ints weights(const Weight* from) { return load<Ints>(from); }
  BATON_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    // With the intrinsic, GCC copies every accumulator to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
  }
#elif defined(__AVX2__)
  static constexpr int kExcess = 0;
  struct Signed {
    __m256i value, magnitude;
  };

  BATON_INLINE static Signed weights(const Weight* from) {
    __m256i value = _mm256_xor_si256(load<__m256i>(from), _mm256_set1_epi8(-128));
    return {value, _mm256_abs_epi8(value)};
  }
  // With the weight's sign moved to the input, a pair of products cannot saturate 16 bits.
  BATON_INLINE static Sum add(Sum sum, const Signed& w, Ints x) {
    __m256i pairs = _mm256_maddubs_epi16(w.magnitude, _mm256_sign_epi8((__m256i)x, w.value));
    return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }
#else
  static constexpr int kExcess = 128;

  BATON_INLINE static Ints weights(const Weight* from) { return load<Ints>(from); }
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

// Calls f with the Dot whose weights have a KV cache's type.
template <class F>
void with_cache_dot(const Tensor& cache, F f) {
  cache.type == Type::kBf16 ? f(DotBf16{}) : f(DotF32{});
}

// Calls f(0) ... f(N - 1) without a loop, so that arrays indexed by it can live in registers.
template <int N, class F>
BATON_INLINE inline void unrolled(F f) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      BATON_INLINE { (f(I), ...); }(std::make_integer_sequence<int, N>{});
}

template <class Dot, int Rows, int Vectors>
struct Block {
  typename Dot::Sum sums[Rows][Vectors] = {};

  // Adds the words from `begin` up to `end`. `input(row, word)` and `weights(vector, word)` give
  // addresses, and `prefetch(vector, word)` gives one to fetch for later.
  template <class Input, class Weights, class Prefetch = std::nullptr_t>
  BATON_INLINE void accumulate(int64_t begin, int64_t end, Input input, Weights weights,
                               Prefetch prefetch = nullptr) {
    for (int64_t word = begin; word < end; ++word) {
      decltype(Dot::weights(nullptr)) w[Vectors];
      unrolled<Vectors>([&](int v) BATON_INLINE {
        w[v] = Dot::weights(weights(v, word));
        if constexpr (!std::is_null_pointer_v<Prefetch>)
          __builtin_prefetch(prefetch(v, word), 0, 2);
      });
      unrolled<Rows>([&](int r) BATON_INLINE {
        auto x = Dot::input(input(r, word));
        unrolled<Vectors>([&](int v) BATON_INLINE { sums[r][v] = Dot::add(sums[r][v], w[v], x); });
      });
    }
  }

  // Calls f(row, vector, sum) for each accumulator.
  template <class F>
  BATON_INLINE void each(F f) {
    unrolled<Rows>([&](int r) BATON_INLINE {
      unrolled<Vectors>([&](int v) BATON_INLINE { f(r, v, sums[r][v]); });
    });
  }
};

// Calls f with a zeroed Block of the given size, cut to the largest that the registers hold.
template <class Dot, int Rows = kBlockRows, int Vectors = kBlockVectors, class F>
inline void with_block(int64_t rows, int64_t vectors, F f) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_block<Dot, Rows - 1, Vectors>(rows, vectors, f);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return with_block<Dot, Rows, Vectors - 1>(rows, vectors, f);
  }
  Block<Dot, Rows, Vectors> block;
  f(block);
}

}  // namespace baton
