// Multiplies a single row of input by a few tiles of codes (code_layout.h), which it reads in turn
// for the reason that lone_row.h gives.
//
// A turn is one packed word of every output, so the sums have to wait in memory between turns. With
// turns of a whole group they could stay in registers, but the processor would stop fetching the
// other tiles meanwhile, and nothing would be gained.
#pragma once

#include "code_scaling.h"

namespace baton {

// Prefetches vector v's share of a later turn, if a turn has `Bytes` bytes.
template <int Bytes>
BATON_INLINE inline void prefetch_turn(const void* turn, int v) {
  constexpr int kAhead = 512, kLines = Bytes / kCacheLine;
  for (int line = v * kLines / kTileVectors; line < (v + 1) * kLines / kTileVectors; ++line)
    __builtin_prefetch(static_cast<const char*>(turn) + kAhead + line * kCacheLine);
}

// Calls take(tile, vector, sum) with the sums of one group. `codes(tile)` gives the group's codes.
template <class Reader, class Input, class Codes, class Take>
BATON_INLINE inline void multiply_groups_in_turn(const Reader& reader, int centre,
                                                 const Input& input, int64_t tiles, Codes codes,
                                                 Take take) {
  using Dot = CodeDot<Reader::kFit>;
  constexpr int kWords = Reader::kBits == 8 ? 1 : 2, kTurns = Reader::kGroup / 4 / kWords;
  constexpr int kTurnBytes = Reader::kGroupBytes / kTurns;
  Ints sums[kMostStreams][kTileVectors], kept[kMostStreams][kTileVectors];
  unrolled<kTurns>([&](int turn) BATON_INLINE {
    decltype(Dot::input(input, 0)) x[kWords];
    unrolled<kWords>([&](int i) BATON_INLINE { x[i] = Dot::input(input, turn * kWords + i); });
    const Ints start = input.start + Ints{};
#pragma GCC unroll 1
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const char* own = codes(tile);
      unrolled<kTileVectors>([&](int v) BATON_INLINE {
        prefetch_turn<kTurnBytes>(own + turn * kTurnBytes, v);
        Ints sum = turn ? sums[tile][v] : start;
        unrolled<kWords>([&](int i) BATON_INLINE {
          Ints levels = reader.levels(own + v * sizeof(Ints), turn * kWords + i);
          sum = Dot::add(sum, Dot::weights(levels, centre), x[i]);
        });
        restart_or_join<Dot>(sum, kept[tile][v], input, (turn + 1) * kWords, kTurns * kWords);
        turn + 1 < kTurns ? void(sums[tile][v] = sum) : take(tile, v, sum);
      });
    }
  });
}

// Calls finish(i, results) with the results of each tiles[i].
template <class Scaling, class Reader, class Finish>
BATON_NOINLINE void multiply_lone_row(const Reader reader, const CodeLayout& layout,
                                      const typename Scaling::Input* row, int64_t inputs,
                                      std::span<const char* const> tiles, Finish finish) {
  const int64_t bytes = layout.stretch_bytes(kStretch), count = tiles.size();
  Scaling scalings[kMostStreams];
  TileSums out[kMostStreams] = {};
  Block<Scaling, 1, kTileVectors> totals[kMostStreams];
  for (int64_t stretch = 0; stretch * kStretch < inputs; ++stretch) {
    int64_t groups = std::min<int64_t>(kStretch, inputs - stretch * kStretch) / Reader::kGroup;
    const char* codes[kMostStreams];
    for (int64_t i = 0; i < count; ++i) {
      codes[i] = scalings[i].decode(layout, tiles[i] + stretch * bytes, groups);
      totals[i].each([&](int, int v, auto& sum) BATON_INLINE { sum = Scaling::first(out[i][v]); });
    }
    for (int64_t g = 0; g < groups; ++g) {
      multiply_groups_in_turn(
          reader, layout.centre, row[g], count,
          [&](int64_t i) BATON_INLINE { return codes[i] + g * Reader::kGroupBytes; },
          [&](int64_t i, int v, Ints sum)
              BATON_INLINE { scalings[i].add(totals[i].sums[0][v], v, g, row[g], sum); });
    }
    for (int64_t i = 0; i < count; ++i) scalings[i].finish(totals[i], 0, groups, &row, out + i);
    row += groups;
  }
  for (int64_t i = 0; i < count; ++i) finish(i, out[i]);
}

}  // namespace baton
