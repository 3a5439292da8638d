// Multiplies rows by a stack of packed matrices: a linear layer, or one GEMM for each expert. This
// file divides the work and applies the epilogue, whatever the matrices' encoding.
//
// Layout: weights are [matrices, tiles, a tile], and so is their bias. A gated tile holds 32 gate
// outputs, then their 32 up outputs.
#pragma once

#include <numeric>

#include "activation.h"
#include "dot.h"
#include "thread_pool.h"
#include "tile_size.h"

namespace baton {

constexpr int kSlabRows = 32 * kBlockRows;  // few enough to stay in L2 while the tiles pass by

// `matmul` in matmul.cpp says what they mean.
struct Operands {
  Tensor x, bias, choices, sources, residual, out;
  int64_t rows, matrices, tiles;
  int64_t streams;  // how many tiles a lone row reads in turn, up to kMostStreams
  bool gated;
  Activation activation;
  float scale;

  // A product is one part of one output row. Calls f(row, part, matrix) for each.
  template <class F>
  void each_product(F f) const {
    for (int32_t row = 0; row < rows; ++row)
      for (int32_t part = 0; part < out.parts; ++part)
        f(row, part, choices ? choices.at<int32_t>(row)[part] : part);
  }
};

// A Multiplier knows one encoding. `rows` converts the inputs, `tile` finds a tile, and
// `many_rows` and `lone_row` multiply them.
template <class Multiplier>
class Matmul : Operands {
  using Row = typename Multiplier::Row;
  using Tile = typename Multiplier::Tile;

  struct Place {
    int32_t row, part;
  };

  // A slab is a run of products that use the same matrix.
  struct Slab {
    int64_t matrix, first, count;
  };

  // One task: a slab times one tile. A slab of a single row takes every `stride`th tile instead, to
  // read several streams at once (lone_row.h). If that is one tile, many_rows.h reads it faster.
  struct Piece {
    const Slab* slab;
    int64_t tile, stride;
  };

 public:
  Matmul(const Operands& operands, const Multiplier& multiplier)
      : Operands(operands), multiplier_(multiplier) {}

  void run() {
    std::vector<bool> used(rows ? source_of(rows - 1) + 1 : 0);
    for (int64_t row = 0; row < rows; ++row) used[source_of(row)] = true;
    inputs_ = multiplier_.rows(x, used);
    sort_by_matrix();
    cut_pieces();
    parallel_for(pieces_.size(), [&](size_t i) {
      const Piece& piece = pieces_[i];
      if (piece.tile + piece.stride < tiles) return lone_row(piece);
      many_rows(piece, pieces_[std::min(i + 1, pieces_.size() - 1)]);
    });
  }

 private:
  int64_t source_of(int64_t row) const { return sources ? *sources.at<int32_t>(row) : row; }

  bool in_streams(const Slab& slab) const { return slab.count == 1 && streams > 1; }

  // Returns the most rows that a slab may have, when `used` matrices have `mean` rows each. With
  // few tiles for each thread, as in a router, thinner slabs may spare the busiest thread a tenth
  // of its work.
  int64_t most_slab_rows(int64_t used, int64_t mean) const {
    constexpr int64_t kReadRows = 2;  // Reading a tile takes about as long as multiplying two rows.
    auto busiest = [&](int64_t size) {
      int64_t slabs = ceil_div(mean, size);
      return ceil_div(used * tiles * slabs, threads_) * (ceil_div(mean, slabs) + kReadRows);
    };
    int64_t best = kSlabRows;
    if (used * tiles >= 10 * threads_) return best;
    for (int64_t slabs = 2; slabs <= std::min(mean, threads_); ++slabs) {
      int64_t size = ceil_div(mean, slabs);
      if (size < best && 10 * busiest(size) < 9 * busiest(best)) best = size;
    }
    return best;
  }

