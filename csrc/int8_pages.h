// The int8 cache.
//
// A row has one or two parts, and then a word with a bf16 scale for each. The parts are a key and
// its value, or a latent and its rotary tail. Each is rotated before it is rounded (quantize.h).
//
// A page has 16 rows, laid out as weights for dot_int8.h:
//   keys    [key width / 4, 16 slots, 4], plus 128
//   scales  [16 slots]
//   values  [16 slots / 4, value width, 4]
#pragma once

#include <bit>

#include "kv_pages.h"
#include "quantize.h"

namespace baton {

constexpr int kScaleBytes = 4;

// The size of a part's Hadamard transform: the largest power of two that divides its width.
constexpr int64_t rotation_of(int64_t width) { return width & -width; }

// Rotates and rounds one part of a row. Returns its scale, which is rounded up to bf16.
inline Bf16 round_part(const float* from, int64_t width, int8_t* to) {
  thread_local Scratch<float> scratch;
  float* rotated = scratch.reserve(width);
  hadamard(from, width, rotation_of(width), rotated);
  Floats magnitudes = max(largest_magnitudes(rotated, width), splat(0x1p-60f));
  float least = std::min(max_lanes(magnitudes), 0x1p100f) / 127;
  uint32_t scale = (std::bit_cast<uint32_t>(least) + 0xffff) & 0xffff0000;
  round_scaled(rotated, width, 1 / std::bit_cast<float>(scale), to);
  return scale >> 16;
}

inline void round_row(const float* first, int64_t width, const float* second, int64_t second_width,
                      int8_t* row) {
  Bf16 scales[] = {round_part(first, width, row), 0};
  if (second_width) scales[1] = round_part(second, second_width, row + width);
  std::memcpy(row + width + second_width, scales, kScaleBytes);
}

// Where a row has what. A row's value may be the beginning of its key.
struct RowShape {
  int64_t key, value, value_at, scales_at;

  static RowShape grouped(int64_t dim) { return {dim, dim, dim, 2 * dim}; }
  static RowShape latent(int64_t key, int64_t value) { return {key, value, 0, key}; }

  int64_t page_bytes() const { return kPageSlots * (key + kScaleBytes + value); }
};

// It has the methods of `Page` in kv_pages.h.
struct Int8Page {
  using Value = int8_t;

  int8_t* data;
  RowShape shape;

  static Int8Page holding(const Tensor& cache, int64_t slot, int64_t head) {
    return {cache.at<int8_t>(slot / kPageSlots, head),
            RowShape::grouped((cache.width / kPageSlots - kScaleBytes) / 2)};
  }

  static bool is_whole_vectors(const Tensor&) { return true; }

  int8_t* keys() const { return data; }
  int8_t* scales() const { return data + kPageSlots * shape.key; }
  int8_t* values() const { return scales() + kPageSlots * kScaleBytes; }

  void write(int64_t slot, const int8_t* row) const {
    const RowShape at = shape;
    int8_t *key = data + slot % kPageSlots * 4, *value = value_at(slot);
    for (int64_t d = 0; d < at.key; d += 4)
      store(key + d * kPageSlots, load<uint32_t>(row + d) ^ kOffsets);
    std::memcpy(scales() + slot % kPageSlots * kScaleBytes, row + at.scales_at, kScaleBytes);
#if defined(__AVX512F__)  // Other threads may be writing the words' other bytes.
    for (int64_t d = 0, byte = slot % 4; d < at.value; d += kLanes) {
      Words words = (Words)load_bytes(row + at.value_at + d) << 8 * int(byte);
      _mm512_mask_storeu_epi8(value - byte + d * 4, 0x1111111111111111ull << byte, (__m512i)words);
    }
#else
    for (int64_t d = 0; d < at.value; ++d) value[d * 4] = row[at.value_at + d];
#endif
  }

  void read(int64_t slot, int8_t* row) const {
    const RowShape at = shape;
    const int8_t *key = data + slot % kPageSlots * 4, *value = value_at(slot);
    for (int64_t d = 0; d < at.key; d += 4)
      store(row + d, load<uint32_t>(key + d * kPageSlots) ^ kOffsets);
    std::memcpy(row + at.scales_at, scales() + slot % kPageSlots * kScaleBytes, kScaleBytes);
    for (int64_t d = 0; d < at.value; ++d) row[at.value_at + d] = value[d * 4];
  }

  // `row_of(slot)` gives the address of each of the 16 rows.
  template <class Rows>
  void gather(Rows row_of) const {
    each_square<true>(row_of, [](auto lanes, auto in_row, auto in_page, uint32_t offsets) {
      decltype(lanes) square[4];
      for (int i = 0; i < 4; ++i)
        square[i] = (decltype(lanes))(load<FourWords>(in_row(i)) ^ offsets);
      interleave(square);
      for (int i = 0; i < 4; ++i) store(in_page(i), square[i]);
    });
  }

