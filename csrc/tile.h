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

struct Tile {
  const char* data;
  const float* scales;
  int64_t vectors;  // to compute: in int8 all of them, and otherwise those that hold outputs
  int64_t groups, group_words;  // Only int8 has more than one group.

  int64_t words() const { return groups * group_words; }

  template <class Dot>
  BATON_INLINE const typename Dot::Weight* at(int64_t vector, int64_t word) const {
    auto* weights = reinterpret_cast<const typename Dot::Weight*>(data);
    return weights + (word * kTile + vector * kLanes) * Dot::kGroup;
  }

  void prefetch_scales() const {
    for (int64_t i = 0; scales && i < groups * kTile; i += kCacheLine / 4)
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

// Adds up a row's sums for each group and calls take(the row's results). In int8 each group takes
// its own spills (dot_int8.h) as it goes, which is faster than a separate pass over the whole
// row's.
template <class Take>
BATON_INLINE inline void add_groups(const Tile&, const InputRow&, const TileSums* sums, Take take) {
  take(*sums);
}

template <class Take>
void add_groups(const Tile tile, const InputRow& row, const GroupSums<DotInt8>* sums, Take take) {
  using Dot = DotInt8;
  TileSums out = {};
  auto spill = row.spills.begin(), spills_end = row.spills.end();
  for (int64_t g = 0; g < tile.groups; ++g) {
    Block<Dot, 1, kTileVectors> block;
    block.each([&](int, int v, Ints& sum) { sum = sums[g][v]; });
    int64_t end = (g + 1) * tile.group_words;
    for (; Dot::kSaturates && spill < spills_end && spill->word < end; ++spill) {
      Ints x = Dot::input(spill->values, 0);
      const Dot::Weight* weights = tile.at<Dot>(0, spill->word);
      block.each([&](int, int v, Ints& sum) {
        sum = Dot::add(sum, Dot::weights(weights + v * kLanes * Dot::kGroup, 0), x);
      });
    }
    const float* scales = tile.scales + g * kTile;
    Floats scale = splat(row.groups[g].scale);
    block.each([&](int, int v, Ints sum) {
      Floats scaled = __builtin_convertvector(sum, Floats) * load(scales + v * kLanes);
      out[v] = mul_add(scaled, scale, out[v]);
    });
  }
  take(out);
}

}  // namespace baton
