// The function of a gated product. `Activation` in shared/ops/interface.py explains its numbers.
#pragma once

#include "kernel.h"

namespace baton {

struct Activation {
  float slope, cubic, limit, offset;

  bool is_silu() const { return slope == 1 && cubic == 0 && limit == kInfinity && offset == 0; }
};

template <>
inline Activation unpack<Activation>(Arguments& arguments) {
  auto next = [&] { return unpack<float>(arguments); };
  return {next(), next(), next(), next()};
}

BATON_INLINE inline Floats activate(const Activation& f, Floats gate, Floats up) {
  if (f.is_silu()) return gate * sigmoid(gate) * up;
  Floats floor = splat(-f.limit);
  gate = -max(-gate, floor);
  up = max(-max(-up, floor), floor);
  return gate * sigmoid(gate * (f.slope + f.cubic * gate * gate)) * (up + f.offset);
}

}  // namespace baton
