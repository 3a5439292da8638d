// Moving keys and values into and out of their pages.
#include "kv_pages.h"

#include "thread_pool.h"

namespace baton {
namespace {

// Stores the step's keys and values, each [rows, heads, head_dim], at the step's slots.
void kv_append(Step& step, Tensor keys, Tensor values, Tensor cache, bool windowed) {
  const int32_t* slots = windowed ? step.window_slots : step.slots;
  with_cache_dot(cache, [&]<class Dot>(Dot) {
    int64_t dim = keys.width;
    parallel_rows(step.rows, 2 * keys.parts * dim, [&](int64_t row) {
      thread_local Scratch<typename Dot::Weight> scratch;
      auto* converted = scratch.reserve(2 * dim);
      for (int64_t head = 0; head < keys.parts; ++head) {
        for (int64_t d = 0; d < dim; d += kLanes) {
          store_floats(converted + d, load(keys.at(row, head) + d));
          store_floats(converted + dim + d, load(values.at(row, head) + d));
        }
        Page<Dot>::holding(cache, slots[row], head).write(slots[row], converted);
      }
    });
  });
}
BATON_KERNEL(kv_append);

bool starts_with_page(const int32_t* slots, int64_t count) {
  auto is_gap = [](int32_t slot, int32_t next) { return next != slot + 1; };
  return count >= kPageSlots && slots[0] % kPageSlots == 0 &&
         std::adjacent_find(slots, slots + kPageSlots, is_gap) == slots + kPageSlots;
}

// Copies between slots and plain [slots, heads, 2 * head_dim] rows. It runs on the caller's thread
// alone, because a KV transfer must not wait for a step that is using the thread pool.
void kv_copy(Step&, Tensor cache, Tensor slots, Tensor rows, bool into_cache) {
  with_cache_dot(cache, [&]<class Dot>(Dot) {
    for (int64_t i = 0; i < slots.width;) {
      const int32_t* slot = slots.at<int32_t>(0) + i;
      bool whole = starts_with_page(slot, slots.width - i) && Page<Dot>::is_whole_vectors(cache);
      for (int64_t head = 0; head < cache.parts; ++head) {
        auto page = Page<Dot>::holding(cache, *slot, head);
        auto* row = rows.at<typename Dot::Weight>(i, head);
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
