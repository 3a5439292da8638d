// Products with matrices of floats or of int8. matmul.h runs the pieces, and tile.h has a tile's
// layout and its order of summation.
#include "matmul.h"

#include "lone_row.h"
#include "many_rows.h"

namespace baton {
namespace {

template <class Dot>
struct DotMultiplier {
  using Row = InputRow;
  using Tile = baton::Tile;

  // Only a block that is several cache lines wide prefetches from two places.
  static Abilities abilities(bool gated) {
    return {.take_strips = !gated,
            .skip_unused = !std::is_same_v<Dot, DotInt8>,
            .carry = kBlockVectors > kLineVectors};
  }

  Tensor weights, scales;
  int64_t inputs, group;
  int64_t outputs;  // Those of the last tile that lie past this number are not computed.
  bool rotated, short_turns;
  Ways ways;

  // Inlined, it would load from stores that cannot be forwarded, and wait for the last results.
  BATON_NOINLINE Tile tile(int64_t matrix, int64_t output, int64_t width) const {
    int64_t number = output / kTile, within = output % kTile;
    auto* data = weights.at<typename Dot::Weight>(matrix, number) + within * Dot::kGroup;
    return {reinterpret_cast<const char*>(data),
            scales ? scales.at(matrix, number) + within : nullptr,
            width,
            ceil_div(std::min(width, outputs - output), kLanes),
            inputs / group,
            group / Dot::kGroup};
  }

  const Row* rows(RowQueue& earlier, const Tensor& x, const std::vector<bool>& used) const {
    constexpr int64_t kFewOutputs = 512;  // A router has too few to repay a copy.
    if (!std::is_same_v<Dot, DotF32> || outputs > kFewOutputs)
      return input_rows<Dot>(earlier, x, used, group, rotated);
    earlier.finish();
    return rows_in_place(x, used.size());
  }

  template <class Finish>
  void lone_row(const Row& row, std::span<const Tile> tiles, Finish finish) const {
    if (short_turns) return multiply_lone_row<Dot, true>(row, tiles, finish);
    multiply_lone_row<Dot, false>(row, tiles, finish);
  }

  void many_rows(std::span<const Row> rows, const Tile& tile, bool cold,
                 std::span<const Tile> ahead, const Epilogue& finish) const {
    ManyRows<Dot>(tile, ways).run(rows, cold, ahead, finish);
  }
};

// out[row, part] = residual + scale * (weights[m] @ x[row, part] + bias[m]), where m is
// choices[row, part], or the part itself without choices. An x with one part serves every part.
// Gated weights give their activation instead. With `sources`, which ascend, a row takes
// x[sources[row]]. Rows of `out` have room for a whole number of vectors. `shifted`, `short_turns`,
// `non_temporal`, `shared_stretches` and `streams` change only the speed
// (shared/ops/native/tuning.py).
void matmul(RowQueue& earlier, Step& step, Tensor weights, Tensor scales, int64_t group,
            bool rotated, bool shifted, bool short_turns, bool non_temporal, bool shared_stretches,
            Tensor x, Tensor bias, Tensor choices, Tensor sources, bool gated,
            Activation activation, int64_t streams, float scale, Tensor residual, Tensor out) {
  Operands operands{x,     bias,       choices,      sources,       residual,
                    out,   step.rows,  weights.rows, weights.parts, streams,
                    gated, activation, scale};
  int64_t outputs = gated || scales ? weights.parts * kTile : out.width;
  Ways ways{shifted, streams > 1, non_temporal, shared_stretches};
  auto run = [&]<class Dot>(Dot) {
    DotMultiplier<Dot> multiplier{weights, scales,  x.width,     group,
                                  outputs, rotated, short_turns, ways};
    multiply(earlier, operands, multiplier);
  };
  switch (weights.type) {
    case Type::kFloat32:
      return run(DotF32{});
    case Type::kBf16:
      return run(DotBf16{});
    case Type::kFp16:
      return run(DotFp16{});
    case Type::kUint8:
      return run(DotInt8{});
    default:
      throw std::invalid_argument("matmul: unknown type of weights");
  }
}
BATON_KERNEL(matmul);

// `embed` (rowwise.cpp) from a matrix of floats.
void embed_floats(Step& step, Tensor weights, float scale, Tensor out) {
  auto look_up = [&]<class Dot>(Dot, auto widen) {
    using Weight = typename Dot::Weight;
    parallel_for(step.rows, [&](int64_t row) {
      int64_t token = step.tokens[row];
      const Weight* column = weights.at<Weight>(0, token / kTile) + token % kTile * Dot::kGroup;
      for (int64_t i = 0; i < out.width; i += kLanes) {
        Weight values[kLanes];
        for (int64_t k = i; k < i + kLanes; ++k)
          values[k - i] = column[k / Dot::kGroup * kTile * Dot::kGroup + k % Dot::kGroup];
        store(out.at(row) + i, widen(values) * scale);
      }
    });
  };
  if (weights.type == Type::kFp16)
    return look_up(DotFp16{}, [](const void* from) { return from_fp16(load<Halves>(from)); });
  auto widen = [](const auto* from) { return load_floats(from); };
  weights.type == Type::kBf16 ? look_up(DotBf16{}, widen) : look_up(DotF32{}, widen);
}
BATON_KERNEL(embed_floats);

// The gate for products that were computed apart.
RowWork gate(Tensor gates, Tensor ups, Activation activation, Tensor out) {
  return RowWork(out.parts, out.width, [=](const Step&, int64_t row, int64_t part) {
    for (int64_t i = 0; i < out.width; i += kLanes)
      store(out.at(row, part) + i,
            activate(activation, load(gates.at(row, part) + i), load(ups.at(row, part) + i)));
  });
}
BATON_KERNEL(gate);

// Gives each product of a matmul its input in the order of its matrix's columns. `orders` is
// [matrices, inputs], and the other arguments are as for `matmul`.
void reorder(Step& step, Tensor x, Tensor orders, Tensor choices, Tensor sources, Tensor out) {
  parallel_rows(step.rows * out.parts, out.width, [&](int64_t item) {
    int64_t row = item / out.parts, part = item % out.parts;
    const float* from = x.at(sources ? *sources.at<int32_t>(row) : row, x.parts == 1 ? 0 : part);
    const int32_t* order = orders.at<int32_t>(choices ? choices.at<int32_t>(row)[part] : part);
    for (int64_t i = 0; i < out.width; ++i) out.at(row, part)[i] = from[order[i]];
  });
}
BATON_KERNEL(reorder);

}  // namespace
}  // namespace baton
