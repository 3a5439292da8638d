// Converts rows of activations to the input type of a Dot (dot.h).
#pragma once

#include <span>

#include "dot_int8.h"
#include "quantize.h"

namespace baton {

struct InputRow {
  const void* values;
  const GroupScale* groups;  // only in int8
  std::span<const Spill> spills;
};

// Returns an InputRow for each part of each row of x, filled only for the `used` rows. They are
// valid until this thread's next call.
template <class Dot>
const InputRow* input_rows(RowQueue& earlier, const Tensor& x, const std::vector<bool>& used,
                           int64_t group, bool rotated) {
  using Input = typename Dot::Input;
  constexpr bool kQuantized = std::is_same_v<Dot, DotInt8>;
  thread_local Scratch<InputRow> row_room;
  thread_local Scratch<Input> value_room;
  thread_local Scratch<GroupScale> scale_room;
  thread_local Scratch<Spill> spill_room;
  int64_t count = used.size() * x.parts, groups = x.width / group;
  int64_t stride = x.width + kCacheLine / sizeof(Input);  // Rows must not share a cache set.
  int64_t words = kQuantized && DotInt8::kSaturates ? x.width / Dot::kGroup : 0;
  InputRow* rows = row_room.reserve(count);
  Input* values = value_room.reserve(count * stride);
  GroupScale* scales = scale_room.reserve(count * groups);
  Spill* spills = spill_room.reserve(count * words);
  RowWork convert(x.parts, x.width, [=, &used](const Step&, int64_t row, int64_t part) {
    if (!used[row]) return;
    const int64_t i = row * x.parts + part;
    const float* from = x.at(row, part);
    Input* to = values + i * stride;
    prefetch_all(from, x.width), prefetch_all<true>(to, x.width);
    rows[i] = {to, scales + i * groups};
    if constexpr (kQuantized) {
      quantize_row(from, x.width, group, rotated, to, scales + i * groups);
      if constexpr (Dot::kSaturates)
        rows[i].spills = {spills + i * words, take_spills(to, words, spills + i * words)};
    } else {
      for (int64_t k = 0; k < x.width; k += kLanes) Dot::store_input(to + k, load(from + k));
    }
  });
  earlier.finish_with(convert, used.size());
  return rows;
}

// The same for fp32, without a copy. The product's results must then not overlap x.
inline const InputRow* rows_in_place(const Tensor& x, int64_t used_rows) {
  thread_local Scratch<InputRow> room;
  InputRow* rows = room.reserve(used_rows * x.parts);
  for (int64_t i = 0; i < used_rows * x.parts; ++i) rows[i] = {x.at(i / x.parts, i % x.parts)};
  return rows;
}

}  // namespace baton
