// Elementary functions of doubles, good to about 1e-12. They use only IEEE's basic operations,
// unfused, because libm's last bits differ between platforms.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

namespace baton::elementary {

constexpr double kLn2 = 0.6931471805599453;

// Rounds a double of magnitude below 2^51, ties to even.
inline double nearest(double x) { return (x + 0x1.8p52) - 0x1.8p52; }

// x is first held within 700 of zero.
inline double exp(double x) {
  x = std::clamp(x, -700., 700.);
  double n = nearest(x * (1 / kLn2)), r = x - n * kLn2, series = 1;
#pragma GCC unroll 16
  for (int k = 11; k > 0; --k) series = 1 + series * (r * (1. / k));
  return series * std::bit_cast<double>((std::bit_cast<uint64_t>(n + 0x1.8p52) + 1023) << 52);
}

// log((1 + z) / (1 - z)), for z from 0 to 1/3.
inline double log_of_ratio(double z) {
  double series = 0;
#pragma GCC unroll 16
  for (int k = 25; k > 0; k -= 2) series = 2. / k + series * (z * z);
  return series * z;
}

// x must be normal and positive.
inline double log(double x) {
  int64_t bits = std::bit_cast<int64_t>(x), n = (bits >> 52) - 1023;
  double fraction = std::bit_cast<double>(bits - (n << 52));
  return n * kLn2 + log_of_ratio((fraction - 1) / (fraction + 1));
}

// log(1 + e^x)
inline double softplus(double x) {
  double small = exp(x < 0 ? x : -x);
  return std::max(x, 0.) + log_of_ratio(small / (2 + small));
}

// Returns the cosine and the sine of an angle of magnitude below 2^26.
inline std::pair<double, double> cos_sin(double angle) {
  double quarters = nearest(angle * 0.6366197723675814);
  double r = (angle - quarters * 0x1.921fb5p0) - quarters * 0x1.110b4611a6263p-26;  // pi / 2
  double cos = 1, sin = 1;
#pragma GCC unroll 16
  for (int k = 14; k > 0; k -= 2) {
    cos = 1 - cos * (r * r * (1. / (k * (k - 1))));
    sin = 1 - sin * (r * r * (1. / (k * (k + 1))));
  }
  sin *= r;
  auto quadrant = static_cast<int64_t>(quarters);
  if (quadrant & 1) cos = -std::exchange(sin, cos);
  return quadrant & 2 ? std::pair(-cos, -sin) : std::pair(cos, sin);
}

}  // namespace baton::elementary
