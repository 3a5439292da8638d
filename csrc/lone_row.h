// Multiplies a single row of input by a few tiles (tile.h). This is bound by memory bandwidth
// alone.
//
// Some cores read faster from several places in turn than from one, because the hardware prefetches
// for each stream. On Zen 3, four tiles in turn are up to a third faster than the one tile with
// prefetch instructions of many_rows.h, and on Zen 5 they are a third slower. On Zen 2, shorter
// turns with prefetch instructions gain up to a tenth more. The bits are the same, so
// shared/ops/native/tuning.py measures which to use.
#pragma once

#include "tile.h"

namespace baton {

// Calls finish(i, results) with the results of each tiles[i]. A turn is two words of a tile, or
// with ShortTurns one word, which also prefetches the next word but one.
template <class Dot, bool ShortTurns, class Finish>
void multiply_lone_row(const InputRow& row, std::span<const Tile> tiles, Finish finish) {
  using Weight = typename Dot::Weight;
#if defined(BATON_SDOT)
  constexpr int kTurnWords = ShortTurns && !std::is_same_v<Dot, DotInt8> ? 1 : 2;  // sdot.h
#else
  constexpr int kTurnWords = ShortTurns ? 1 : 2;
#endif
  const int64_t groups = tiles[0].groups, words = tiles[0].group_words;
  const auto* input = static_cast<const typename Dot::Input*>(row.values);
  thread_local Scratch<GroupSums<Dot>> scratch;
  GroupSums<Dot>* sums = scratch.reserve(tiles.size() * groups);
  for (const Tile& tile : tiles) tile.prefetch_scales();

  for (int64_t g = 0; g < groups; ++g) {
    for (size_t i = 0; i < tiles.size(); ++i)
      std::fill_n(sums[i * groups + g], kTileVectors, first_sum<Dot>(row, g));
    for (int64_t begin = g * words; begin < (g + 1) * words; begin += kTurnWords) {
      for (size_t i = 0; i < tiles.size(); ++i) {
        for_blocks<1>(1, 0, tiles[i].vectors, [&]<int, int Vectors>(int64_t v0) BATON_INLINE {
          auto* kept = sums[i * groups + g] + v0;
          const Weight* weights = tiles[i].template at<Dot>(v0, begin);
          Block<Dot, 1, Vectors> block([&](int, int v) { return kept[v]; });
          auto x = [&](int, int64_t word) { return input + (begin + word) * Dot::kGroup; };
          auto w = [&](int v, int64_t word) {
            return weights + (word * kTile + v * kLanes) * Dot::kGroup;
          };
          if constexpr (ShortTurns) {
            block.accumulate(0, kTurnWords, x, w, [&](int v, int64_t i) { return w(v, i + 2); });
          } else {
            block.accumulate(0, kTurnWords, x, w);
          }
          block.each([&](int, int v, auto sum) { kept[v] = sum; });
        });
      }
    }
  }
  TileSums room;
  for (size_t i = 0; i < tiles.size(); ++i)
    finish(i, add_groups(tiles[i], row, sums + i * groups, room));
}

}  // namespace baton
