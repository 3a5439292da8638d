// The vector type that every kernel is written over. The compiler's target flags set its width.
//
// The library is built with -ffp-contract=off: a multiply-add is fused only where `mul_add` says
// so. Otherwise rounding would depend on where the compiler happened to inline an expression.
// docs/arithmetic.md has the other rules that give every processor the same bits.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(BATON_LANES)
#include <arm_neon.h>
#define BATON_NEON
#if defined(__ARM_FEATURE_DOTPROD)
#define BATON_SDOT
#endif
#endif

// Without optimisation, forced inlining leaves functions that take gigabytes to compile.
#if defined(__OPTIMIZE__)
#define BATON_INLINE __attribute__((always_inline))
#else
#define BATON_INLINE
#endif
#define BATON_NOINLINE __attribute__((noinline))

// Without VNNI, x86 adds pairs of products of bytes in 16 bits.
#if defined(__AVX2__) && !defined(__AVXVNNI__) && !defined(__AVX512VNNI__)
#define BATON_MADDUBS
#endif

namespace baton {

#if defined(BATON_LANES)  // for checking that no result depends on the width
constexpr int kLanes = BATON_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(BATON_NEON)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = kLanes == 16 ? 32 : 16;
#endif

constexpr int kCacheLine = 64;
constexpr int kLineVectors = kCacheLine / (4 * kLanes);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Bf16 = uint16_t;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = Bf16 __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Calls f(0) ... f(N - 1) without a loop, so that arrays indexed by it can live in registers.
template <int N, class F>
BATON_INLINE inline void unrolled(F f) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      BATON_INLINE { (f(I), ...); }(std::make_integer_sequence<int, N>{});
}

// Calls f<N>(), where N is `n` clamped to the range from Least to Most.
template <int Least, int Most, class F>
BATON_INLINE inline void with_constant(int64_t n, F f) {
  if constexpr (Most > Least) {
    if (n < Most) return with_constant<Least, Most - 1>(n, f);
  }
  f.template operator()<Most>();
}

template <class V = Floats>
BATON_INLINE inline V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
BATON_INLINE inline void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

BATON_INLINE inline Floats splat(float x) { return x - Floats{}; }

