#include "elementary.h"

#include <bit>
#include <cstdint>

namespace baton {

CosSin cos_sin(double angle) {
  // Pi / 2 in three parts. The first two are short, so their products with `quarters` are exact.
  constexpr double kHigh = 0x1.921fb58p+0, kMiddle = -0x1.dde9740p-27, kLow = 0x1.1a62633145c07p-54;
  constexpr double kRounder = 0x1.8p52;  // adding it leaves the rounded integer in the low bits
  double shifted = angle / (kHigh + kMiddle) + kRounder, quarters = shifted - kRounder;
  double x = angle - quarters * kHigh - quarters * kMiddle - quarters * kLow;
  double cos = 1, sin = 1;
#pragma GCC unroll 8
  for (int n = 16; n > 0; n -= 2) {  // Taylor's series
    cos = 1 - cos * (x * x * (1.0 / (n * (n - 1))));
    sin = 1 - sin * (x * x * (1.0 / (n * (n + 1))));
  }
  sin *= x;
  switch (std::bit_cast<uint64_t>(shifted) & 3) {
    case 0: return {cos, sin};
    case 1: return {-sin, cos};
    case 2: return {-cos, -sin};
    default: return {sin, -cos};
  }
}

double logarithm(double x) {
  constexpr double kLn2 = 0.6931471805599453, kRootHalf = 0.7071067811865476;
  int64_t bits = std::bit_cast<int64_t>(x), exponent = (bits - std::bit_cast<int64_t>(kRootHalf)) >> 52;
  double near_one = std::bit_cast<double>(bits - exponent * (int64_t(1) << 52));
  double z = (near_one - 1) / (near_one + 1), series = 0;
#pragma GCC unroll 11
  for (int n = 21; n > 0; n -= 2) series = series * (z * z) + 1.0 / n;  // atanh(z) / z
  return 2 * z * series + double(exponent) * kLn2;
}

}  // namespace baton
