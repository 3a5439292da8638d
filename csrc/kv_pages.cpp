// Moving keys and values into and out of a cache.
#include "kv_pages.h"

#include "int8_pages.h"

namespace baton {
namespace {

// Calls f with a page of the cache's type.
template <class F>
auto with_page(const Tensor& cache, F f) {
  if (cache.type == Type::kInt8) return f(Int8Page{});
  return with_cache_dot(cache, [&]<class Dot>(Dot) { return f(Page<Dot>{}); });
}

// Converts a row of two parts to a cache's type.
template <class Value>
void convert(const float* first, int64_t width, const float* second, int64_t second_width,
             Value* row) {
  if constexpr (std::is_same_v<Value, int8_t>) {
    round_row(first, width, second, second_width, row);
  } else {
    for (int64_t d = 0; d < width; d += kLanes) store_floats(row + d, load(first + d));
    for (int64_t d = 0; d < second_width; d += kLanes)
      store_floats(row + width + d, load(second + d));
  }
}

// Stores the step's keys and values, each [rows, heads, head_dim], at the step's slots.
RowWork kv_append(Tensor keys, Tensor values, Tensor cache, bool windowed) {
  return with_page(cache, [&]<class Page>(Page) {
    return RowWork(1, 2 * keys.parts * keys.width, [=](const Step& step, int64_t row, int64_t) {
      const int32_t* slots = windowed ? step.window_slots : step.slots;
      thread_local Scratch<typename Page::Value> scratch;
      auto* converted = scratch.reserve(cache.width / kPageSlots);
      const bool is_cold = row == 0 || slots[row] / kPageSlots != slots[row - 1] / kPageSlots;
      for (int64_t head = 0; head < keys.parts; ++head) {
        // A slot lies in most of its page's cache lines, and attention is about to read the others.
        if (is_cold && head + 1 < keys.parts)
          prefetch_all<true>(Page::holding(cache, slots[row], head + 1).data, cache.width);
        convert(keys.at(row, head), keys.width, values.at(row, head), keys.width, converted);
        Page::holding(cache, slots[row], head).write(slots[row], converted);
      }
    });
  });
}
BATON_KERNEL(kv_append);

// Stores the step's rows in a cache of plain rows. Their last `tail` values are a second part. With
// a `rate`, only the last row of each group counts.
RowWork append_rows(Tensor x, int64_t tail, Tensor cache, bool windowed, int64_t rate) {
  return with_page(cache, [&]<class Page>(Page) {
    return RowWork(1, x.width, [=](const Step& step, int64_t row, int64_t) {
      const int32_t* slots = windowed ? step.window_slots : step.slots;
      if ((step.positions[row] + 1) % rate) return;
      auto* to = cache.at<typename Page::Value>(slots[row] + 1 - rate);
      convert(x.at(row), x.width - tail, x.at(row) + x.width - tail, tail, to);
    });
  });
}
BATON_KERNEL(append_rows);

bool starts_with_page(const int32_t* slots, int64_t count) {
  auto is_gap = [](int32_t slot, int32_t next) { return next != slot + 1; };
  return count >= kPageSlots && slots[0] % kPageSlots == 0 &&
         std::adjacent_find(slots, slots + kPageSlots, is_gap) == slots + kPageSlots;
}

// Copies between slots and plain rows, [slots, heads, width]. It runs on the caller's thread
// alone, because a KV transfer must not wait for a step that is using the thread pool.
void kv_copy(Step&, Tensor cache, Tensor slots, Tensor rows, bool into_cache) {
  with_page(cache, [&]<class Page>(Page) {
    for (int64_t i = 0; i < slots.width;) {
      const int32_t* slot = slots.at<int32_t>(0) + i;
      bool whole = starts_with_page(slot, slots.width - i) && Page::is_whole_vectors(cache);
      for (int64_t head = 0; head < cache.parts; ++head) {
        auto page = Page::holding(cache, *slot, head);
        auto* row = rows.at<typename Page::Value>(i, head);
        if (whole) {
          into_cache ? page.write_all(row, rows.row_stride) : page.read_all(row, rows.row_stride);
        } else {
          into_cache ? page.write(*slot, row) : page.read(*slot, row);
        }
      }
      i += whole ? kPageSlots : 1;
    }
  });
}
BATON_KERNEL(kv_copy);

}  // namespace
}  // namespace baton
