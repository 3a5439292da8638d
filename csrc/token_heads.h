// The work of latent attention, whatever the cache's type. One Work (spans.h) takes some heads of
// one token. Its keys are numbered from 0: those of the window first, and then the others.
#pragma once

#include "spans.h"

namespace baton {

constexpr int kTaskHeads = 64;

// q is [rows, heads, key width] and out [rows, heads, value width]. A row sees its last `window`
// positions in `recent`, and then keys of `cache`, which has one for each `rate` positions. Either
// cache may be absent. `selection` holds the numbers of a row's keys in ascending order, then -1.
// Without it, the row sees every key whose positions end by its own.
struct LatentLayer {
  Step step;
  Tensor q, recent;
  int64_t window;
  Tensor cache;
  int64_t rate;
  Tensor selection, sinks;
  float scale;
  Tensor out;
  Step windowed = step.windowed();
};

struct TokenHeads {
  const LatentLayer* layer;
  int64_t row, first_head, queries, sequence, near, far;
  int64_t first_key = 0, length = near + far;

  static std::vector<TokenHeads> all_of(const LatentLayer& layer) {
    const Step& step = layer.step;
    int64_t heads = layer.q.parts, spans = 0;
    std::vector<TokenHeads> tokens, works;
    for (int64_t row = 0; row < step.rows; ++row) {
      int64_t end = step.positions[row] + 1, far = layer.cache ? end / layer.rate : 0;
      if (const int32_t* picks = layer.selection.at<int32_t>(row))
        far = std::partition_point(picks, picks + layer.selection.width,
                                   [](int32_t key) { return key >= 0; }) -
              picks;
      tokens.push_back(
          {&layer, row, 0, heads, step.sequence_of(row), std::min(end, layer.window), far});
      spans += spans_of(tokens.back().length);
    }
    // Each Work reads all its token's keys, so fewer than eight heads would hardly be quicker.
    int64_t run = std::min(round_up(heads_together(heads, spans), 8),
                           round_up(task_size(step.rows * heads, kTaskHeads), 16));
    for (TokenHeads work : tokens) {
      for (; work.first_head < heads; work.first_head += run) {
        work.queries = std::min(run, heads - work.first_head);
        works.push_back(work);
      }
    }
    return works;
  }

  int64_t width() const { return layer->out.width; }
  const float* input(int64_t query) const { return layer->q.at(row, first_head + query); }
  float* output(int64_t query) const { return layer->out.at(row, first_head + query); }
  const float* sink(int64_t query) const {
    return layer->sinks ? layer->sinks.at(0) + first_head + query : nullptr;
  }
  int64_t earliest(int64_t) const { return 0; }
  int64_t limit(int64_t) const { return length; }

  template <class Stored>
  const Stored* key(int64_t number) const {
    const Step& step = layer->step;
    if ((number -= near) < 0)
      return layer->recent.at<Stored>(
          layer->windowed.slot(sequence, step.positions[row] + 1 + number));
    if (layer->selection) number = layer->selection.at<int32_t>(row)[number];
    return layer->cache.at<Stored>(step.slot(sequence, number * layer->rate));
  }
};

}  // namespace baton
