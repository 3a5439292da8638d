// A tile is 64 outputs of a packed matrix. This file also turns a row's sums over a tile into the
// row's results.
//
// Layout: a tile is [words, 64 outputs, kGroup], one contiguous stream (dot.h says what a word is).
// In int8 it has a scale for each group (quantize.h) and output, [groups, 64].
//
// Order of summation: that of dot.h. In int8 a group's sum is exact, and groups add in fp32 in
// ascending order.
#pragma once

#include "input_rows.h"
#include "tile_size.h"

namespace baton {

// A tile, or a strip of one, whose outputs are then numbered from the strip's first.
struct Tile {
  const char* data;
  const float* scales;
  int64_t width;    // kTile or kStripOutputs
  int64_t vectors;  // to compute: in int8 all of them, and otherwise those that hold outputs
  int64_t groups, group_words;  // Only int8 has more than one group.

  int64_t words() const { return groups * group_words; }

  template <class Dot>
  BATON_INLINE const typename Dot::Weight* at(int64_t vector, int64_t word) const {
    auto* weights = reinterpret_cast<const typename Dot::Weight*>(data);
    return weights + (word * kTile + vector * kLanes) * Dot::kGroup;
  }

  BATON_INLINE Floats scales_of(int64_t group, int64_t vector) const {
    return load(scales + group * kTile + vector * kLanes);
  }

  void prefetch_scales() const {
    for (int64_t i = 0; scales && i < groups * kTile; i += kTile * kStripOutputs / width)
      __builtin_prefetch(scales + i);
  }
};

template <class Dot>
using GroupSums = typename Dot::Sum[kTileVectors];

// Returns a sum's initial value: zero, or in int8 minus the excess that the weights' offset of 128
// will add.
template <class Dot>
BATON_INLINE inline typename Dot::Sum first_sum(const InputRow& row, int64_t group) {
  if constexpr (std::is_same_v<Dot, DotInt8>) return Ints{} - Dot::kExcess * row.groups[group].sum;
  return typename Dot::Sum{};
}

// Adds a row's spills (dot_int8.h) to its sums. Taking them group by group is as fast as one loop
// with running totals, and faster than one that adds each spill in memory.
template <int Vectors>
BATON_INLINE inline void add_spills(const Tile tile, std::span<const Spill> spills,
                                    GroupSums<DotInt8>* sums) {
  auto spill = spills.begin();
  for (int64_t g = 0; g < tile.groups; ++g) {
    Block<DotInt8, 1, Vectors> block([&](int, int v) BATON_INLINE { return sums[g][v]; });
    for (; spill < spills.end() && spill->word < (g + 1) * tile.group_words; ++spill) {
      const uint8_t* weights = tile.at<DotInt8>(0, spill->word);
      block.each([&](int, int v, Ints& sum) BATON_INLINE {
        sum = spill->add_to(sum, load<Ints>(weights + v * sizeof(Ints)));
      });
    }
    block.each([&](int, int v, Ints sum) BATON_INLINE { sums[g][v] = sum; });
  }
}

BATON_INLINE inline Floats add_group(Ints sum, Floats scales, float input_scale, Floats result) {
  return mul_add(to_floats(sum) * scales, splat(input_scale), result);
}

// It is not inlined, and its spills have a pass of their own, so that it has enough registers.
template <int Vectors>
BATON_NOINLINE void add_int8_groups(const Tile& tile, const InputRow& row, GroupSums<DotInt8>* sums,
                                    TileSums& out) {
  if constexpr (DotInt8::kSaturates) add_spills<Vectors>(tile, row.spills, sums);
  Block<DotF32, 1, Vectors> block;
  for (int64_t g = 0; g < tile.groups; ++g) {
    float scale = row.groups[g].scale;
    block.each([&](int, int v, Floats& result) BATON_INLINE {
      result = add_group(sums[g][v], tile.scales_of(g, v), scale, result);
    });
  }
  block.each([&](int, int v, Floats result) BATON_INLINE { out[v] = result; });
}

// Adds up a row's sums for each group and returns the row's results, for which `out` is room.
BATON_INLINE inline const TileSums& add_groups(const Tile&, const InputRow&, const TileSums* sums,
                                               TileSums&) {
  return *sums;
}

BATON_INLINE inline const TileSums& add_groups(const Tile& tile, const InputRow& row,
                                               GroupSums<DotInt8>* sums, TileSums& out) {
  tile.width == kTile ? add_int8_groups<kTileVectors>(tile, row, sums, out)
                      : add_int8_groups<kLineVectors>(tile, row, sums, out);
  return out;
}

}  // namespace baton
