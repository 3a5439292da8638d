// Multiplies rows by a stack of packed matrices: a linear layer, or one GEMM for each expert.
//
// Layout: weights are [matrices, tiles, a tile], and so are their scales and bias. tile.h has a
// tile's layout and its order of summation. A gated tile holds 32 gate outputs, then their 32 up
// outputs.
#include <numeric>

#include "kernel.h"
#include "lone_row.h"
#include "many_rows.h"
#include "thread_pool.h"

namespace baton {
namespace {

constexpr int kSlabRows = 32 * kBlockRows;  // few enough to stay in L2 while the tiles pass by

struct Operands {
  Tensor x, weights, scales, bias, choices, sources;
  int64_t rows, group;
  bool rotated, gated;
  float scale;
  Tensor residual, out;

  // A product is one part of one output row. Calls f(row, part, matrix) for each.
  template <class F>
  void each_product(F f) const {
    for (int32_t row = 0; row < rows; ++row)
      for (int32_t part = 0; part < out.parts; ++part)
        f(row, part, choices ? choices.at<int32_t>(row)[part] : part);
  }
};

template <class Dot>
class Matmul : Operands {
  static constexpr bool kQuantized = std::is_same_v<Dot, DotInt8>;

  struct Place {
    int32_t row, part;
  };

  // A slab is a run of products that use the same matrix.
  struct Slab {
    int64_t matrix, first, count;
  };

  // One task: a slab times one tile. A slab of a single row takes every `stride`th tile instead, to
  // read several streams at once (lone_row.h).
  struct Piece {
    const Slab* slab;
    int64_t tile, stride;
  };

 public:
  explicit Matmul(const Operands& operands) : Operands(operands) {}

  void run() {
    std::vector<bool> used(rows ? source_of(rows - 1) + 1 : 0);
    for (int64_t row = 0; row < rows; ++row) used[source_of(row)] = true;
    inputs_ = input_rows<Dot>(x, used, group, rotated);
    sort_by_matrix();
    cut_pieces();
    parallel_for(pieces_.size(), [&](size_t i) {
      if (pieces_[i].slab->count == 1) return lone_row(pieces_[i]);
      many_rows(pieces_[i], pieces_[std::min(i + 1, pieces_.size() - 1)]);
    });
  }

 private:
  int64_t source_of(int64_t row) const { return sources ? *sources.at<int32_t>(row) : row; }

