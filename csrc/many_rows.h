// Multiplies several rows of input by one tile (tile.h), in register blocks.
#pragma once

#include "dot_shifted.h"
#include "epilogue.h"
#include "tile.h"

namespace baton {

// What to prefetch. `next` advances by `pace` for each prefetch, but the second of each two is
// `gap` past the first.
struct Ahead {
  const char* next;
  int64_t pace, gap = pace;
};

// Choices that change only the speed (shared/ops/native/tuning.py).
struct Ways {
  bool shifted;           // dot_shifted.h
  bool in_halves;         // Prefetch two halves of a stretch in turn, as lone_row.h explains.
  bool non_temporal;      // prefetch.h
  bool shared_stretches;  // ManyRows::share_stretches
};

template <class Dot>
class ManyRows {
  using Input = typename Dot::Input;
  using Weight = typename Dot::Weight;
  static constexpr int64_t kWordsAhead = 16, kStretchWords = 64;
  static constexpr int kBytes = Dot::kGroup * sizeof(Weight);  // of a word
  // A block as wide as a tile takes whole groups. Without spills it scales their sums at once.
  static constexpr bool kScalesInPass =
      std::is_same_v<Dot, DotInt8> && !DotInt8::kSaturates && kBlockVectors == kTileVectors;

 public:
  ManyRows(const Tile& tile, Ways ways) : tile_(tile), ways_(ways) {
    ways_.shifted &= kCanShift<Dot>;
  }

  // Calls `finish` for each block of rows. A `cold` tile has not been prefetched. `ahead` has
  // the next tile, and then any passenger's (matmul_pieces.h).
  void run(std::span<const InputRow> rows, bool cold, std::span<const Tile> ahead,
           const Epilogue& finish) {
    const Tile& next = ahead.front();
    thread_local Scratch<GroupSums<Dot>> scratch;
    sums_ = scratch.reserve(kFewBlocks * kBlockRows * tile_.groups);
    if (cold) tile_.prefetch_scales();
    for (const Tile& each : ahead) each.prefetch_scales();
    const int64_t blocks = ceil_div(rows.size(), kBlockRows);
    if (ways_.shared_stretches && blocks > 1 && blocks <= kFewBlocks)
      return share_stretches(rows, blocks, next, finish);

    // The only block of rows is bound by memory, and so is the first one of a cold tile. The others
    // each prefetch an equal share of the next tile, so that memory and arithmetic overlap.
    const int64_t streaming = cold || blocks == 1;
    deal_rows(rows.size(), blocks, [&](int b, int first, int count) {
      const auto block = rows.subspan(first, count);
      if (b == streaming) ahead_ = {next.data, ceil_div(pace(), blocks - streaming)};
      if (b == streaming && ahead.size() > 1) ahead_.gap = ahead[1].data - next.data;
      if (b >= streaming) finish.prefetch(first, count);
      b < streaming ? stream(block, blocks == 1) : reread(block);
      finish(first, count, results(block));
    });
  }

 private:
  // A few blocks are still bound by memory. They all pass over one stretch while it is in L1, and
  // meanwhile prefetch the next, so each weight comes into L1 only once.
  void share_stretches(std::span<const InputRow> rows, int64_t blocks, const Tile& next,
                       const Epilogue& finish) {
    GroupSums<Dot>* const all_sums = sums_;
    // A pass that scales its sums cannot stop within a group.
    const int64_t stretch = round_up(kStretchWords, kScalesInPass ? tile_.group_words : 1);
    for (int64_t begin = 0, words = tile_.words(); begin < words; begin += stretch) {
      const int64_t end = std::min(words, begin + stretch);
      ahead_ = {end < words ? tile_.data + end * kTile * kBytes : next.data,
                ceil_div(pace(), blocks)};
      deal_rows(rows.size(), blocks, [&](int, int first, int count) {
        const auto block = rows.subspan(first, count);
        sums_ = all_sums + first * tile_.groups, results_ = all_results_ + first;
        if (end == words) finish.prefetch(first, count);
        read_once(block, begin, end);
        if (end == words) finish(first, count, results(block));
      });
    }
  }

  // Those of the block of rows that has just been multiplied.
  BATON_INLINE const TileSums* results(std::span<const InputRow> rows) {
    if constexpr (!std::is_same_v<Dot, DotInt8>) {
      return sums_;
    } else {
      for (size_t r = 0; !kScalesInPass && r < rows.size(); ++r)
        add_groups(tile_, rows[r], sums_ + r * tile_.groups, results_[r]);
      return results_;
    }
  }

  // How far the passes of one block of rows advance in memory for each prefetch.
  int64_t pace() const { return kCacheLine * kBytes / 4 * kTile / tile_.width; }

  // Takes the tile in stretches that stay in L1 for all passes, and prefetches just ahead. The
  // block `is_only` if the piece has no other.
  void stream(std::span<const InputRow> rows, bool is_only) {
    constexpr int64_t kStride = kTile * kBytes;  // from word to word
    bool shifted = ways_.shifted && rows.size() > 1;
    int64_t vectors = shifted ? 1 : block_vectors(rows.size()), words = tile_.words();
    // A block that scales in its pass is as wide as a tile, so it never needs stretches.
    if (kScalesInPass || vectors >= tile_.vectors) {
      ahead_ = {tile_.data + kWordsAhead * kWordBytes * (kTile / tile_.width), pace()};
      return is_only ? read_once(rows, 0, words) : passes(rows, 0, words);
    }
    // Only passes that prefetch two lines at a time can take one from each half.
    bool in_pairs = shifted || (vectors > kLineVectors && tile_.vectors % vectors == 0);
    for (int64_t begin = 0; begin < words; begin += kStretchWords) {
      int64_t end = std::min(words, begin + kStretchWords);
      ahead_ = {tile_.data + (begin + std::min(kStretchWords, words)) * kStride, pace()};
      if (ways_.in_halves && in_pairs) ahead_.pace /= 2, ahead_.gap = (end - begin) * kStride / 2;
      passes(rows, begin, end);
    }
  }

