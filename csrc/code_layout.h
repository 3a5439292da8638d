// Matrices of codes (shared/ops/encodings/codes.py), and how a tile of them is laid out.
//
// Layout: a tile is 64 outputs, as one contiguous stream. For each stretch of 256 inputs, of which
// the last may be shorter, it has the factors of the scales, those of the offsets, and then the
// codes. A factor is [its spans in the stretch, 64], and the codes are [32-bit words, 64].
#pragma once

#include <bit>

#include "dot.h"
#include "tile_size.h"

namespace baton {

constexpr int kStretch = 256;
constexpr int kMostGroups = kStretch / 16;  // in a stretch

enum class FactorType : int32_t { kFloat32, kBf16, kFp16, kInt8, kUint8, kE4M3, kE8M0 };

struct Factor {
  FactorType type;
  int32_t span;  // a power of two
  int32_t divides;

  int64_t value_bytes() const {
    return type == FactorType::kFloat32 ? 4 : type <= FactorType::kFp16 ? 2 : 1;
  }
  int64_t count(int64_t inputs) const { return (inputs + span - 1) >> shift(); }
  int64_t bytes(int64_t inputs) const { return count(inputs) * kTile * value_bytes(); }
  int shift() const { return std::countr_zero<uint32_t>(span); }

  // Calls f(a function that returns vector i of the values at `data`).
  template <class F>
  BATON_INLINE void with_values(const char* data, F f) const {
    auto bytes = [=](int64_t i) BATON_INLINE { return load_unsigned_bytes(data + i * kLanes); };
    auto halves = [=](int64_t i) BATON_INLINE { return load<Halves>(data + 2 * i * kLanes); };
    switch (type) {
      case FactorType::kFloat32:
        return f([=](int64_t i) BATON_INLINE { return load(data + 4 * i * kLanes); });
      case FactorType::kBf16:
        return f([=](int64_t i) BATON_INLINE { return from_bf16(halves(i)); });
      case FactorType::kFp16:
        return f([=](int64_t i) BATON_INLINE { return from_fp16(halves(i)); });
      case FactorType::kInt8:
        return f([=](int64_t i) BATON_INLINE { return to_floats(load_bytes(data + i * kLanes)); });
      case FactorType::kUint8:
        return f([=](int64_t i) BATON_INLINE { return to_floats(bytes(i)); });
      case FactorType::kE4M3:
        return f([=](int64_t i) BATON_INLINE { return from_e4m3(bytes(i)); });
      case FactorType::kE8M0:
        return f([=](int64_t i) BATON_INLINE { return from_e8m0(bytes(i)); });
    }
  }

 private:
  BATON_INLINE static Floats from_e4m3(Ints byte) {
    Ints size = byte & 0x7f;
    Floats value = size < 8 ? to_floats(size) * 0x1p-9f : (Floats)((size << 20) + (120 << 23));
    return (Floats)((Words)value | (Words)(byte & 0x80) << 24);
  }

  // The smallest power, 2^-127, is a denormal.
  BATON_INLINE static Floats from_e8m0(Ints byte) {
    return (Floats)(byte == 0 ? Ints{} + (1 << 22) : byte << 23);
  }
};

// A scale or an offset: the product of up to two factors.
struct Product {
  int32_t count;
  Factor factors[2];

  int64_t bytes(int64_t inputs) const {
    return (count > 0 ? factors[0].bytes(inputs) : 0) + (count > 1 ? factors[1].bytes(inputs) : 0);
  }

  // Writes `unit` times the product for each group of a stretch of `inputs` inputs.
  void decode(const char* data, int64_t inputs, int group, float unit, TileSums* out) const {
    const char* starts[] = {data, data + factors[0].bytes(inputs)};
    int fine = count > 1 && !factors[1].divides && factors[1].span < factors[0].span;
    TileSums coarse[kMostGroups];
    int coarse_shift = std::countr_zero<uint32_t>(kStretch);
    if (count > 1) {
      const Factor& factor = factors[!fine];
      coarse_shift = factor.shift();
      factor.with_values(starts[!fine], [&](auto value) BATON_INLINE {
        for (int64_t i = 0, spans = factor.count(inputs); i < spans; ++i) {
          for (int v = 0; v < kTileVectors; ++v) {
            Floats each = value(i * kTileVectors + v);
            coarse[i][v] = factor.divides ? unit / each : unit * each;
          }
        }
      });
    } else {
      std::fill_n(coarse[0], kTileVectors, splat(unit));
    }
    int fine_shift = factors[fine].shift();
    factors[fine].with_values(starts[fine], [&](auto value) BATON_INLINE {
      for (int64_t input = 0; input < inputs; input += group, ++out) {
        unrolled<kTileVectors>([&](int v) BATON_INLINE {
          (*out)[v] =
              value((input >> fine_shift) * kTileVectors + v) * coarse[input >> coarse_shift][v];
        });
      }
    });
  }
};

// shared/ops/native/code_layout.py fills this in.
struct CodeLayout {
  int32_t bits, group;
  int32_t centre;   // Kernels see levels as unsigned bytes, which are too large by this much.
  int32_t divisor;  // of the levels in the table
  int32_t integer_scaling;  // code_scaling.h
  int32_t has_table, table[16];
  Product scale, offset;

  int64_t factor_bytes(int64_t inputs) const { return scale.bytes(inputs) + offset.bytes(inputs); }
  int64_t stretch_bytes(int64_t inputs) const {
    return factor_bytes(inputs) + inputs * bits * kTile / 8;
  }
};

// The scale and the offset of each group of one stretch of a tile.
struct StretchFactors {
  TileSums scales[kMostGroups], offsets[kMostGroups];

  // Returns the stretch's codes.
  const char* decode(const CodeLayout& layout, const char* data, int64_t inputs) {
    layout.scale.decode(data, inputs, layout.group, 1.f / layout.divisor, scales);
    data += layout.scale.bytes(inputs);
    if (layout.offset.count) layout.offset.decode(data, inputs, layout.group, 1.f, offsets);
    return data + layout.offset.bytes(inputs);
  }
};

}  // namespace baton
