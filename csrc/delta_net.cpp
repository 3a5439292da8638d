// The gated delta net: a causal convolution, and then the gated delta rule.
//
// Only the recurrent form is used, for prompts too. The chunked form rounds differently, so a token
// would depend on where its prompt was cut. Every sum runs over a key's dimensions in ascending
// order, for each column by itself, except the norms', which have kPartialSums accumulators.
#include <cmath>

#include "dot.h"
#include "elementary.h"
#include "kernel.h"
#include "thread_pool.h"

namespace baton {
namespace {

// `DeltaNetShape` in shared/ops/recurrent.py describes a key head's state.
constexpr int kStrip = 32, kStripVectors = kStrip / kLanes, kPartialSums = 16;

// Mirrors `Batch.state_segments`.
struct Segment {
  int32_t end_row, source, target;
};

// Convolves `count` channels with their history, which then takes the new inputs. The weights and
// the history have `stride` channels for each tap, the oldest first.
void convolve(const float* inputs, int64_t count, const float* weights, float* history,
              int64_t stride, int64_t taps, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats sum = {}, value = load(history + i);
    for (int64_t tap = 0; tap < taps - 1; ++tap) {
      sum = mul_add(value, load(weights + tap * stride + i), sum);
      value = load(tap < taps - 2 ? history + (tap + 1) * stride + i : inputs + i);
      store(history + tap * stride + i, value);
    }
    sum = mul_add(value, load(weights + (taps - 1) * stride + i), sum);
    store(out + i, sum * sigmoid(sum));
  }
}

void scale_to_length(float* values, int64_t count, float length) {
  float squares[kPartialSums] = {}, sum = 1e-6f;
  for (int64_t i = 0; i < count; i += kPartialSums)
    for (int j = 0; j < kPartialSums; ++j) squares[j] += values[i + j] * values[i + j];
  for (float each : squares) sum += each;
  float factor = length / std::sqrt(sum);
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

// Moves kStrip columns of a state towards giving `value` for `key`, and reads them with `query`.
void update_strip(float* state, int64_t dim, const float* query, const float* key,
                  const float* value, float decay, float strength, float* out) {
  Floats recalled[kStripVectors] = {}, change[kStripVectors], result[kStripVectors] = {};
  for (int64_t i = 0; i < dim; ++i) {
    unrolled<kStripVectors>([&](int v) BATON_INLINE {
      recalled[v] = mul_add(load(state + i * kStrip + v * kLanes), splat(key[i]), recalled[v]);
    });
  }
  for (int v = 0; v < kStripVectors; ++v)
    change[v] = (load(value + v * kLanes) - recalled[v] * decay) * strength;
  for (int64_t i = 0; i < dim; ++i) {
    Floats k = splat(key[i]), q = splat(query[i]);
    unrolled<kStripVectors>([&](int v) BATON_INLINE {
      float* at = state + i * kStrip + v * kLanes;
      Floats updated = mul_add(change[v], k, load(at) * decay);
      store(at, updated);
      result[v] = mul_add(updated, q, result[v]);
    });
  }
  for (int v = 0; v < kStripVectors; ++v) store(out + v * kLanes, result[v]);
}

// q, k and v are [rows, key heads, width], where v has all the value heads of a key head. So have
// `strengths` and `times`, with one logit for each. `taps` is [key heads, taps, channels], and
// `rates` and `time_biases` have a value for each value head. `states` is [slots, key heads, size].
void delta_net(Step& step, Tensor q, Tensor k, Tensor v, Tensor strengths, Tensor times,
               Tensor taps, Tensor rates, Tensor time_biases, Tensor states, Tensor out) {
  const int64_t dim = k.width, channels = taps.width, ratio = times.width;
  const int64_t value_dim = v.width / ratio;
  const auto* segments = reinterpret_cast<const Segment*>(step.state_segments);
  parallel_for(step.sequences * k.parts, [&](int64_t task) {
    const int64_t sequence = task / k.parts, head = task % k.parts;
    thread_local Scratch<float> scratch;
    float *query = scratch.reserve(channels), *key = query + dim, *values = key + dim;
    int64_t row = step.row_starts[sequence];
    for (int i = step.segment_starts[sequence]; i < step.segment_starts[sequence + 1]; ++i) {
      auto [end_row, source, target] = segments[i];
      float *history = states.at(target, head), *matrices = history + (taps.parts - 1) * channels;
      if (source < 0) std::fill_n(history, states.width, 0.f);
      if (source >= 0 && source != target)
        std::copy_n(states.at(source, head), states.width, history);
      for (; row < end_row; ++row) {
        int64_t first = 0;
        for (const Tensor* part : {&q, &k, &v}) {
          convolve(part->at(row, head), part->width, taps.at(head) + first, history + first,
                   channels, taps.parts, query + first);
          first += part->width;
        }
        scale_to_length(query, dim, 1.f / std::sqrt(float(dim)));
        scale_to_length(key, dim, 1.f);
        for (int64_t own = 0; own < ratio; ++own) {
          double time = double(times.at(row, head)[own]) + time_biases.at(0)[head * ratio + own];
          float decay =
              elementary::exp(elementary::softplus(time) * rates.at(0)[head * ratio + own]);
          float strength = sigmoid(splat(strengths.at(row, head)[own]))[0];
          for (int64_t c = own * value_dim; c < (own + 1) * value_dim; c += kStrip) {
            update_strip(matrices + c * dim, dim, query, key, values + c, decay, strength,
                         out.at(row, head) + c);
          }
        }
      }
    }
  });
}
BATON_KERNEL(delta_net);

}  // namespace
}  // namespace baton
