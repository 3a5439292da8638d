// Products with matrices of codes (code_layout.h). matmul.h runs the pieces, and code_scaling.h
// has the order of summation.
#include "code_lone_row.h"
#include "matmul.h"

namespace baton {
namespace {

// The most rows for which codes are unpacked in registers. For more, each stretch is unpacked once.
template <class Reader>
constexpr int kDirectRows = Reader::kBits == 4 ? (kLanes < 16 ? 15 : 24) : (kLanes < 16 ? 4 : 6);

// The registers that a block needs beside its sums and its weights.
template <class Reader>
constexpr int kSpareRegisters = Reader::kBits < 8 ? 4 : 1 + CodeDot<Reader::kFit>::kInputBytes;

// The height of a register block.
template <class Reader>
constexpr int kMostRows =
    std::min(kBlockRows, (kVectorRegisters - kSpareRegisters<Reader>) / 2 - 1);

// The width of a register block, which must leave registers for the weights and their unpacking.
template <class Reader>
constexpr int vectors_for(int rows) {
#if defined(BATON_NEON)  // There every row's inputs take a register too.
  return rows <= 4 ? 4 : 2;
#endif
  bool has_high_bits = Reader::kBits == 5 || Reader::kBits == 6;
  int room = kVectorRegisters - kSpareRegisters<Reader>;
  int each = rows * (1 + kHoldsTotals) + 1 + (has_high_bits && kLanes == 16);
  return std::clamp<int>(std::bit_floor<unsigned>(room / each), 1, 4);
}

// One stretch of a tile, ready to be multiplied.
template <class Scaling>
struct Stretch {
  const char* codes;
  const Scaling* scaling;
  int64_t first, groups;  // `first` is the number of its first group in the row.
  int centre;
};

// Prefetches a run of memory at an even pace, in a known number of calls.
template <Hint How>
struct Prefetcher {
  const char* ahead;
  int64_t pace;

  BATON_INLINE void operator()() {
    prefetch_line<How>(ahead);
    ahead += pace;
    // GCC would bunch the prefetches and shuffle the loads, which costs 8-bit codes a tenth.
    if constexpr (How == Hint::kNonTemporal) asm volatile("" ::: "memory");
  }
};

// Multiplies Rows rows by a stretch. It is not inlined, because it would run out of registers.
template <int Rows, class Reader, class Scaling, Hint How>
BATON_NOINLINE void multiply_stretch(const Reader reader, const Stretch<Scaling> stretch,
                                     const typename Scaling::Input* const* rows, TileSums* out,
                                     Prefetcher<How>& prefetcher) {
  constexpr int kVectors = vectors_for<Reader>(Rows);
  Prefetcher prefetch = prefetcher;
  const typename Scaling::Input* inputs[Rows];
  unrolled<Rows>([&](int r) BATON_INLINE { inputs[r] = rows[r] + stretch.first; });
#pragma GCC unroll 1
  for (int64_t v0 = 0; v0 < kTileVectors; v0 += kVectors) {
    Block<Scaling, Rows, kVectors> totals(
        [&](int r, int v) BATON_INLINE { return Scaling::first(out[r][v0 + v]); });
    // This keeps the totals in memory, so that the sums have the registers.
    if constexpr (!kHoldsTotals) asm("" : : "r"(&totals) : "memory");
#pragma GCC unroll 1
    for (int64_t g = 0; g < stretch.groups; ++g) {
      multiply_group<Rows, kVectors>(
          reader, stretch.centre, stretch.codes + g * Reader::kGroupBytes + v0 * sizeof(Ints),
          [&](int r) BATON_INLINE -> auto& { return inputs[r][g]; },
          [&](int r, int v, Ints sum) BATON_INLINE {
            stretch.scaling->add(totals.sums[r][v], v0 + v, g, inputs[r][g], sum);
          },
          [&]() BATON_INLINE { prefetch(); });
    }
    stretch.scaling->finish(totals, v0, stretch.groups, inputs, out);
  }
  prefetcher = prefetch;
}

template <class Reader, class Scaling>
class CodeMultiplier {
  static constexpr int kGroup = Reader::kGroup, kGroups = kStretch / kGroup;
  static constexpr int kLead = 7168;  // bytes
  using Input = typename Scaling::Input;
  using Stretch = baton::Stretch<Scaling>;

 public:
  using Row = const Input*;
  using Tile = const char*;

  // A stretch's factors are decoded for a whole tile.
  static Abilities abilities(bool) { return {}; }

  CodeMultiplier(Reader reader, const CodeLayout& layout, const Tensor& weights, int64_t inputs,
                 bool non_temporal)
      : reader_(reader),
        layout_(layout),
        weights_(weights),
        inputs_(inputs),
        non_temporal_(non_temporal) {}

