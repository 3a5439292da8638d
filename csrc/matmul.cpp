// Rows times a stack of packed matrices: a linear layer, or one GEMM for each expert.
//
// Layout: weights are [matrices, tiles, words, 64 outputs, kGroup], so a tile is one contiguous
// stream (dot.h says what a word is). A gated tile holds 32 gate outputs, then their 32 up outputs.
// int8 weights have a scale for each output and group (quantize.h), [matrices, tiles, groups, 64],
// and may have a bias, [matrices, tiles, 64].
//
// Order of summation: that of dot.h. In int8 a group's sum is exact, and groups add in fp32 in
// ascending order.
#include <numeric>

#include "dot.h"
#include "kernel.h"
#include "quantize.h"
#include "thread_pool.h"

namespace baton {
namespace {

constexpr int kTile = 64;
constexpr int kTileVectors = kTile / kLanes;
constexpr int kWordBytes = kTile * 4;  // one word of every output of a tile
constexpr int kStreamAhead = 16 * kWordBytes;
constexpr int kSlabRows = 32 * kBlockRows;  // few enough to stay in L2 while the tiles pass by

struct Operands {
  Tensor x, weights, scales, bias, choices, sources;
  int64_t group;
  bool rotated, gated;
  float scale;
  Tensor residual, out;
};

template <class Dot>
class Matmul : Operands {
  using Input = typename Dot::Input;
  using Weight = typename Dot::Weight;
  static constexpr bool kQuantized = std::is_same_v<Dot, DotInt8>;

  // One part of one output row, with the input that it is computed from.
  struct Product {
    const Input* input;
    const GroupScale* input_scales;
    int32_t row, part;
  };

  // Consecutive products that use the same matrix.
  struct Slab {
    int64_t matrix, first, count;
  };

  struct Tile {
    const Weight* data;
    const float *scales, *bias;
    int64_t number;
  };

  using Sums = Floats[kTileVectors];

 public:
  Matmul(const Operands& operands, int64_t rows)
      : Operands(operands), rows_(rows), groups_(x.width / group) {}

  void run() {
    convert_inputs();
    sort_by_matrix();
    int64_t items = slabs_.size() * weights.parts;
    parallel_for(items, [&](int64_t item) {
      multiply_tile(slabs_[item / weights.parts], tile_of(item),
                    tile_of(std::min(item + 1, items - 1)));
    });
  }

 private:
  int64_t source_of(int64_t row) const { return sources ? *sources.at<int32_t>(row) : row; }

  void convert_inputs() {
    thread_local Scratch<Input> inputs;
    thread_local Scratch<GroupScale> input_scales;
    input_stride_ = x.width + kCacheLine / sizeof(Input);  // Rows must not share a cache set.
    std::vector<bool> used(rows_ ? source_of(rows_ - 1) + 1 : 0);
    for (int64_t row = 0; row < rows_; ++row) used[source_of(row)] = true;
    inputs_ = inputs.reserve(used.size() * x.parts * input_stride_);
    input_scales_ = input_scales.reserve(used.size() * x.parts * groups_);
    parallel_rows(used.size() * x.parts, x.width, [&](int64_t i) {
      if (!used[i / x.parts]) return;
      const float* from = x.at(i / x.parts, i % x.parts);
      Input* to = inputs_ + i * input_stride_;
      if constexpr (kQuantized) {
        quantize_row(from, x.width, group, rotated, to, input_scales_ + i * groups_);
      } else {
        for (int64_t k = 0; k < x.width; k += kLanes) Dot::store_input(to + k, load(from + k));
      }
    });
  }

  template <class F>
  void each_product(F f) const {
    for (int32_t row = 0; row < rows_; ++row)
      for (int32_t part = 0; part < out.parts; ++part)
        f(row, part, choices ? choices.at<int32_t>(row)[part] : part);
  }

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
    thread_local Scratch<Product> products;
    products_ = products.reserve(starts.back());
    each_product([&](int32_t row, int32_t part, int32_t matrix) {
      int64_t i = x.parts == 1 ? source_of(row) : source_of(row) * x.parts + part;
      products_[starts[matrix]++] = {inputs_ + i * input_stride_, input_scales_ + i * groups_, row,
                                     part};
    });
  }

  Tile tile_of(int64_t item) const {
    int64_t matrix = slabs_[item / weights.parts].matrix, number = item % weights.parts;
    return {weights.at<Weight>(matrix, number), scales.at(matrix, number), bias.at(matrix, number),
            number};
  }

