// Readers unpack the codes of a tile (code_layout.h) in registers.
//
// `levels(codes, word)` returns the levels of four consecutive inputs for a vector of outputs, as
// an unsigned byte each. `codes` points at that vector in the first word of a group.
#pragma once

#include "code_layout.h"

namespace baton {

// Which sums of a reader's levels times its inputs fit 16 bits. The more do, the faster AVX2 is
// (code_dot.h).
enum class Fits {
  kHalfGroup,
  kEight,  // because the inputs are rounded so that they do (code_scaling.h)
  kProduct,
};

// `Codes.to_words` in shared/ops/encodings/codes.py describes the bits.
template <int Bits, int Group, Fits Fit = Bits == 8 ? Fits::kProduct : Fits::kHalfGroup>
struct Linear {
  static constexpr int kBits = Bits, kGroup = Group, kGroupBytes = Group * Bits * kTile / 8;
  static constexpr Fits kFit = Fit;

  Linear() = default;
  explicit Linear(const CodeLayout&) {}

  BATON_INLINE Ints levels(const char* codes, int word) const {
    if constexpr (Bits == 8) return load<Ints>(codes + word * kWordBytes);
    Words low = (load<Words>(codes + word / 2 * kWordBytes) >> word % 2 * 4) & 0x0f0f0f0f;
    if constexpr (Bits == 5 || Bits == 6) {
      constexpr uint32_t kMask = 0x10101010u * ((1 << (Bits - 4)) - 1);
      Words high = load<Words>(codes + Group / 8 * kWordBytes);
      int place = word * (Bits - 4);
      low |= (place < 4 ? high << (4 - place) : high >> (place - 4)) & kMask;
    }
    return (Ints)low;
  }
};

template <int Group, Fits Fit>
class Tabled {
  using Table = uint8_t __attribute__((vector_size(sizeof(Ints))));

 public:
  static constexpr int kBits = 4, kGroup = Group, kGroupBytes = Linear<4, Group>::kGroupBytes;
  static constexpr Fits kFit = Fit;

  explicit Tabled(const CodeLayout& layout) {
    for (size_t i = 0; i < sizeof table_; ++i) table_[i] = layout.table[i % 16];
  }

  BATON_INLINE Ints levels(const char* codes, int word) const {
    Ints indices = Linear<4, Group>().levels(codes, word);
#if defined(__AVX512F__)
    return (Ints)_mm512_shuffle_epi8((__m512i)table_, (__m512i)indices);
#elif defined(__AVX2__)
    return (Ints)_mm256_shuffle_epi8((__m256i)table_, (__m256i)indices);
#elif defined(BATON_NEON)
    return (Ints)vqtbl1q_u8((uint8x16_t)table_, (uint8x16_t)indices);
#else
    Table found;
    for (size_t i = 0; i < sizeof found; ++i) found[i] = table_[((Table)indices)[i]];
    return (Ints)found;
#endif
  }

 private:
  Table table_;
};

// Reads what another reader has unpacked to a byte for each level.
template <class Reader>
using Unpacked = Linear<8, Reader::kGroup, Reader::kFit>;

// Calls f(the reader for a layout).
template <class F>
void with_reader(const CodeLayout& layout, F f) {
  if (layout.bits == 8) return f(Linear<8, 32>());
  if (layout.bits == 6) return f(Linear<6, 16>());
  if (layout.bits == 5) return f(Linear<5, 32>());
  if (layout.group == 16) return f(Tabled<16, Fits::kHalfGroup>(layout));
  if (!layout.has_table) return f(Linear<4, 32>());
  if (layout.centre <= 16) return f(Tabled<32, Fits::kHalfGroup>(layout));
  return f(Tabled<32, Fits::kEight>(layout));
}

}  // namespace baton
