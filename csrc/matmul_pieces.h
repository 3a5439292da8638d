// Cuts a product with a stack of packed matrices (matmul.h) into pieces for the threads. No cut
// divides a sum.
#pragma once

#include <span>
#include <vector>

#include "dot.h"
#include "tile_size.h"

namespace baton {

// A run of products that use the same matrix, in the list of all products sorted by matrix.
struct Slab {
  int64_t matrix, first, count;
  int64_t first_piece, pieces;
  // A slab of many rows leaves memory idle, and one of few rows waits for it. So the pieces of the
  // first may prefetch and compute those of the second, which then has none of its own.
  const Slab* passenger = nullptr;
  bool is_passenger = false;
};

// One task: a slab times the tile, or the strip of one, that begins at `output`. A slab of a single
// row also takes each `stride`th output after that, to read several streams at once (lone_row.h).
struct Piece {
  const Slab* slab;
  int64_t output, stride;
};

// What a multiplier (matmul.h) can do.
struct Abilities {
  bool take_strips = false;  // in place of tiles
  bool skip_unused = false;  // outputs, in a matrix's last tile
  bool carry = false;        // a passenger
};

class Pieces {
 public:
  // The products of matrix m are those from starts[m] up to starts[m + 1]. A matrix has `outputs`
  // outputs, and a lone row reads up to `streams` tiles in turn.
  Pieces(std::span<const int64_t> starts, int64_t outputs, int64_t streams, Abilities can,
         int64_t threads)
      : outputs_(outputs), threads_(threads), skips_unused_(can.skip_unused) {
    int64_t used = 0;
    for (size_t m = 1; m < starts.size(); ++m) used += starts[m] > starts[m - 1];
    if (used == 0) return;
    const bool has_many_tiles = used * outputs >= 10 * threads * kTile;
    if (!has_many_tiles) cut_ = best_cut(used, ceil_div(starts.back(), used), can.take_strips);
    slabs_.reserve(used);
    for (int64_t m = 0; m + 1 < std::ssize(starts); ++m) add_slabs(m, starts[m], starts[m + 1]);
    if (can.carry && has_many_tiles) seat_passengers();
    int64_t columns = ceil_div(outputs, width()), together = tiles_together(streams);
    for (Slab& slab : slabs_) {
      slab.pieces = slab.is_passenger ? 0 : slab.count == 1 ? ceil_div(columns, together) : columns;
      slab.first_piece = std::exchange(count_, count_ + slab.pieces);
    }
  }

  int64_t count() const { return count_; }
  int64_t width() const { return cut_.width; }  // kTile or kStripOutputs

  Piece operator[](int64_t i) const {
    const Slab& slab = std::ranges::upper_bound(slabs_, i, {}, &Slab::first_piece)[-1];
    return {&slab, (i - slab.first_piece) * width(), slab.pieces * width()};
  }

 private:
  struct Cut {
    int64_t rows = 32 * kBlockRows;  // few enough to stay in L2 while the tiles pass by
    int64_t width = kTile;
  };

  // About how long a piece takes, if multiplying one row by a strip takes 1. Reading a tile
  // takes 8. Reading a strip takes half of that, because processors also fetch the neighbouring
  // cache lines. A strip that is narrower than a register block multiplies at half the speed.
  int64_t cost(int64_t rows, int64_t width) const {
    const int64_t computed = skips_unused_ ? std::min(outputs_, width) : width;
    if (width == kTile) return ceil_div(computed, kStripOutputs) * rows + 8;
    return (kLineVectors < kBlockVectors ? 2 : 1) * rows + 4;
  }

  // `used` matrices have `mean` rows each. With few tiles for each thread, as in a router, strips
  // or thinner slabs may spare the busiest thread a tenth of its work.
  Cut best_cut(int64_t used, int64_t mean, bool allows_strips) const {
    auto busiest = [&](Cut cut) {
      int64_t slabs = ceil_div(mean, cut.rows), pieces = slabs * ceil_div(outputs_, cut.width);
      return ceil_div(used * pieces, threads_) * cost(ceil_div(mean, slabs), cut.width);
    };
    Cut best;
    int64_t least = busiest(best);
    auto consider = [&](Cut cut) {
      if (int64_t own = busiest(cut); 10 * own < 9 * least) best = cut, least = own;
    };
    // Each round has the fewest slabs that are thinner than those of the round before.
    for (int64_t slabs = 1; slabs <= threads_;) {
      const int64_t rows = std::min(Cut{}.rows, ceil_div(mean, slabs));
      const int64_t most = slabs == 1 ? Cut{}.rows : rows;  // Some matrices exceed the mean.
      consider({most, kTile});
      if (allows_strips) consider({most, kStripOutputs});
      if (rows == 1) break;
      slabs = ceil_div(mean, rows - 1);
    }
    return best;
  }

  void add_slabs(int64_t matrix, int64_t first, int64_t end) {
    if (first == end) return;
    int64_t even = ceil_div(end - first, ceil_div(end - first, cut_.rows));
    int64_t size = std::min(cut_.rows, round_up(even, kBlockRows));
    for (; first < end; first += size)
      slabs_.push_back({matrix, first, std::min(size, end - first)});
  }

  void seat_passengers() {
    auto light = slabs_.begin();
    for (Slab& slab : slabs_) {
      if (slab.count <= kFewBlocks * kBlockRows) continue;
      light = std::find_if(light, slabs_.end(), [](Slab& s) { return s.count <= kBlockRows; });
      if (light == slabs_.end()) return;
      light->is_passenger = true, slab.passenger = &*light++;
    }
  }

  // Returns how many tiles a lone row's piece takes: `streams`, or fewer if that spares the busiest
  // thread a tenth of its work.
  int64_t tiles_together(int64_t streams) const {
    auto busiest = [&](int64_t n) {
      return ceil_div(slabs_.size() * ceil_div(outputs_, n * kTile), threads_) * n;
    };
    int64_t best = width() == kTile ? streams : 1;
    for (int64_t n = best - 1; n > 0; --n)
      if (10 * busiest(n) < 9 * busiest(best)) best = n;
    return best;
  }

  const int64_t outputs_, threads_;
  const bool skips_unused_;
  Cut cut_;
  std::vector<Slab> slabs_;
  int64_t count_ = 0;
};

}  // namespace baton
