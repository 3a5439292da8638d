// Sums of floats whose order does not depend on the width of a vector.
#pragma once

#include "simd.h"

namespace baton {

// Count partial sums. Term i goes to sum i % Count, in ascending order. The sums are then folded
// in halves: sum i takes sum i + Count / 2, and so on.
template <int Count = 64>
class LaneSums {
 public:
  // The sums of the vector of terms that begins with term i.
  BATON_INLINE Floats& at(size_t i) { return parts_[i % Count / kLanes]; }

  float total() const {
    LaneSums folded = *this;
    for (int half = kParts / 2; half; half /= 2)
      for (int i = 0; i < half; ++i) folded.parts_[i] += folded.parts_[i + half];
    return sum_lanes(folded.parts_[0]);
  }

 private:
  static constexpr int kParts = Count / kLanes;
  Floats parts_[kParts] = {};
};

}  // namespace baton