  // Takes the tile whole, from L2.
  void reread(std::span<const InputRow> rows) {
    bool too_long = ways_.shifted && tile_.group_words > kMostShiftedWords;
    int64_t words = tile_.words(), stretch = too_long ? kStretchWords : words;
    for (int64_t begin = 0; begin < words; begin += stretch)
      passes(rows, begin, std::min(words, begin + stretch));
  }

  // `passes`, if what they prefetch comes into L1 only once.
  void read_once(std::span<const InputRow> rows, int64_t begin, int64_t end) {
    ways_.non_temporal ? passes<Hint::kNonTemporal>(rows, begin, end) : passes(rows, begin, end);
  }

  // Multiplies a block of rows by the words from `begin` up to `end`.
  template <Hint How = Hint::kKeep>
  void passes(std::span<const InputRow> rows, int64_t begin, int64_t end) {
    for_blocks(rows.size(), 0, tile_.vectors, [&]<int Rows, int Vectors>(int64_t v0) {
      if constexpr (kCanShift<Dot> && Rows > 1) {
        for (int v = 0; ways_.shifted && v < Vectors; ++v)
          pass<Rows, 1, true>(rows.data(), v0 + v, begin, end);
        if (ways_.shifted) return;
      }
      pass<Rows, Vectors, false, How>(rows.data(), v0, begin, end);
    });
  }

  // Computes one register block, for the outputs from vector `v0` on. It is not inlined, because it
  // would then run out of registers.
  template <int Rows, int Vectors, bool Shifted, Hint How = Hint::kKeep>
  BATON_NOINLINE void pass(const InputRow* rows, int64_t v0, int64_t begin, int64_t end) {
    const int64_t groups = tile_.groups, words = tile_.group_words;
    constexpr int kLines = ceil_div(Vectors, kLineVectors);
    const int64_t pace = ahead_.pace, gap = ahead_.gap;
    const char* ahead = ahead_.next - (Shifted ? 0 : begin * kLines * pace);
    const Weight* weights = tile_.template at<Dot>(v0, 0);
    GroupSums<Dot>* sums = sums_;
    TileSums* results = results_;
    if (kScalesInPass && begin == 0)
      unrolled<Rows>([&](int r) { std::fill_n(results[r] + v0, Vectors, Floats{}); });
    const Input* inputs[Rows];
    unrolled<Rows>([&](int r) { inputs[r] = static_cast<const Input*>(rows[r].values); });
    auto x = [&](int r, int64_t word) BATON_INLINE { return inputs[r] + word * Dot::kGroup; };
    auto w = [&](int v, int64_t word)
                 BATON_INLINE { return weights + (word * kTile + v * kLanes) * Dot::kGroup; };
    for (int64_t g = begin / words; g * words < end; ++g) {
      int64_t from = std::max(begin, g * words), to = std::min(end, (g + 1) * words);
      auto kept = [&](int r, int v) BATON_INLINE -> auto& { return sums[r * groups + g][v0 + v]; };
      auto start = [&](int r, int v) BATON_INLINE {
        return !kScalesInPass && begin > g * words ? kept(r, v) : first_sum<Dot>(rows[r], g);
      };
      if constexpr (Shifted) {
        multiply_shifted<Rows>(
            from, to, x, [&](int64_t word) BATON_INLINE { return w(0, word); },
            [&](bool second) BATON_INLINE {
              prefetch_line(second ? ahead + gap : ahead);
              if (second) ahead += 2 * pace;
            },
            [&](int r, Ints added) BATON_INLINE { kept(r, 0) = added + start(r, 0); });
      } else {
        Block<Dot, Rows, Vectors> block(start);
        block.template accumulate<How>(from, to, x, w, [&](int v, int64_t word) BATON_INLINE {
          int line = v / kLineVectors;
          return ahead + (word * kLines + (line & ~1)) * pace + (line & 1) * gap;
        });
        if constexpr (kScalesInPass) {
          add_to_results(block, rows, g, v0, results);
        } else {
          block.each([&](int r, int v, auto sum) { kept(r, v) = sum; });
        }
      }
    }
    ahead_.next = ahead + (Shifted ? 0 : end * kLines * pace);
  }

  template <int Rows, int Vectors>
  BATON_INLINE void add_to_results(Block<Dot, Rows, Vectors>& block, const InputRow* rows,
                                   int64_t g, int64_t v0, TileSums* results) const {
    Floats scales[Vectors];
    float input_scales[Rows];
    unrolled<Vectors>([&](int v) BATON_INLINE { scales[v] = tile_.scales_of(g, v0 + v); });
    unrolled<Rows>([&](int r) BATON_INLINE { input_scales[r] = rows[r].groups[g].scale; });
    block.each([&](int r, int v, Ints sum) BATON_INLINE {
      results[r][v0 + v] = add_group(sum, scales[v], input_scales[r], results[r][v0 + v]);
    });
  }

  const Tile tile_;
  Ways ways_;
  GroupSums<Dot>* sums_ = nullptr;  // [rows of a block, groups]
  Ahead ahead_ = {};
  TileSums all_results_[kFewBlocks * kBlockRows];
  TileSums* results_ = all_results_;  // of a block
};

}  // namespace baton
