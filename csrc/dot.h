// The one inner loop behind every matrix product and attention score.
//
// Layout: a vector of weights holds one 32-bit word for each of kLanes outputs. A word is kGroup
// consecutive values along the summed dimension: one fp32, two bf16 or four int8. A Dot is a struct
// that says how to multiply one word of a type, in kSteps steps if no instruction takes it whole.
// The Dot for int8 is in dot_int8.h.
//
// Order of summation: each output has one accumulator, which takes the words in ascending order.
// The shape of the register block therefore cannot change a bit of the result.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <type_traits>

#include "kernel.h"
#include "prefetch.h"
#include "sdot.h"
#include "simd.h"

namespace baton {

// The tallest register block: rows of input by vectors of outputs.
constexpr int kBlockRows = kVectorRegisters == 32 || kLanes == 8 ? 6 : 4;
constexpr int kBlockVectors = kVectorRegisters / 8;

// The width of a register block of `rows` rows. A block of few rows is wider, up to 64 outputs, so
// that it has enough accumulators to hide the latency of a multiply-add.
constexpr int block_vectors(int64_t rows) {
  return std::clamp<int>(std::bit_floor<unsigned>(8 / rows), kBlockVectors, 64 / kLanes);
}

struct DotF32 {
  using Weight = float;
  using Input = float;
  using Sum = Floats;
  static constexpr int kGroup = 1, kSteps = 1;

  static void store_input(Input* to, Floats v) { store(to, v); }
  BATON_INLINE static Floats weights(const Weight* from, int) { return load(from); }
  BATON_INLINE static Floats input(const Input* from, int) { return splat(*from); }
  BATON_INLINE static Sum add(Sum sum, Floats w, Floats x) { return mul_add(w, x, sum); }
};

// Its word is a single fp16, so that a vector of weights can be widened by one instruction.
struct DotFp16 : DotF32 {
  using Weight = uint16_t;

  BATON_INLINE static Floats weights(const Weight* from, int) {
    return from_fp16(load<Halves>(from));
  }
};

struct DotBf16 {
  using Weight = Bf16;
  using Sum = Floats;
  static constexpr int kGroup = 2;

#if defined(__AVX512BF16__)
  using Input = Bf16;
  static constexpr int kSteps = 1;

  static void store_input(Input* to, Floats v) { store(to, _mm512_cvtneps_pbh(v)); }
  BATON_INLINE static Ints weights(const Weight* from, int) { return load<Ints>(from); }
  BATON_INLINE static Ints input(const Input* from, int) { return load<int32_t>(from) + Ints{}; }
  BATON_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x);
  }
#else
  using Input = float;  // Rounded to bf16 but kept wide, so that the loop need not widen it.
  static constexpr int kSteps = 2;

  static void store_input(Input* to, Floats v) { store(to, round_to_bf16(v)); }
  BATON_INLINE static Floats weights(const Weight* from, int step) {
    if (step == 0) return (Floats)(load<Words>(from) << 16);
#if defined(__AVX2__) && !defined(__AVX512F__)
    // This is assembly because the block needs every register, and GCC would spend some on the
    // words and the mask.
    static constexpr Words kMask = Words{} + 0xffff0000;
    Floats odd;
    asm("vmovdqu %1, %0; vpand %2, %0, %0" : "=&x"(odd) : "m"(*(const Words*)from), "m"(kMask));
    return odd;
#else
    return (Floats)(load<Words>(from) & 0xffff0000);
#endif
  }
  BATON_INLINE static Floats input(const Input* from, int step) { return splat(from[step]); }
  BATON_INLINE static Sum add(Sum sum, Floats w, Floats x) { return exact_mul_add(w, x, sum); }
#endif
};

// Calls f with the Dot whose weights have a KV cache's type.
template <class F>
auto with_cache_dot(const Tensor& cache, F f) {
  return cache.type == Type::kBf16 ? f(DotBf16{}) : f(DotF32{});
}

// A register block: the accumulators for Rows rows of input by Vectors vectors of outputs.
template <class Dot, int Rows, int Vectors>
struct Block {
  typename Dot::Sum sums[Rows][Vectors];

  // Each accumulator begins as first(row, vector).
  template <std::invocable<int, int> First>
  BATON_INLINE explicit Block(First first) {
    each([&](int r, int v, auto& sum) BATON_INLINE { sum = first(r, v); });
  }

