// Multiplies several rows of input by one tile (tile.h), in register blocks.
#pragma once

#include "dot_shifted.h"
#include "tile.h"

namespace baton {

template <class Dot>
class ManyRows {
  using Input = typename Dot::Input;
  using Weight = typename Dot::Weight;
  static constexpr int kWordsAhead = 16, kStretchWords = 64;
  static constexpr int kBytes = Dot::kGroup * sizeof(Weight);  // of a word

 public:
  // dot_shifted.h explains `shifted`.
  ManyRows(const Tile& tile, bool shifted) : tile_(tile), shifted_(shifted && kCanShift<Dot>) {}

  // Calls finish(row, results) for each row.
  template <class Finish>
  void run(std::span<const InputRow> rows, const Tile& next, Finish finish) {
    thread_local Scratch<GroupSums<Dot>> scratch;
    sums_ = scratch.reserve(kBlockRows * tile_.groups);
    next.prefetch_scales();

    // A single block of rows is bound by memory. It takes the tile in stretches that stay in L1 for
    // all its passes, and prefetches just ahead of itself. With several blocks, each prefetches an
    // equal share of the next tile, so that memory and arithmetic overlap. They take the tile
    // whole, because keeping a stretch in L1 for all of them is no faster.
    int64_t row_blocks = ceil_div(rows.size(), kBlockRows), words = tile_.words();
    bool one_pass = block_vectors(rows.size()) >= tile_.vectors;
    int64_t stretch = row_blocks > 1 || one_pass ? words : kStretchWords;
    if (shifted_ && tile_.group_words > kMostShiftedWords) stretch = kStretchWords;
    int64_t distance = one_pass ? kWordsAhead * kWordBytes : stretch * kTile * kBytes;
    ahead_ = row_blocks > 1 ? next.data : tile_.data + distance;
    pace_ = ceil_div(kCacheLine * kBytes / 4, row_blocks);

    for (int64_t b = 0; b < row_blocks; ++b) {
      int64_t first = rows.size() * b / row_blocks;
      int64_t count = rows.size() * (b + 1) / row_blocks - first;
      for (int64_t begin = 0; begin < words; begin += stretch) {
        int64_t end = std::min(words, begin + stretch);
        for_blocks(count, 0, tile_.vectors, [&]<int Rows, int Vectors>(int64_t v0) {
          if constexpr (kCanShift<Dot> && Rows > 1) {
            for (int v = 0; shifted_ && v < Vectors; ++v)
              shifted_pass<Rows>(&rows[first], v0 + v, begin, end);
            if (shifted_) return;
          }
          pass<Rows, Vectors>(&rows[first], v0, begin, end);
        });
      }
      TileSums room;
      for (int64_t r = 0; r < count; ++r)
        finish(first + r, add_groups(tile_, rows[first + r], sums_ + r * tile_.groups, room));
    }
  }

 private:
  // Computes one register block, for the outputs from vector `v0` on and the words from `begin` up
  // to `end`. It is not inlined, because it would then run out of registers.
  template <int Rows, int Vectors>
  BATON_NOINLINE void pass(const InputRow* rows, int64_t v0, int64_t begin, int64_t end) {
    constexpr int kLines = ceil_div(Vectors, kLineVectors);
    const int64_t groups = tile_.groups, words = tile_.group_words, pace = pace_;
    const char* ahead = ahead_ - begin * kLines * pace;
    ahead_ = ahead + end * kLines * pace;
    const Weight* weights = tile_.template at<Dot>(v0, 0);
    GroupSums<Dot>* sums = sums_;
    const Input* inputs[Rows];
    unrolled<Rows>([&](int r) { inputs[r] = static_cast<const Input*>(rows[r].values); });
    for (int64_t g = begin / words; g * words < end; ++g) {
      Block<Dot, Rows, Vectors> block;
      block.each([&](int r, int v, auto& sum) {
        sum = begin > g * words ? sums[r * groups + g][v0 + v] : first_sum<Dot>(rows[r], g);
      });
      block.accumulate(
          std::max(begin, g * words), std::min(end, (g + 1) * words),
          [&](int r, int64_t word) { return inputs[r] + word * Dot::kGroup; },
          [&](int v, int64_t word) { return weights + (word * kTile + v * kLanes) * Dot::kGroup; },
          [&](int v, int64_t word) { return ahead + (word * kLines + v / kLineVectors) * pace; });
      block.each([&](int r, int v, auto sum) { sums[r * groups + g][v0 + v] = sum; });
    }
  }

  // The same with shifted sums, for vector v alone.
  template <int Rows>
  BATON_NOINLINE void shifted_pass(const InputRow* rows, int64_t v, int64_t begin, int64_t end) {
    const int64_t groups = tile_.groups, words = tile_.group_words, pace = pace_;
    const char* ahead = ahead_;
    const Weight* weights = tile_.template at<Dot>(v, 0);
    GroupSums<Dot>* sums = sums_;
    const Input* inputs[Rows];
    unrolled<Rows>([&](int r) { inputs[r] = static_cast<const Input*>(rows[r].values); });
    for (int64_t g = begin / words; g * words < end; ++g) {
      multiply_shifted<Rows>(
          std::max(begin, g * words), std::min(end, (g + 1) * words),
          [&](int r, int64_t word) BATON_INLINE { return inputs[r] + word * Dot::kGroup; },
          [&](int64_t word) BATON_INLINE { return weights + word * kWordBytes; },
          [&]() BATON_INLINE { __builtin_prefetch(ahead, 0, 2), ahead += pace; },
          [&](int r, Ints added) BATON_INLINE {
            Ints& sum = sums[r * groups + g][v];
            sum = added + (begin > g * words ? sum : first_sum<Dot>(rows[r], g));
          });
    }
    ahead_ = ahead;
  }

  const Tile tile_;
  const bool shifted_;
  GroupSums<Dot>* sums_ = nullptr;  // [rows of a block, groups]
  const char* ahead_ = nullptr;     // what to prefetch next
  int64_t pace_ = 0;                // bytes that `ahead_` advances per line of weights read
};

}  // namespace baton
