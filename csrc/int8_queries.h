// Queries in int8, and their exact products with the keys of int8 pages (int8_pages.h).
#pragma once

#include "dot_int8.h"
#include "int8_pages.h"
#include "spans.h"

namespace baton {

// The scales of one part of a vector of a page's rows.
BATON_INLINE inline Floats part_scales(const int8_t* words, bool second) {
  Words both = load<Words>(words);
  return (Floats)(second ? both & 0xffff0000 : both << 16);
}

// One part of some queries: the dimensions from `begin` up to `end`. It is valid until this thread
// makes another that begins alike, at 0 or not.
class QueryPart {
 public:
  // `input(query)` gives a whole query's floats. Their scales are multiplied by `factor`.
  template <class Input>
  QueryPart(int64_t queries, int64_t begin, int64_t end, float factor, Input input)
      : begin_(begin), width_(end - begin) {
    thread_local Scratch<int8_t> value_room[2];
    thread_local Scratch<GroupScale> scale_room[2];
    thread_local Scratch<float> scratch;
    values_ = value_room[begin > 0].reserve(queries * width_);
    scales_ = scale_room[begin > 0].reserve(queries);
    float* rotated = scratch.reserve(kGroupsTogether * width_);
    for (int64_t first = 0; width_ && first < queries; first += kGroupsTogether) {
      const int64_t count = std::min<int64_t>(kGroupsTogether, queries - first);
      for (int64_t q = 0; q < count; ++q)
        hadamard(input(first + q) + begin, width_, rotation_of(width_), rotated + q * width_);
      round_groups(
          rotated, count, width_, 1, room_for_pairs,
          [&](int64_t q) { return values_ + (first + q) * width_; },
          [&](int64_t q, GroupScale own) {
            scales_[first + q] = {own.scale * (factor / rotation_of(width_)), own.sum};
          });
    }
  }

  explicit operator bool() const { return width_; }
  float scale(int64_t query) const { return scales_[query].scale; }

  // Multiplies up to kBlockRows of `count` queries, from `first` on, by the keys of some pages.
  // With each page, it prefetches as many bytes, and a line for the scales, from that page's
  // `ahead`. It calls take(first key, block) with the products of each register block.
  template <Hint How, class Take>
  void multiply(int64_t first, int64_t count, const int8_t* const* pages,
                const int8_t* const* ahead, int64_t first_page, int64_t end_page,
                const Take& take) const {
    for_blocks(count, first_page * kPageVectors, end_page * kPageVectors,
               [&]<int Rows, int Vectors>(size_t v0) {
                 size_t page = v0 / kPageVectors;
                 block<How, Rows, Vectors>(first, pages + page, ahead + page, v0, take);
               });
  }

 private:
  template <Hint How, int Rows, int Vectors, class Take>
  BATON_NOINLINE void block(int64_t first, const int8_t* const* pages, const int8_t* const* ahead,
                            size_t v0, const Take take) const {
    const int64_t width = width_;
    const int8_t* inputs = values_ + first * width;
    // A block that is at least a page wide begins with a page.
    size_t lane = Vectors < kPageVectors ? v0 % kPageVectors * kLanes : 0;
    auto in = [&](const int8_t* const* table, int64_t offset) {
      return [=](int v, int64_t word) {
        int64_t at = offset + (word * kPageSlots + lane + v % kPageVectors * kLanes) * 4;
        return reinterpret_cast<const uint8_t*>(table[v / kPageVectors]) + at;
      };
    };
    Block<DotInt8, Rows, Vectors> block(
        [&](int r, int) { return Ints{} - DotInt8::kExcess * scales_[first + r].sum; });
    block.template accumulate<How>(
        0, width / 4, [&](int r, int64_t word) { return inputs + r * width + word * 4; },
        in(pages, begin_ * kPageSlots), in(ahead, 0));
    for (int v = 0; v < Vectors; v += kPageVectors)
      prefetch_line<How>(ahead[v / kPageVectors] + width * kPageSlots);
    take(v0 * kLanes, block);
  }

  int64_t begin_, width_;
  int8_t* values_;
  GroupScale* scales_;
};

}  // namespace baton
