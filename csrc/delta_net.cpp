// The gated delta net: a causal convolution, and then the gated delta rule.
//
// Only the recurrent form is used, for prompts too. The chunked form rounds differently, so a token
// would depend on where its prompt was cut. Every sum runs over a key's dimensions in ascending
// order, for each column by itself, except the norms', which have kPartialSums accumulators.
#include <cmath>
#include <span>

#include "dot.h"
#include "elementary.h"
#include "kernel.h"
#include "thread_pool.h"

namespace baton {
namespace {

// `DeltaNetShape` in shared/ops/recurrent.py describes a key head's state.
constexpr int kStrip = 32, kStripVectors = kStrip / kLanes, kPartialSums = 16;
constexpr int64_t kRun = 32;  // tokens that pass over a strip while it is in L1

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

// Writes one row's query, key and values for a key head to `out`, one after the other.
void convolve_row(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& taps,
                  int64_t row, int64_t head, float* history, float* out) {
  int64_t first = 0;
  for (const Tensor* part : {&q, &k, &v}) {
    convolve(part->at(row, head), part->width, taps.at(head) + first, history + first, taps.width,
             taps.parts, out + first);
    first += part->width;
  }
  scale_to_length(out, q.width, 1.f / std::sqrt(float(q.width)));
  scale_to_length(out + q.width, k.width, 1.f);
}

// On AVX2 this is a multiply-add, which has the same bits. Zen 2 runs the loop below a quarter
// faster when all its arithmetic has one latency.
BATON_INLINE inline Floats decayed(Floats state, float decay) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return mul_add(state, splat(decay), -Floats{});
#else
  return state * decay;
#endif
}

// One token's part in one value head.
struct Update {
  const float *query, *key, *value;
  float decay, strength;
  float* out;
};

// For each token, moves the kStrip columns from `column` on towards giving its value for its key,
// and reads them with its query. That same pass over the state reads it with the next token's key.
void update_strip(float* state, int64_t dim, int64_t column, std::span<const Update> tokens) {
  state += column * dim;
  Floats recalled[kStripVectors] = {};
  for (int64_t i = 0; i < dim; ++i) {
    Floats k = splat(tokens[0].key[i]);
    unrolled<kStripVectors>([&](int v) BATON_INLINE {
      recalled[v] = mul_add(load(state + i * kStrip + v * kLanes), k, recalled[v]);
    });
  }
  auto update = [&]<bool HasNext>(const Update token, const float* next_key) BATON_INLINE {
    Floats change[kStripVectors], result[kStripVectors];
    unrolled<kStripVectors>([&](int v) BATON_INLINE {
      Floats value = load(token.value + column + v * kLanes);
      change[v] = (value - recalled[v] * token.decay) * token.strength;
      recalled[v] = result[v] = Floats{};
    });
    for (int64_t i = 0; i < dim; ++i) {
      Floats k = splat(token.key[i]), q = splat(token.query[i]);
      Floats next = HasNext ? splat(next_key[i]) : k;
      unrolled<kStripVectors>([&](int v) BATON_INLINE {
        float* at = state + i * kStrip + v * kLanes;
        Floats updated = mul_add(change[v], k, decayed(load(at), token.decay));
        store(at, updated);
        result[v] = mul_add(updated, q, result[v]);
        if constexpr (HasNext) recalled[v] = mul_add(updated, next, recalled[v]);
      });
    }
    unrolled<kStripVectors>(
        [&](int v) BATON_INLINE { store(token.out + column + v * kLanes, result[v]); });
  };
  for (size_t t = 0; t + 1 < tokens.size(); ++t)
    update.operator()<true>(tokens[t], tokens[t + 1].key);
  update.operator()<false>(tokens.back(), nullptr);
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
    float* convolved = scratch.reserve(kRun * channels);
    int64_t row = step.row_starts[sequence];
    for (int i = step.segment_starts[sequence]; i < step.segment_starts[sequence + 1]; ++i) {
      auto [end_row, source, target] = segments[i];
      float *history = states.at(target, head), *matrices = history + (taps.parts - 1) * channels;
      if (source < 0) std::fill_n(history, states.width, 0.f);
      if (source >= 0 && source != target)
        std::copy_n(states.at(source, head), states.width, history);
      for (int64_t count; (count = std::min(kRun, end_row - row)) > 0; row += count) {
        for (int64_t t = 0; t < count; ++t)
          convolve_row(q, k, v, taps, row + t, head, history, convolved + t * channels);
        for (int64_t own = 0; own < ratio; ++own) {
          const int64_t value_head = head * ratio + own, first = own * value_dim;
          Update tokens[kRun];
          for (int64_t t = 0; t < count; ++t) {
            const float* query = convolved + t * channels;
            double time = double(times.at(row + t, head)[own]) + time_biases.at(0)[value_head];
            float decay = elementary::exp(elementary::softplus(time) * rates.at(0)[value_head]);
            float strength = sigmoid(splat(strengths.at(row + t, head)[own]))[0];
            tokens[t] = {query, query + dim, query + 2 * dim + first,
                         decay, strength,    out.at(row + t, head) + first};
          }
          for (int64_t column = 0; column < value_dim; column += kStrip)
            update_strip(matrices + first * dim, dim, column, {tokens, size_t(count)});
        }
      }
    }
  });
}
BATON_KERNEL(delta_net);

}  // namespace
}  // namespace baton
