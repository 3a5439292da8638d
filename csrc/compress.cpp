// DeepSeek-V4's compression of each group of tokens into one key.
//
// Order of summation: the group's tokens by position. No dimension shares a sum with another.
#include "dot.h"
#include "thread_pool.h"

namespace baton {
namespace {

// A row of `cache`, which is windowed, has a token's values and then as many logits. `biases` is
// added to the logits, and has a row for each place in a group. With twice as many values as `out`
// is wide, a token gives the second half to its own group and the first half to the next.
//
// A row that ends a group gets the values' mean under a softmax of the logits. Others get zeros.
void pool_groups(Step& step, Tensor cache, Tensor biases, Tensor out) {
  const Step window = step.windowed();
  int64_t rate = biases.rows, values = biases.width, reach = rate * values / out.width;
  with_cache_dot(cache, [&]<class Dot>(Dot) {
    parallel_rows(step.rows, 8 * out.width, [&](int64_t row) {
      int64_t end = step.positions[row] + 1, sequence = step.sequence_of(row);
      if (end % rate) return void(std::fill_n(out.at(row), out.width, 0.f));
      for (int64_t d = 0; d < out.width; d += kLanes) {
        auto each_token = [&](auto f) {
          for (int64_t at = std::max<int64_t>(0, end - reach); at < end; ++at) {
            int64_t column = at < end - rate ? d : d + values - out.width;
            auto* token = cache.at<typename Dot::Weight>(window.slot(sequence, at)) + column;
            f(load_floats(token),
              load_floats(token + values) + load(biases.at(at % rate) + column));
          }
        };
        Floats largest = splat(-kInfinity), total = {}, sum = {};
        each_token([&](Floats, Floats logit) { largest = max(largest, logit); });
        each_token([&](Floats value, Floats logit) {
          Floats weight = exp(logit - largest);
          total += weight;
          sum += weight * value;
        });
        store(out.at(row) + d, sum / total);
      }
    });
  });
}
BATON_KERNEL(pool_groups);

}  // namespace
}  // namespace baton