  Tile tile(int64_t matrix, int64_t output, int64_t) const {
    return weights_.at<char>(matrix, output / kTile);
  }

  const Row* rows(RowQueue& earlier, const Tensor& x, const std::vector<bool>& used) const {
    thread_local Scratch<Row> row_room;
    thread_local Scratch<Input> group_room;
    int64_t count = used.size() * x.parts, groups = inputs_ / kGroup;
    Row* rows = row_room.reserve(count);
    Input* all = group_room.reserve(count * groups);
    const int centre = layout_.centre;
    RowWork convert(x.parts, inputs_, [=, &used](const Step&, int64_t row, int64_t part) {
      if (!used[row]) return;
      const int64_t i = row * x.parts + part;
      const float* from = x.at(row, part);
      rows[i] = all + i * groups;
      prefetch_all(from, x.width);
      prefetch_all<true>(reinterpret_cast<const char*>(rows[i]), groups * sizeof(Input));
      for (int64_t g = 0; g < groups; g += kGroups) {
        Scaling::round_inputs(from + g * kGroup, std::min<int64_t>(kGroups, groups - g), centre,
                              all + i * groups + g);
      }
    });
    earlier.finish_with(convert, used.size());
    return rows;
  }

  void many_rows(std::span<const Row> rows, Tile tile, bool, std::span<const Tile> ahead,
                 const Epilogue& finish) const {
    const Tile next = ahead.front();
    if (rows.size() > kDirectRows<Reader>)
      return multiply_tile<false, Hint::kKeep>(rows, tile, next, finish);
    if (non_temporal_) return multiply_tile<true, Hint::kNonTemporal>(rows, tile, next, finish);
    multiply_tile<true, Hint::kKeep>(rows, tile, next, finish);
  }

  template <class Finish>
  void lone_row(Row row, std::span<const Tile> tiles, Finish finish) const {
    multiply_lone_row<Scaling>(reader_, layout_, row, inputs_, tiles, finish);
  }

 private:
  // All rows pass over one stretch while it is in L1, and meanwhile prefetch the next.
  template <bool Direct, Hint How>
  void multiply_tile(std::span<const Row> rows, Tile tile, Tile next,
                     const Epilogue& finish) const {
    thread_local Scratch<TileSums> scratch;
    TileSums* out = scratch.reserve(rows.size());
    std::fill_n(out[0], rows.size() * kTileVectors, Floats{});
    const int64_t bytes = layout_.stretch_bytes(kStretch);
    const int64_t blocks =
        ceil_div(rows.size(), Direct ? kMostRows<Reader> : kMostRows<Unpacked<Reader>>);
    const int64_t burst = burst_lines<How>(rows.size(), blocks);
    // A lone row that reads a stretch in one pass is faster with a shorter lead.
    const bool is_linear = How == Hint::kNonTemporal && rows.size() == 1 &&
                           vectors_for<Reader>(1) == kTileVectors && bytes > kLead;
    Scaling scaling;
    for (int64_t input = 0; input < inputs_; input += kStretch, tile += bytes) {
      const char* ahead = input + kStretch < inputs_ ? tile + bytes : next;
      if (is_linear && ahead == tile + bytes) ahead = tile + kLead;
      for (int i = 0; i < burst; ++i) prefetch_line<How>(ahead + i * kCacheLine);
      Stretch stretch = open(tile, input, scaling);
      int64_t calls = blocks * stretch.groups * kGroup * kTile / kCacheLine;
      Prefetcher<How> prefetcher{ahead + burst * kCacheLine,
                                 ceil_div(bytes - burst * kCacheLine, calls)};
      const Epilogue* last = input + kStretch < inputs_ ? nullptr : &finish;
      if constexpr (Direct) {
        multiply_blocks(reader_, stretch, rows, out, prefetcher, last);
      } else {
        Ints levels[kStretch / 4][kTileVectors];
        multiply_blocks(Unpacked<Reader>(), unpacked(stretch, levels), rows, out, prefetcher, last);
      }
    }
  }

  // How many lines of a stretch are prefetched at once, to keep memory busy while the factors are
  // decoded. With the non-temporal hint that is slower, so it is left to those lines that a
  // Prefetcher has too few calls for.
  template <Hint How>
  int64_t burst_lines(int64_t rows, int64_t blocks) const {
    if (How == Hint::kKeep) return rows == 1 ? 48 : 24;
    return std::max<int64_t>(0, layout_.stretch_bytes(kStretch) - blocks * kStretch * kTile) /
           kCacheLine;
  }

  // Decodes the factors of the stretch at `data`, whose first input is `input`.
  Stretch open(const char* data, int64_t input, Scaling& scaling) const {
    int64_t groups = std::min<int64_t>(kStretch, inputs_ - input) / kGroup;
    return {scaling.decode(layout_, data, groups), &scaling, input / kGroup, groups,
            layout_.centre};
  }

