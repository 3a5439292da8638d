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

// Turns a row's sums for each group of a tile into its results, which last until the next call.
template <class Dot>
struct GroupAdder {
  explicit GroupAdder(int64_t) {}
  const TileSums& operator()(const Tile&, const InputRow&, const TileSums* sums) { return *sums; }
};

template <>
class GroupAdder<DotInt8> {
  using Sums = GroupSums<DotInt8>;

 public:
  explicit GroupAdder(int64_t groups) {
    thread_local Scratch<Sums> scratch;
    spilled_ = scratch.reserve(groups + 1);
    std::fill_n(spilled_[0], kTileVectors, Ints{});
  }

  // It is not inlined, because it would then run out of registers.
  BATON_NOINLINE const TileSums& operator()(const Tile& tile, const InputRow& row,
                                            const Sums* sums) {
    if constexpr (DotInt8::kSaturates) multiply_spills(tile, row.spills);
    Block<DotF32, 1, kTileVectors> block;
    for (int64_t g = 0; g < tile.groups; ++g) {
      Floats scale = splat(row.groups[g].scale);
      block.each([&](int, int v, Floats& result) BATON_INLINE {
        Ints sum = sums[g][v];
        if constexpr (DotInt8::kSaturates) sum += spilled_[g + 1][v] - spilled_[g][v];
        Floats scaled = to_floats(sum) * load(tile.scales + g * kTile + v * kLanes);
        result = mul_add(scaled, scale, result);
      });
    }
    block.each([&](int, int v, Floats result) BATON_INLINE { results_[v] = result; });
    return results_;
  }

 private:
  // One loop takes the spills of all groups. A loop for each group would end at random, and the
  // mispredicted branches would take longer than the products.
  BATON_INLINE void multiply_spills(const Tile tile, std::span<const Spill> spills) {
    Sums* after = spilled_ + 1;
    Block<DotInt8, 1, kTileVectors> block;
    for (const Spill& spill : spills) {
      auto* weights = reinterpret_cast<const char*>(tile.at<DotInt8>(0, spill.word));
      Ints *totals = after[spill.group], x = spill.inputs();
      block.each([&](int, int v, Ints& sum) BATON_INLINE {
        sum = Spill::add(sum, load<Ints>(weights + v * sizeof(Ints)), x);
      });
      block.each([&](int, int v, Ints sum) BATON_INLINE { totals[v] = sum; });
    }
  }

  Sums* spilled_;  // For each group and for the end: the sums of all the spills before it.
  TileSums results_;
};

}  // namespace baton
