// Multiplies rows by a stack of packed matrices: a linear layer, or one GEMM for each expert. This
// file runs the pieces (matmul_pieces.h), whatever the matrices' encoding.
//
// Layout: weights are [matrices, tiles, a tile], and so is their bias. A gated tile holds 32 gate
// outputs, then their 32 up outputs.
#pragma once

#include <numeric>

#include "epilogue.h"
#include "matmul_pieces.h"
#include "thread_pool.h"

namespace baton {

// A Multiplier knows one encoding, and its own `abilities`. `rows` finishes a queue and converts
// the inputs, `tile` finds a tile, and `many_rows` and `lone_row` multiply them. `many_rows` may
// prefetch the tiles that come after its own.
template <class Multiplier>
class Matmul : Operands {
  using Row = typename Multiplier::Row;
  using Tile = typename Multiplier::Tile;

 public:
  Matmul(const Operands& operands, const Multiplier& multiplier)
      : Operands(operands),
        multiplier_(multiplier),
        starts_(count_by_matrix()),
        pieces_(starts_, outputs_, streams, Multiplier::abilities(gated), allowed_threads()) {}

  void run(const Row* inputs) {
    sort_by_matrix(inputs);
    parallel_for(pieces_.count(), [&](Item item) {
      Piece piece = pieces_[item];
      if (piece.output + piece.stride < outputs_) return lone_row(piece);
      many_rows(piece, item.begins_run, item.ends_run ? piece : pieces_[item + 1]);
    });
  }

 private:
  // Calls f(row, part, matrix) for each product.
  template <class F>
  void each_product(F f) const {
    for (int32_t row = 0; row < rows; ++row)
      for (int32_t part = 0; part < out.parts; ++part)
        f(row, part, choices ? choices.at<int32_t>(row)[part] : part);
  }

  // Returns where each matrix's products start once they are sorted, and then their end.
  std::vector<int64_t> count_by_matrix() const {
    std::vector<int64_t> starts(matrices + 1);
    each_product([&](int32_t, int32_t, int32_t matrix) { ++starts[matrix + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    return starts;
  }

  void sort_by_matrix(const Row* inputs) {
    thread_local Scratch<Row> sorted_inputs;
    thread_local Scratch<Place> places;
    sorted_inputs_ = sorted_inputs.reserve(starts_.back());
    places_ = places.reserve(starts_.back());
    each_product([&](int32_t row, int32_t part, int32_t matrix) {
      int64_t i = x.parts == 1 ? source_of(row) : source_of(row) * x.parts + part;
      sorted_inputs_[starts_[matrix]] = inputs[i];
      places_[starts_[matrix]++] = {out.offset(row, part), residual.offset(row, part)};
    });
  }

  Tile tile_at(const Slab& slab, int64_t output) const {
    return multiplier_.tile(slab.matrix, output, pieces_.width());
  }

  Epilogue epilogue(const Slab& slab, int64_t output) const {
    return {*this, places_ + slab.first, slab.matrix, output, pieces_.width()};
  }

  void lone_row(const Piece& piece) const {
    const Slab& slab = *piece.slab;
    Tile own[kMostStreams] = {};
    size_t count = 0;
    for (int64_t output = piece.output; output < outputs_; output += piece.stride)
      own[count++] = tile_at(slab, output);
    multiplier_.lone_row(sorted_inputs_[slab.first], {own, count},
                         [&](int64_t i, const TileSums& sums) {
                           epilogue(slab, piece.output + i * piece.stride)(0, 1, &sums);
                         });
  }

  // A piece may prefetch for its thread's `next`. The first piece of a run is `cold`.
  void many_rows(const Piece& piece, bool cold, const Piece& next) const {
    const Slab& slab = *piece.slab;
    Tile ahead[2] = {tile_at(*next.slab, next.output)};
    auto multiply = [&](const Slab& own, size_t tiles_ahead) {
      multiplier_.many_rows({sorted_inputs_ + own.first, size_t(own.count)},
                            tile_at(own, piece.output), cold, {ahead, tiles_ahead},
                            epilogue(own, piece.output));
    };
    if (!slab.passenger) return multiply(slab, 1);
    ahead[1] = tile_at(*slab.passenger, piece.output);
    multiply(slab, 2);
    multiply(*slab.passenger, 1);
  }

  const Multiplier multiplier_;
  const int64_t outputs_ = gated ? tiles * kTile : out.width;
  std::vector<int64_t> starts_;
  const Pieces pieces_;
  Row* sorted_inputs_ = nullptr;
  Place* places_ = nullptr;
};

// The inputs are converted in one loop with the `earlier` work, which may write them and the
// choices.
template <class Multiplier>
void multiply(RowQueue& earlier, const Operands& of, const Multiplier& multiplier) {
  if (of.sources) earlier.finish();  // They are read here, and number other rows than the step's.
  std::vector<bool> used(of.rows ? of.source_of(of.rows - 1) + 1 : 0);
  for (int64_t row = 0; row < of.rows; ++row) used[of.source_of(row)] = true;
  const auto* inputs = multiplier.rows(earlier, of.x, used);
  Matmul(of, multiplier).run(inputs);
}

}  // namespace baton