  // Groups the products by their matrix with a counting sort, and cuts the groups into slabs.
  void sort_by_matrix() {
    std::vector<int64_t> starts(matrices + 1);
    each_product([&](int32_t, int32_t, int32_t matrix) { ++starts[matrix + 1]; });
    int64_t used = std::count_if(starts.begin(), starts.end(), [](int64_t n) { return n > 0; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    int64_t most = used ? most_slab_rows(used, ceil_div(starts.back(), used)) : 0;
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      int64_t count = starts[matrix + 1] - starts[matrix];
      if (count == 0) continue;
      int64_t size = std::min(most, round_up(ceil_div(count, ceil_div(count, most)), kBlockRows));
      for (int64_t done = 0; done < count; done += size)
        slabs_.push_back({matrix, starts[matrix] + done, std::min(size, count - done)});
    }
    thread_local Scratch<Row> sorted_inputs;
    thread_local Scratch<Place> places;
    sorted_inputs_ = sorted_inputs.reserve(starts.back());
    places_ = places.reserve(starts.back());
    each_product([&](int32_t row, int32_t part, int32_t matrix) {
      int64_t i = x.parts == 1 ? source_of(row) : source_of(row) * x.parts + part;
      sorted_inputs_[starts[matrix]] = inputs_[i];
      places_[starts[matrix]++] = {row, part};
    });
  }

  // Returns how many tiles a lone row's piece takes: `streams`, or fewer if that spares the busiest
  // thread a tenth of its work.
  int64_t tiles_together() const {
    auto busiest = [&](int64_t n) {
      return ceil_div(slabs_.size() * ceil_div(tiles, n), threads_) * n;
    };
    int64_t best = streams;
    for (int64_t n = streams - 1; n > 0; --n)
      if (10 * busiest(n) < 9 * busiest(best)) best = n;
    return best;
  }

  void cut_pieces() {
    int64_t together = tiles_together();
    pieces_.reserve(slabs_.size() * tiles);
    for (const Slab& slab : slabs_) {
      int64_t count = in_streams(slab) ? ceil_div(tiles, together) : tiles;
      for (int64_t tile = 0; tile < count; ++tile) pieces_.push_back({&slab, tile, count});
    }
  }

  void lone_row(const Piece& piece) const {
    const Slab& slab = *piece.slab;
    Tile own[kMostStreams] = {};
    size_t count = 0;
    for (int64_t tile = piece.tile; tile < tiles; tile += piece.stride)
      own[count++] = multiplier_.tile(slab.matrix, tile);
    multiplier_.lone_row(sorted_inputs_[slab.first], {own, count},
                         [&](int64_t i, const TileSums& sums) {
                           finish(slab, 0, sums, piece.tile + i * piece.stride);
                         });
  }

  void many_rows(const Piece& piece, const Piece& next) const {
    const Slab& slab = *piece.slab;
    multiplier_.many_rows(
        std::span<const Row>(sorted_inputs_ + slab.first, slab.count),
        multiplier_.tile(slab.matrix, piece.tile), multiplier_.tile(next.slab->matrix, next.tile),
        [&](int64_t i, const TileSums& sums) { finish(slab, i, sums, piece.tile); });
  }

  // The epilogue of a slab's product number i, for one tile: the bias, and then the gate or else
  // the scale and the residual.
  void finish(const Slab& slab, int64_t i, const TileSums& products, int64_t tile) const {
    Place place = places_[slab.first + i];
    const float* biases = bias ? bias.at(slab.matrix, tile) : nullptr;
    auto sums = [&](int64_t v) {
      return biases ? products[v] + load(biases + v * kLanes) : products[v];
    };
    int64_t outputs = gated ? kTile / 2 : kTile, first = tile * outputs;
    int64_t vectors = ceil_div(std::min(outputs, out.width - first), kLanes);
    float* to = out.at(place.row, place.part) + first;
    if (gated) {
      for (int64_t v = 0; v < kTileVectors / 2 && v < vectors; ++v)
        store(to + v * kLanes, activate(activation, sums(v), sums(v + kTileVectors / 2)));
      return;
    }
    const float* base = residual ? residual.at(place.row, place.part) + first : nullptr;
    Floats factor = splat(scale);
    for (int64_t v = 0; v < kTileVectors && v < vectors; ++v) {
      Floats result = sums(v) * factor;
      store(to + v * kLanes, base ? result + load(base + v * kLanes) : result);
    }
  }

  const Multiplier multiplier_;
  const int64_t threads_ = allowed_threads();
  const Row* inputs_ = nullptr;
  Row* sorted_inputs_ = nullptr;
  Place* places_ = nullptr;
  std::vector<Slab> slabs_;
  std::vector<Piece> pieces_;
};

}  // namespace baton