  // One by one, because GCC would clear a whole block in memory with a slow string instruction.
  BATON_INLINE Block() : Block([](int, int) BATON_INLINE { return typename Dot::Sum{}; }) {}

  // Adds the words from `begin` up to `end`. `input(row, word)` and `weights(vector, word)` give
  // addresses. `prefetch(vector, word)` gives one to fetch for later, once for each cache line.
  // On Arm, int8 needs an even number of words, and a row's inputs are contiguous.
  template <Hint How = Hint::kKeep, class Input, class Weights, class Prefetch = std::nullptr_t>
  BATON_INLINE void accumulate(int64_t begin, int64_t end, Input input, Weights weights,
                               Prefetch prefetch = nullptr) {
#if defined(BATON_SDOT)
    if constexpr (std::is_same_v<typename Dot::Sum, Ints>) {
      SdotBlock<Rows, Vectors, Dot::kLongSums> block(sums);
      for (int64_t word = begin; word < end; word += 2) {
        block.add([&](int r) BATON_INLINE { return input(r, word); },
                  [&](int v, int i) BATON_INLINE {
                    if constexpr (!std::is_null_pointer_v<Prefetch>) {
                      if (v % kLineVectors == 0) prefetch_line<How>(prefetch(v, word + i));
                    }
                    return Dot::weights(weights(v, word + i), 0);
                  });
      }
      return;
    }
#endif
#if defined(__AVX512F__)
    // If GCC knew the count it would unroll the loop, and run out of registers for the addresses.
    // A lone row has registers to spare, and is faster unrolled.
    if constexpr (Rows > 1) asm("" : "+r"(end));
#elif !defined(BATON_NEON)
#pragma GCC unroll 2
#endif
    for (int64_t word = begin; word < end; ++word) {
      if constexpr (!std::is_null_pointer_v<Prefetch>) {
        unrolled<Vectors>([&](int v) BATON_INLINE {
          if (v % kLineVectors == 0) prefetch_line<How>(prefetch(v, word));
        });
      }
      unrolled<Dot::kSteps>([&](int step) BATON_INLINE {
        add([&](int r) BATON_INLINE { return Dot::input(input(r, word), step); },
            [&](int v) BATON_INLINE { return Dot::weights(weights(v, word), step); });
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

 private:
  // The block's shorter side stays in registers while the longer one passes by.
  template <class Input, class Weights>
  BATON_INLINE void add(Input input, Weights weights) {
    if constexpr (Vectors <= Rows) {
      decltype(weights(0)) w[Vectors];
      unrolled<Vectors>([&](int v) BATON_INLINE { w[v] = weights(v); });
      unrolled<Rows>([&](int r) BATON_INLINE {
        auto x = input(r);
        unrolled<Vectors>([&](int v) BATON_INLINE { sums[r][v] = Dot::add(sums[r][v], w[v], x); });
      });
    } else {
      decltype(input(0)) x[Rows];
      unrolled<Rows>([&](int r) BATON_INLINE { x[r] = input(r); });
      unrolled<Vectors>([&](int v) BATON_INLINE {
        auto w = weights(v);
        unrolled<Rows>([&](int r) BATON_INLINE { sums[r][v] = Dot::add(sums[r][v], w, x[r]); });
      });
    }
  }
};

// Deals `rows` rows into `blocks` blocks of about the same height, and calls f(number, first row,
// height) for each.
template <class F>
BATON_INLINE inline void deal_rows(int rows, int blocks, F f) {
  for (int b = 0, first = 0; b < blocks; ++b) {
    int count = (rows - first) / (blocks - b);
    f(b, first, count);
    first += count;
  }
}

// Covers up to kBlockRows of `rows` rows, and the vectors from `first` up to `end`, with register
// blocks. Calls f<Rows, Vectors>(the block's first vector) for each block. A copy of f could make
// the processor wait for all earlier stores.
template <int Rows = kBlockRows, int Vectors = block_vectors(Rows), class F>
inline void for_blocks(int64_t rows, int64_t first, int64_t end, const F& f) {
  if constexpr (Rows > 1 && Vectors == block_vectors(Rows)) {
    if (rows < Rows) return for_blocks<Rows - 1>(rows, first, end, f);
  }
  for (; first + Vectors <= end; first += Vectors) f.template operator()<Rows, Vectors>(first);
  if constexpr (Vectors > 1) {
    if (first < end) for_blocks<Rows, Vectors / 2>(rows, first, end, f);
  }
}

}  // namespace baton
