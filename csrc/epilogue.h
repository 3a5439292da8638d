// What becomes of a matrix product's sums: the bias, and then the gate or else the scale and the
// residual.
#pragma once

#include "activation.h"
#include "tile_size.h"

namespace baton {

// `matmul` in matmul.cpp says what they mean.
struct Operands {
  Tensor x, bias, choices, sources, residual, out;
  int64_t rows, matrices, tiles;
  int64_t streams;  // how many tiles a lone row reads in turn, up to kMostStreams
  bool gated;
  Activation activation;
  float scale;

  int64_t source_of(int64_t row) const { return sources ? *sources.at<int32_t>(row) : row; }
};

// A product is one part of one output row. These are its offsets in `out` and in `residual`.
struct Place {
  int64_t out, residual;
};

// The epilogue of some products with one matrix, for the `width` outputs from `output` on.
class Epilogue {
 public:
  Epilogue(const Operands& of, const Place* places, int64_t matrix, int64_t output, int64_t width)
      : places_(places), activation_(of.gated ? &of.activation : nullptr), scale_(of.scale) {
    int64_t first = of.gated ? output / 2 : output;
    vectors_ = ceil_div(std::min(of.gated ? width / 2 : width, of.out.width - first), kLanes);
    out_ = of.out.at(0) + first;
    residual_ = of.residual && !of.gated ? of.residual.at(0) + first : nullptr;
    bias_ = of.bias ? of.bias.at(matrix, output / kTile) + output % kTile : nullptr;
  }

  // An expert's products lie far apart, so the processor would not fetch their places by itself.
  BATON_INLINE void prefetch(int64_t first, int64_t count) const {
    with_vectors([&](auto vectors) BATON_INLINE {
      for (const Place& place : std::span(places_ + first, count)) {
        for (int64_t at = 0; at < vectors * kLanes; at += kLineVectors * kLanes) {
          __builtin_prefetch(out_ + place.out + at, 1);
          if (residual_) __builtin_prefetch(residual_ + place.residual + at);
        }
      }
    });
  }

  // Finishes `count` products from `first` on. `products` are their sums.
  BATON_NOINLINE void operator()(int64_t first, int64_t count, const TileSums* products) const {
    const Epilogue own = *this;  // GCC would otherwise load every member again after each store.
    auto each_vector = [&](auto result) BATON_INLINE {
      own.with_vectors([&](auto vectors) BATON_INLINE {
        for (int64_t i = 0; i < count; ++i) {
          const Place place = own.places_[first + i];
          auto sums = [&](int64_t v) BATON_INLINE {
            return own.bias_ ? products[i][v] + load(own.bias_ + v * kLanes) : products[i][v];
          };
          for (int64_t v = 0; v < vectors; ++v)
            store(own.out_ + place.out + v * kLanes, result(sums, place, v));
        }
      });
    };
    if (own.activation_) {
      const Activation f = *own.activation_;
      return each_vector([&](auto sums, Place, int64_t v) BATON_INLINE {
        return activate(f, sums(v), sums(v + kTileVectors / 2));
      });
    }
    each_vector([&](auto sums, Place place, int64_t v) BATON_INLINE {
      Floats result = sums(v) * own.scale_;
      return own.residual_ ? result + load(own.residual_ + place.residual + v * kLanes) : result;
    });
  }

 private:
  // Calls f(the number of vectors), which is a constant for a whole tile.
  template <class F>
  BATON_INLINE void with_vectors(F f) const {
    if (activation_ && vectors_ == kTileVectors / 2)
      return f(std::integral_constant<int, kTileVectors / 2>());
    if (!activation_ && vectors_ == kTileVectors)
      return f(std::integral_constant<int, kTileVectors>());
    f(vectors_);
  }

  const Place* places_;
  const Activation* activation_;  // only if the matrix is gated
  float scale_;
  int64_t vectors_;
  float* out_;
  const float *residual_, *bias_;
};

}  // namespace baton