  Stretch unpacked(Stretch stretch, Ints (*levels)[kTileVectors]) const {
    if constexpr (!std::is_same_v<Reader, Unpacked<Reader>>) {
      const Reader reader = reader_;
      for (int64_t g = 0; g < stretch.groups; ++g) {
        for (int v = 0; v < kTileVectors; ++v) {
          const char* codes = stretch.codes + g * Reader::kGroupBytes + v * sizeof(Ints);
          Ints words[kGroup / 4];
          unrolled<kGroup / 4>([&](int i) BATON_INLINE { words[i] = reader.levels(codes, i); });
          unrolled<kGroup / 4>([&](int i)
                                   BATON_INLINE { levels[g * kGroup / 4 + i][v] = words[i]; });
        }
      }
      stretch.codes = reinterpret_cast<const char*>(levels);
    }
    return stretch;
  }

  // Only a tile's last stretch has a `finish`.
  template <class AnyReader, Hint How>
  static void multiply_blocks(const AnyReader& reader, const Stretch& stretch,
                              std::span<const Row> rows, TileSums* out, Prefetcher<How>& prefetcher,
                              const Epilogue* finish) {
    const int blocks = ceil_div(rows.size(), kMostRows<AnyReader>);
    deal_rows(rows.size(), blocks, [&](int, int first, int count) BATON_INLINE {
      if (finish) finish->prefetch(first, count);
      with_constant<1, kMostRows<AnyReader>>(count, [&]<int Rows>() {
        multiply_stretch<Rows>(reader, stretch, &rows[first], out + first, prefetcher);
      });
      if (finish) (*finish)(first, count, out + first);
    });
  }

  const Reader reader_;
  const CodeLayout layout_;
  const Tensor weights_;
  const int64_t inputs_;
  const bool non_temporal_;
};

// The readers of the layouts that `Codes.integer_scaling` allows.
template <class Reader>
constexpr bool kHasIntegerScaling = std::is_same_v<Reader, Linear<4, 32>> || Reader::kBits == 6;

// `matmul` (matmul.cpp) for matrices of codes.
void code_matmul(RowQueue& earlier, Step& step, Tensor weights, Tensor layout, bool non_temporal,
                 Tensor x, Tensor bias, Tensor choices, Tensor sources, bool gated,
                 Activation activation, int64_t streams, float scale, Tensor residual, Tensor out) {
  Operands operands{x,     bias,       choices,      sources,       residual,
                    out,   step.rows,  weights.rows, weights.parts, streams,
                    gated, activation, scale};
  const auto& codes = *layout.at<CodeLayout>(0);
  with_reader(codes, [&]<class Reader>(Reader reader) {
    auto run = [&]<class Scaling>() {
      multiply(earlier, operands,
               CodeMultiplier<Reader, Scaling>(reader, codes, weights, x.width, non_temporal));
    };
    if constexpr (kHasIntegerScaling<Reader>) {
      if (codes.integer_scaling)
        return run.template operator()<IntegerScaling<Reader::kGroup, Reader::kFit>>();
    }
    run.template operator()<FloatScaling<Reader::kGroup, Reader::kFit>>();
  });
}
BATON_KERNEL(code_matmul);

// `embed` (rowwise.cpp) from a matrix of codes.
void embed_codes(Step& step, Tensor weights, Tensor layout, float scale, Tensor out) {
  const auto& codes = *layout.at<CodeLayout>(0);
  const int centre = codes.offset.count ? 0 : codes.centre;
  with_reader(codes, [&]<class Reader>(Reader reader) {
    parallel_for(step.rows, [&](int64_t row) {
      int64_t token = step.tokens[row], v = token % kTile / kLanes, lane = token % kLanes;
      const char* tile = weights.at<char>(0, token / kTile);
      StretchFactors factors;
      for (int64_t input = 0; input < out.width; input += kStretch) {
        int64_t count = std::min<int64_t>(kStretch, out.width - input);
        const char* data = factors.decode(codes, tile, count) + v * sizeof(Ints);
        tile += codes.stretch_bytes(kStretch);
        for (int64_t i = 0; i < count; i += 4) {
          int64_t g = i / Reader::kGroup, word = i % Reader::kGroup / 4;
          uint32_t levels = reader.levels(data + g * Reader::kGroupBytes, word)[lane];
          for (int k = 0; k < 4; ++k) {
            float weight = factors.scales[g][v][lane] * (int(levels >> 8 * k & 0xff) - centre);
            if (codes.offset.count) weight += factors.offsets[g][v][lane];
            out.at(row)[input + i + k] = weight * scale;
          }
        }
      }
    });
  });
}
BATON_KERNEL(embed_codes);

}  // namespace
}  // namespace baton