inline Ints lane_numbers() {
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

// The first `count` values at `from`, then `fill`.
inline Floats load_first(const float* from, int64_t count, float fill) {
  if (count >= kLanes) return load(from);
  Floats v = splat(fill);
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

BATON_INLINE inline Floats mul_add_by_lanes(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

// a * b + c, rounded once on every processor.
BATON_INLINE inline Floats mul_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(BATON_NEON)
  return vfmaq_f32(c, a, b);
#elif defined(__SSE2__) && !defined(BATON_LANES)
  // In doubles the product is exact. Rounding the sum twice can differ from rounding it once only
  // if the double lies halfway between two floats, or if the result is denormal.
  auto sum = [&](auto half) BATON_INLINE {
    return _mm_cvtps_pd(half(a)) * _mm_cvtps_pd(half(b)) + _mm_cvtps_pd(half(c));
  };
  __m128d low = sum([](Floats v) { return v; });
  __m128d high = sum([](Floats v) { return _mm_movehl_ps(v, v); });
  Floats rounded = _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
  Words tails = (Words)_mm_shuffle_ps((Floats)low, (Floats)high, 0x88);
  Ints size = (Ints)rounded & 0x7fffffff;
  Ints is_doubtful = (tails << 3 == 0x80000000) | ((size <= 0x800000) & (size > 0));
  if (__builtin_expect(_mm_movemask_ps((Floats)is_doubtful), 0)) return mul_add_by_lanes(a, b, c);
  return rounded;
#else
  return mul_add_by_lanes(a, b, c);
#endif
}

// The same where the product is exact, so that it need not be fused.
BATON_INLINE inline Floats exact_mul_add(Floats a, Floats b, Floats c) {
#if defined(__SSE2__) && !defined(__AVX2__)
  return a * b + c;
#else
  return mul_add(a, b, c);
#endif
}

BATON_INLINE inline Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// Returns b if either is NaN, which neither of Arm's instructions does. On x86 it uses intrinsics
// because, against a constant, GCC would compare and blend.
BATON_INLINE inline Floats max(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

BATON_INLINE inline Floats max(Floats a, Floats b, Floats c, Floats d) {
  return max(max(a, b), max(c, d));
}

BATON_INLINE inline Floats abs(Floats v) { return (Floats)((Ints)v & 0x7fffffff); }

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class V>
BATON_INLINE inline V swap_lanes(V v) {
  return [v]<int... Lane>(std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
#else
    return __builtin_shuffle(v, Ints{(Lane ^ Distance)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

// Transposes a square of kLanes vectors.
template <int Distance = 1>
BATON_INLINE inline void transpose(Ints* rows) {
  if constexpr (Distance < kLanes) {
    Ints upper = (lane_numbers() & Distance) != 0;
    for (int i = 0; i < kLanes; ++i) {
      if (i & Distance) continue;
      Ints a = rows[i], b = rows[i + Distance];
      rows[i] = upper ? swap_lanes<Distance>(b) : a;
      rows[i + Distance] = upper ? b : swap_lanes<Distance>(a);
    }
    transpose<2 * Distance>(rows);
  }
}

// Interleaves two vectors of bf16 into one vector of words: (even[i], odd[i]).
inline Words paired(Halves even, Halves odd) {
  return __builtin_convertvector(even, Words) | __builtin_convertvector(odd, Words) << 16;
}

// Folds the lanes in a fixed tree.
template <int Distance = kLanes / 2, class V, class Fold>
BATON_INLINE inline auto fold_lanes(V v, Fold fold) {
  if constexpr (Distance == 0) {
    return +v[0];
  } else {
    return fold_lanes<Distance / 2>(fold(v, swap_lanes<Distance>(v)), fold);
  }
}

template <class V>
inline auto sum_lanes(V v) {
  return fold_lanes(v, [](V a, V b) { return a + b; });
}

// A bit for each lane in which a comparison holds.
BATON_INLINE inline uint32_t lane_bits(Ints v) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)v);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Floats)v);
#else
  return sum_lanes(v & (Ints{} + 1) << lane_numbers());
#endif
}

// Calls f(number) for each bit that is set. A loop over a word's worth of `lane_bits` is
// mispredicted less often than one for each vector.
template <class F>
BATON_INLINE inline void each_bit(uint64_t bits, F f) {
  for (; bits; bits &= bits - 1) f(std::countr_zero(bits));
}

// Returns the first index from `i` up to `end` of a value that passes `test`, or else `end`. The
// test takes a vector as well as a single value.
template <class Vector, class Value, class Test>
BATON_INLINE inline int64_t find_next(const Value* values, int64_t i, int64_t end, Test test) {
  while (i + kLanes <= end && !lane_bits(test(load<Vector>(values + i)))) i += kLanes;
  while (i < end && !test(values[i])) ++i;
  return i;
}

inline float max_lanes(Floats v) {
  return fold_lanes(v, [](Floats a, Floats b) { return max(a, b); });
}

// Folds the lanes of four vectors, which share the work. The result of v[i] is in lane i.
template <class V, class Fold>
BATON_INLINE inline V fold_lanes_of_each(const V (&v)[4], Fold fold) {
  Ints odd = (lane_numbers() & 1) != 0, upper = (lane_numbers() & 2) != 0;
  V a = fold(odd ? v[1] : v[0], swap_lanes<1>(odd ? v[0] : v[1]));
  V b = fold(odd ? v[3] : v[2], swap_lanes<1>(odd ? v[2] : v[3]));
  V all = fold(upper ? b : a, swap_lanes<2>(upper ? a : b));
  if constexpr (kLanes > 4) all = fold(all, swap_lanes<4>(all));
  if constexpr (kLanes > 8) all = fold(all, swap_lanes<8>(all));
  return all;
}

BATON_INLINE inline Floats max_lanes_of_each(const Floats (&v)[4]) {
  return fold_lanes_of_each(v, [](Floats a, Floats b) BATON_INLINE { return max(a, b); });
}

// Adding this to a float of magnitude below 2^22 leaves the nearest integer, ties to even, in the
// low bits.
constexpr float kRounder = 0x1.8p23f;

BATON_INLINE inline Floats round(Floats v) { return (v + kRounder) - kRounder; }

BATON_INLINE inline Ints to_nearest(Floats v) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtps_epi32(0xffff, v);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(v);
#elif defined(BATON_NEON)
  return vcvtnq_s32_f32(v);
#else
  return (Ints)((Words)(v + kRounder) - (Words)splat(kRounder));
#endif
}

// e^x for x up to 87, within a few units in the last place. Exactly 1 at 0, and exactly 0 below
// -87.
BATON_INLINE inline Floats exp(Floats x) {
  Floats clamped = max(x, splat(-87.f));
  Floats shifted = clamped * 1.44269504f + kRounder, n = shifted - kRounder;
  Floats r = mul_add(n, splat(-0.693359375f), clamped);  // ln 2, in two parts
  r = mul_add(n, splat(2.12194440e-4f), r);
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = mul_add(series, r, splat(term));
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

BATON_INLINE inline Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-max(x, splat(-87.f)))); }

