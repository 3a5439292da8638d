// The two ways in which the sums of a stretch's groups (code_dot.h) become results.
//
// A Scaling holds the decoded factors of one stretch of a tile. `round_inputs` converts one stretch
// of a row. `first` gives a total's initial value, from its output's result so far. `add` adds a
// group to a total, and `finish` turns the totals of a block, from vector `v0` on, into results. A
// group's sum is an exact integer and the order of the floats is fixed, so every instruction set
// gives the same bits.
#pragma once

#include "code_dot.h"
#include "quantize.h"

namespace baton {

// Returns two sums of magnitudes of 16 values, each in half of the lanes: that of each word's first
// pair, and that of its second. The magnitudes are folded in halves down to four.
BATON_INLINE inline Floats sums_of_eight(const float* values) {
  auto size = [&](int v) BATON_INLINE { return abs(load(values + v * kLanes)); };
  Floats folded;
  if constexpr (kLanes == 4) {
    folded = (size(0) + size(2)) + (size(1) + size(3));
  } else {
    folded = size(0) + (kLanes == 8 ? size(1) : swap_lanes<kLanes / 2>(size(0)));
    folded += swap_lanes<4 % kLanes>(folded);
  }
  return folded + swap_lanes<1>(folded);
}

// Returns the magnitudes for which the scale of some inputs must leave room (quantize.h). For
// Fits::kEight the inputs are a group of 32, and the room is for sums of 16 bits: two neighbours
// add up to at most 128, and eight magnitudes to 254, or 258 once they are rounded. Room for
// sixteen would be a tenth faster, but would triple the variance of the rounding.
template <Fits Fit>
constexpr auto room_to_fit = [](const float* values, int64_t count) BATON_INLINE {
  if constexpr (Fit != Fits::kEight) return Floats{};
  Floats eights = max(sums_of_eight(values), sums_of_eight(values + 16));
  return max(room_for_pairs(values, count), eights * 0.5f);
};

// Any layout. Each group of inputs has a scale of its own. An output takes one fused multiply-add
// for each group's sum, and then one for each group's offset.
template <int Group, Fits Fit>
class FloatScaling {
  using Dot = CodeDot<Fit>;

 public:
  struct Input : InputGroup<Group * Dot::kInputBytes> {
    float scale;
    float total;  // the scale times the sum of the values
  };
  using Sum = Floats;

  static void round_inputs(const float* from, int64_t groups, int centre, Input* to) {
    round_groups(
        from, groups, Group, 1, room_to_fit<Fit>, [&](int64_t g) { return to[g].values; },
        [&](int64_t g, GroupScale own) BATON_INLINE {
          to[g].scale = own.scale;
          to[g].total = own.scale * own.sum;
          Dot::prepare(to[g], own.sum, centre);
        });
  }

  // Returns the stretch's codes.
  const char* decode(const CodeLayout& layout, const char* data, int64_t groups) {
    const char* codes = factors_.decode(layout, data, groups * Group);
    has_offsets_ = layout.offset.count;
    // The sums are taken about the levels' centre, which the offsets make up for.
    Floats centre = splat(layout.centre);
    for (int64_t g = 0; has_offsets_ && layout.centre && g < groups; ++g) {
      auto &scales = factors_.scales[g], &offsets = factors_.offsets[g];
      for (int v = 0; v < kTileVectors; ++v) offsets[v] = mul_add(scales[v], centre, offsets[v]);
    }
    return codes;
  }

  BATON_INLINE static Sum first(Floats result) { return result; }

  BATON_INLINE void add(Sum& total, int64_t v, int64_t g, const Input& input, Ints sum) const {
    Floats scale = factors_.scales[g][v] * splat(input.scale);
    total = mul_add(to_floats(Dot::total(sum)), scale, total);
  }

  template <int Rows, int Vectors>
  BATON_INLINE void finish(Block<FloatScaling, Rows, Vectors>& totals, int64_t v0, int64_t groups,
                           const Input* const* inputs, TileSums* out) const {
    for (int64_t g = 0; has_offsets_ && g < groups; ++g) {
      totals.each([&](int r, int v, Floats& sum) BATON_INLINE {
        sum = mul_add(factors_.offsets[g][v0 + v], splat(inputs[r][g].total), sum);
      });
    }
    totals.each([&](int r, int v, Floats sum) BATON_INLINE { out[r][v0 + v] = sum; });
  }

 private:
  StretchFactors factors_;
  bool has_offsets_;
};

// Layouts whose scale and offset are each a float for the stretch times a byte for the group. A
// stretch of inputs has one scale, so its sums stay integers until it ends.
template <int Group, Fits Fit>
class IntegerScaling {
  static constexpr int kGroups = kStretch / Group;
  using Dot = CodeDot<Fit>;
  using TileInts = Ints[kTileVectors];