  void multiply_tile(const Slab& slab, const Tile& tile, const Tile& next) const {
    int64_t vectors = kTileVectors;
    if (!gated) vectors = std::min(vectors, ceil_div(out.width - tile.number * kTile, kLanes));
    for (int64_t i = 0; i < scales.width; i += kCacheLine / 4) __builtin_prefetch(next.scales + i);

    // One pass over a tile is bound by memory, and prefetches just ahead of itself. Several passes
    // fetch an equal share each of the next tile, so that memory and arithmetic overlap.
    int64_t row_blocks = ceil_div(slab.count, kBlockRows);
    int64_t passes = row_blocks * ceil_div(vectors, kBlockVectors);
    const char* ahead = passes == 1 ? reinterpret_cast<const char*>(tile.data) + kStreamAhead
                                    : reinterpret_cast<const char*>(next.data);
    int64_t pace = ceil_div(kWordBytes / kBlockVectors, passes);

    for (int64_t b = 0; b < row_blocks; ++b) {
      int64_t first = slab.count * b / row_blocks;
      int64_t count = slab.count * (b + 1) / row_blocks - first;
      const Product* products = products_ + slab.first + first;
      Sums sums[kBlockRows];
      for (int64_t v0 = 0; v0 < vectors; v0 += kBlockVectors) {
        with_block<Dot>(count, vectors - v0, [&](auto& block) BATON_INLINE {
          pass(block, products, tile, v0, ahead, pace, sums);
        });
        ahead += x.width / Dot::kGroup * kBlockVectors * pace;
      }
      for (int64_t r = 0; r < count; ++r) finish(products[r], sums[r], tile.number, vectors);
    }
  }

  // One register block over the whole width, for the outputs from vector `v0` on.
  template <class Block>
  BATON_INLINE void pass(Block& block, const Product* products, const Tile& tile, int64_t v0,
                         const char* ahead, int64_t pace, Sums* sums) const {
    auto accumulate = [&](int64_t begin, int64_t end) BATON_INLINE {
      block.accumulate(
          begin / Dot::kGroup, end / Dot::kGroup,
          [&](int r, int64_t word) { return products[r].input + word * Dot::kGroup; },
          [&](int v, int64_t word) {
            return tile.data + (word * kTile + (v0 + v) * kLanes) * Dot::kGroup;
          },
          [&](int v, int64_t word) { return ahead + (word * kBlockVectors + v) * pace; });
    };
    if constexpr (kQuantized) {
      block.each([&](int r, int v, Ints) {
        sums[r][v0 + v] = bias ? load(tile.bias + (v0 + v) * kLanes) : Floats{};
      });
      for (int64_t g = 0; g < groups_; ++g) {
        block.each([&](int r, int, Ints& sum) {
          sum = -Dot::kExcess * products[r].input_scales[g].sum + Ints{};
        });
        accumulate(g * group, (g + 1) * group);
        const float* weight_scales = tile.scales + g * kTile + v0 * kLanes;
        block.each([&](int r, int v, Ints sum) {
          Floats scaled = __builtin_convertvector(sum, Floats) * load(weight_scales + v * kLanes);
          Floats& total = sums[r][v0 + v];
          total = mul_add(scaled, splat(products[r].input_scales[g].scale), total);
        });
      }
    } else {
      accumulate(0, x.width);
      block.each([&](int r, int v, Floats sum) { sums[r][v0 + v] = sum; });
    }
  }

  void finish(const Product& product, const Sums& sums, int64_t tile, int64_t vectors) const {
    float* to = out.at(product.row, product.part);
    if (gated) {
      for (int64_t v = 0; v < kTileVectors / 2; ++v) {
        int64_t column = tile * kTile / 2 + v * kLanes;
        if (column >= out.width) break;
        store(to + column, sums[v] * sigmoid(sums[v]) * sums[v + kTileVectors / 2]);
      }
      return;
    }
    for (int64_t v = 0; v < vectors; ++v) {
      int64_t column = tile * kTile + v * kLanes;
      Floats result = sums[v] * scale;
      if (residual) result += load(residual.at(product.row, product.part) + column);
      store(to + column, result);
    }
  }

  int64_t rows_, groups_, input_stride_ = 0;
  Input* inputs_ = nullptr;
  GroupScale* input_scales_ = nullptr;
  Product* products_ = nullptr;
  std::vector<Slab> slabs_;
};

// out[row, part] = residual + scale * (weights[m] @ x[row, part]), where m is choices[row, part],
// or the part itself without choices. An x with one part serves every part. Gated weights give
// silu(gate) * up instead. With `sources`, which ascend, a row takes x[sources[row]]. Rows of `out`
// have room for a whole number of vectors.
void matmul(Step& step, Tensor x, Tensor weights, Tensor scales, Tensor bias, Tensor choices,
            Tensor sources, int64_t group, bool rotated, bool gated, float scale, Tensor residual,
            Tensor out) {
  Operands operands{x,     weights, scales, bias,  choices,  sources,
                    group, rotated, gated,  scale, residual, out};
  switch (weights.type) {
    case Type::kFloat32:
      return Matmul<DotF32>(operands, step.rows).run();
    case Type::kBf16:
      return Matmul<DotBf16>(operands, step.rows).run();
    case Type::kUint8:
      return Matmul<DotInt8>(operands, step.rows).run();
    default:
      throw std::invalid_argument("matmul: unknown type of weights");
  }
}
BATON_KERNEL(matmul);

}  // namespace
}  // namespace baton
