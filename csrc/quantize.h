// Rows to int8. Weights and activations take the same path, which uses only additions and single
// roundings, so every instruction set gives the same bytes.
#pragma once

#include <cstdint>

namespace baton {

struct RowScale {
  float scale;  // value = scale * int8
  int32_t sum;  // of the int8 values
};

// Rotates each run of `rotation` values by an orthonormal Hadamard matrix, which spreads outliers
// and keeps dot products, then rounds with one scale. `rotation` is 1 or a power of two from 16.
RowScale quantize_row(const float* row, int64_t width, int64_t rotation, int8_t* out);

}  // namespace baton