  void write_all(const int8_t* rows, int64_t stride) const {
    gather([&](int64_t slot) { return rows + slot * stride; });
  }

  void read_all(int8_t* rows, int64_t stride) const {
    auto row_of = [&](int64_t slot) { return rows + slot * stride; };
    each_square<false>(row_of, [](auto lanes, auto in_row, auto in_page, uint32_t offsets) {
      decltype(lanes) square[4];
      for (int i = 0; i < 4; ++i) square[i] = load<decltype(lanes)>(in_page(i));
      interleave(square);  // Words are back in their places after one more, and bytes after two.
      if constexpr (sizeof lanes[0] == 1) interleave(square);
      for (int i = 0; i < 4; ++i) store(in_row(i), (FourWords)square[i] ^ offsets);
    });
  }

 private:
  using FourWords = uint32_t __attribute__((vector_size(16)));
  using SixteenBytes = uint8_t __attribute__((vector_size(16)));
  static constexpr uint32_t kOffsets = 0x80808080;

  int8_t* value_at(int64_t slot) const {
    return values() + slot % kPageSlots / 4 * shape.value * 4 + slot % 4;
  }

  // Alternates the lanes of two vectors, from lane `First` on.
  template <int First, class V>
  BATON_INLINE static V zip(V a, V b) {
    constexpr int kCount = sizeof a / sizeof a[0];
    return [&]<int... I>(std::integer_sequence<int, I...>) BATON_INLINE {
#if defined(__clang__)
      return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * kCount)...);
#else
      return __builtin_shuffle(a, b, V{(First + I / 2 + I % 2 * kCount)...});
#endif
    }(std::make_integer_sequence<int, kCount>{});
  }

  // Puts the first lanes of four vectors side by side, then their second lanes, and so on.
  template <class V>
  BATON_INLINE static void interleave(V (&v)[4]) {
    constexpr int kHalf = sizeof v[0] / sizeof v[0][0] / 2;
    for (int round = 0; round < 2; ++round) {
      V a = v[0], b = v[1], c = v[2], d = v[3];
      v[0] = zip<0>(a, c), v[1] = zip<kHalf>(a, c), v[2] = zip<0>(b, d), v[3] = zip<kHalf>(b, d);
    }
  }

  // Copies the scales. For each 16 bytes of four rows, calls f(a vector of the lanes that the page
  // interleaves, their four addresses in the rows, those in the page, what the page adds).
  template <bool Writes, class Rows, class F>
  void each_square(Rows row_of, F f) const {
    const Int8Page page = *this;
    for (int64_t slot = 0; slot < kPageSlots; slot += 4) {
      decltype(row_of(0)) rows[] = {row_of(slot), row_of(slot + 1), row_of(slot + 2),
                                    row_of(slot + 3)};
      for (int64_t d = 0; d < page.shape.key; d += 16)
        f(
            FourWords{}, [&](int i) { return rows[i] + d; },
            [&](int i) { return page.data + (d + 4 * i) * kPageSlots + slot * 4; }, kOffsets);
      for (int64_t d = 0; d < page.shape.value; d += 16)
        f(
            SixteenBytes{}, [&](int i) { return rows[i] + page.shape.value_at + d; },
            [&](int i) { return page.value_at(slot) + d * 4 + 16 * i; }, 0);
      for (int i = 0; i < 4; ++i) {
        int8_t* own = page.scales() + (slot + i) * kScaleBytes;
        if constexpr (Writes) {
          std::memcpy(own, rows[i] + page.shape.scales_at, kScaleBytes);
        } else {
          std::memcpy(rows[i] + page.shape.scales_at, own, kScaleBytes);
        }
      }
    }
  }
};

// Copies `count` plain rows into scratch pages, and fills the last page up with its last row. The
// pages are valid until this thread's next call.
template <class Rows>
void gather_pages(const RowShape& shape, int64_t count, Rows row_of, const int8_t** pages) {
  thread_local Scratch<int8_t> scratch;
  int8_t* data = scratch.reserve(ceil_div(count, kPageSlots) * shape.page_bytes());
  for (int64_t first = 0; first < count; first += kPageSlots, data += shape.page_bytes()) {
    for (int64_t next = first + kPageSlots; next < std::min(count, first + 2 * kPageSlots); ++next)
      prefetch_all(row_of(next), shape.scales_at + 1);
    Int8Page{data, shape}.gather(
        [&](int64_t slot) { return row_of(std::min(first + slot, count - 1)); });
    *pages++ = data;
  }
}

}  // namespace baton