// Rounds to the nearest bf16, ties to even, but keeps the type fp32.
BATON_INLINE inline Floats round_to_bf16(Floats v) {
  Words bits = (Words)v;
  return (Floats)((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
}

BATON_INLINE inline Halves to_bf16(Floats v) {
  return __builtin_convertvector((Words)round_to_bf16(v) >> 16, Halves);
}

BATON_INLINE inline Floats from_bf16(Halves v) {
  return (Floats)(__builtin_convertvector(v, Words) << 16);
}

BATON_INLINE inline Floats from_fp16(Halves v) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)v);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)v);
#elif defined(BATON_NEON)
  return vcvt_f32_f16((float16x4_t)v);
#else
  Ints bits = __builtin_convertvector(v, Ints), size = bits & 0x7fff;
  Ints bias = size < 0x7c00 ? Ints{} + (112 << 23) : Ints{} + (224 << 23);
  Floats value = size < 0x400 ? to_floats(size) * 0x1p-24f : (Floats)((size << 13) + bias);
  return (Floats)((Words)value | (Words)(bits & 0x8000) << 16);
#endif
}

// These two use intrinsics because GCC would widen in several steps.
BATON_INLINE inline Ints load_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(BATON_NEON)
  return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load<int32_t>(from)))));
#else
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

BATON_INLINE inline Ints load_unsigned_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(BATON_NEON)
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_s32(load<int32_t>(from)))));
#else
  return __builtin_convertvector(load<Bytes>(from), Ints) & 0xff;
#endif
}

// Narrows values that fit in int8. AVX2 and Arm have paths of their own, because GCC would move
// them one by one.
BATON_INLINE inline Bytes to_bytes(Ints v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
#elif defined(BATON_NEON)
  int16x4_t shorts = vmovn_s32(v);
  return (Bytes)vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(shorts, shorts)), 0);
#else
  return __builtin_convertvector(v, Bytes);
#endif
}

// The same for four vectors, end to end.
BATON_INLINE inline void store_bytes(int8_t* to, Ints a, Ints b, Ints c, Ints d) {
#if defined(__AVX512F__)
  __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b),
                                     _mm512_packs_epi32((__m512i)c, (__m512i)d));
  Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  store(to, _mm512_maskz_permutexvar_epi32(0xffff, (__m512i)order, bytes));
#elif defined(__AVX2__)
  __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b),
                                     _mm256_packs_epi32((__m256i)c, (__m256i)d));
  store(to, _mm256_permutevar8x32_epi32(bytes, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7}));
#elif defined(BATON_NEON)
  store(to, vuzp1q_s8((int8x16_t)vuzp1q_s16((int16x8_t)a, (int16x8_t)b),
                      (int8x16_t)vuzp1q_s16((int16x8_t)c, (int16x8_t)d)));
#else
  for (Ints v : {a, b, c, d}) store(std::exchange(to, to + kLanes), to_bytes(v));
#endif
}

// Loads and stores that convert, for code that is generic over the stored type.
inline Floats load_floats(const float* from) { return load(from); }
inline Floats load_floats(const Bf16* from) { return from_bf16(load<Halves>(from)); }
inline void store_floats(float* to, Floats v) { store(to, v); }
inline void store_floats(Bf16* to, Floats v) { store(to, to_bf16(v)); }

}  // namespace baton
