// Quantises rows to int8. Weights and activations take the same path, which uses only additions and
// single roundings, so every instruction set gives the same bytes.
#pragma once

#include <cstdint>

namespace baton {

struct GroupScale {
  float scale;  // value = scale * int8
  int32_t sum;  // of the int8 values
};

// Rounds each `group` values with a scale of their own. With `rotated`, they first pass through an
// orthonormal Hadamard matrix, which spreads outliers and keeps dot products. The group is then a
// power of two.
void quantize_row(const float* row, int64_t width, int64_t group, bool rotated, int8_t* out,
                  GroupScale* scales);

}  // namespace baton