 public:
  struct Input : InputGroup<Group * Dot::kInputBytes> {
    float scale;
    int16_t sums[2];  // In an even group: the sum of its values, and that of the next group's.
  };
  using Sum = Ints;

  static void round_inputs(const float* from, int64_t groups, int centre, Input* to) {
    int8_t values[kGroups][Group];
    float scale;
    round_groups(
        from, 1, groups * Group, 1, room_to_fit<Fit>, [&](int64_t) { return values[0]; },
        [&](int64_t, GroupScale own) { scale = own.scale; });
    for (int64_t g = 0; g < groups; ++g) {
      int16_t sum = 0;
      for (int8_t value : values[g]) sum += value;
      std::memcpy(to[g].values, values[g], Group);
      to[g].scale = scale;
      Dot::prepare(to[g], sum, centre);
      to[g].sums[1] = 0;
      to[g & ~1].sums[g & 1] = sum;
    }
  }

  const char* decode(const CodeLayout& layout, const char* data, int64_t groups) {
    data = decode_product(layout.scale, data, groups, scale_unit_, [&](int64_t g, auto byte) {
      unrolled<kTileVectors>([&](int v)
                                 BATON_INLINE { scales_[g][v] = Dot::multiplier(byte(g, v)); });
    });
    has_offsets_ = layout.offset.count;
    if (!has_offsets_) return data;
    return decode_product(layout.offset, data, groups, offset_unit_, [&](int64_t g, auto byte) {
      if (g & 1) return;
      int64_t next = std::min(g + 1, groups - 1);
      unrolled<kTileVectors>(
          [&](int v) BATON_INLINE { offsets_[g / 2][v] = pair(byte(g, v), byte(next, v)); });
    });
  }

  BATON_INLINE static Sum first(Floats) { return Ints{}; }

  BATON_INLINE void add(Sum& total, int64_t v, int64_t g, const Input&, Ints sum) const {
    total += Dot::times(sum, scales_[g][v]);
  }

  template <int Rows, int Vectors>
  BATON_INLINE void finish(const Block<IntegerScaling, Rows, Vectors>& totals, int64_t v0,
                           int64_t groups, const Input* const* inputs, TileSums* out) const {
    auto scaled = [&](int r, int v)
                      BATON_INLINE { return to_floats(totals.sums[r][v]) * scale_unit_[v0 + v]; };
    auto add_to_result = [&](int r, int v, Floats sum) BATON_INLINE {
      out[r][v0 + v] = mul_add(sum, splat(inputs[r]->scale), out[r][v0 + v]);
    };
    Block<IntegerScaling, Rows, Vectors> offsets;
    if (!has_offsets_)
      return offsets.each([&](int r, int v, Ints)
                              BATON_INLINE { add_to_result(r, v, scaled(r, v)); });
#pragma GCC unroll 1
    for (int64_t g = 0; g < groups; g += 2) {
      offsets.each([&](int r, int v, Ints& sum) BATON_INLINE {
        sum = add_pairs(sum, offsets_[g / 2][v0 + v], load<int32_t>(inputs[r][g].sums) + Ints{});
      });
    }
    offsets.each([&](int r, int v, Ints sum) BATON_INLINE {
      add_to_result(r, v, mul_add(to_floats(sum), offset_unit_[v0 + v], scaled(r, v)));
    });
  }

 private:
  // Writes the floats to `unit`, and calls f(g, byte) for each group, where byte(g, v) is a vector
  // of a group's bytes. Returns the end of the product.
  template <class F>
  BATON_INLINE static const char* decode_product(const Product& product, const char* data,
                                                 int64_t groups, TileSums& unit, F f) {
    product.factors[0].with_values(data, [&](auto value) BATON_INLINE {
      unrolled<kTileVectors>([&](int v) BATON_INLINE { unit[v] = value(v); });
    });
    data += product.factors[0].bytes(kStretch);
    auto each_group = [&](auto read) BATON_INLINE {
      auto byte = [&](int64_t g, int v)
                      BATON_INLINE { return read(data + g * kTile + v * kLanes); };
      for (int64_t g = 0; g < groups; ++g) f(g, byte);
    };
    if (product.factors[1].type == FactorType::kInt8) {
      each_group([](const char* from) BATON_INLINE { return load_bytes(from); });
    } else {
      each_group([](const char* from) BATON_INLINE { return load_unsigned_bytes(from); });
    }
    return data + groups * kTile;
  }

  TileSums scale_unit_, offset_unit_;
  TileInts scales_[kGroups], offsets_[kGroups / 2];
  bool has_offsets_;
};

}  // namespace baton