  // Groups the products by their matrix with a counting sort, and cuts the groups into slabs.
  void sort_by_matrix() {
    std::vector<int64_t> starts(weights.rows + 1);
    each_product([&](int32_t, int32_t, int32_t matrix) { ++starts[matrix + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t matrix = 0; matrix < weights.rows; ++matrix) {
      int64_t count = starts[matrix + 1] - starts[matrix];
      if (count == 0) continue;
      int64_t size = round_up(ceil_div(count, ceil_div(count, kSlabRows)), kBlockRows);
      for (int64_t done = 0; done < count; done += size)
        slabs_.push_back({matrix, starts[matrix] + done, std::min(size, count - done)});
    }
    thread_local Scratch<InputRow> sorted_inputs;
    thread_local Scratch<Place> places;
    sorted_inputs_ = sorted_inputs.reserve(starts.back());
    places_ = places.reserve(starts.back());
    each_product([&](int32_t row, int32_t part, int32_t matrix) {
      int64_t i = x.parts == 1 ? source_of(row) : source_of(row) * x.parts + part;
      sorted_inputs_[starts[matrix]] = inputs_[i];
      places_[starts[matrix]++] = {row, part};
    });
  }

  void cut_pieces() {
    int64_t tiles = weights.parts;
    int64_t streams = task_size(slabs_.size() * tiles, kStreams);
    pieces_.reserve(slabs_.size() * tiles);
    for (const Slab& slab : slabs_) {
      int64_t count = slab.count == 1 ? ceil_div(tiles, streams) : tiles;
      for (int64_t tile = 0; tile < count; ++tile) pieces_.push_back({&slab, tile, count});
    }
  }

  void lone_row(const Piece& piece) const {
    const Slab& slab = *piece.slab;
    Tile tiles[kStreams] = {};
    size_t count = 0;
    for (int64_t tile = piece.tile; tile < weights.parts; tile += piece.stride)
      tiles[count++] = tile_of(slab, tile);
    multiply_lone_row<Dot>(sorted_inputs_[slab.first], {tiles, count},
                           [&](int64_t i, const TileSums& sums) {
                             finish(places_[slab.first], sums, piece.tile + i * piece.stride);
                           });
  }

  void many_rows(const Piece& piece, const Piece& next) const {
    const Slab& slab = *piece.slab;
    std::span<const InputRow> inputs(sorted_inputs_ + slab.first, slab.count);
    ManyRows<Dot>(tile_of(slab, piece.tile))
        .run(inputs, tile_of(*next.slab, next.tile), [&](int64_t i, const TileSums& sums) {
          finish(places_[slab.first + i], sums, piece.tile);
        });
  }

  Tile tile_of(const Slab& slab, int64_t number) const {
    int64_t outputs =
        gated || kQuantized ? kTile : std::min<int64_t>(kTile, out.width - number * kTile);
    return {reinterpret_cast<const char*>(weights.at<typename Dot::Weight>(slab.matrix, number)),
            scales.at(slab.matrix, number),
            bias.at(slab.matrix, number),
            ceil_div(outputs, kLanes),
            x.width / group,
            group / Dot::kGroup};
  }

  // Stores one tile's results, after the gate, or else after the scale and the residual.
  void finish(Place place, const TileSums& sums, int64_t tile) const {
    int64_t outputs = gated ? kTile / 2 : kTile, first = tile * outputs;
    int64_t vectors = ceil_div(std::min(outputs, out.width - first), kLanes);
    float* to = out.at(place.row, place.part) + first;
    if (gated) {
      for (int64_t v = 0; v < kTileVectors / 2 && v < vectors; ++v)
        store(to + v * kLanes, sums[v] * sigmoid(sums[v]) * sums[v + kTileVectors / 2]);
      return;
    }
    const float* base = residual ? residual.at(place.row, place.part) + first : nullptr;
    Floats factor = splat(scale);
    for (int64_t v = 0; v < kTileVectors && v < vectors; ++v) {
      Floats result = sums[v] * factor;
      store(to + v * kLanes, base ? result + load(base + v * kLanes) : result);
    }
  }

  const InputRow* inputs_ = nullptr;
  InputRow* sorted_inputs_ = nullptr;
  Place* places_ = nullptr;
  std::vector<Slab> slabs_;
  std::vector<Piece> pieces_;
};

// out[row, part] = residual + scale * (weights[m] @ x[row, part]), where m is choices[row, part],
// or the part itself without choices. An x with one part serves every part. Gated weights give
// silu(gate) * up instead. With `sources`, which ascend, a row takes x[sources[row]]. Rows of `out`
// have room for a whole number of vectors.
void matmul(Step& step, Tensor x, Tensor weights, Tensor scales, Tensor bias, Tensor choices,
            Tensor sources, int64_t group, bool rotated, bool gated, float scale, Tensor residual,
            Tensor out) {
  Operands operands{x,     weights, scales, bias,  choices,  sources, step.rows,
                    group, rotated, gated,  scale, residual, out};
  switch (weights.type) {
    case Type::kFloat32:
      return Matmul<DotF32>(operands).run();
    case Type::kBf16:
      return Matmul<DotBf16>(operands).run();
    case Type::kUint8:
      return Matmul<DotInt8>(operands).run();
    default:
      throw std::invalid_argument("matmul: unknown type of weights");
  }
}
BATON_KERNEL(matmul);

}  // namespace
}  // namespace baton
