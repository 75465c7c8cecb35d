// cos, sin and log without libm, whose bits differ between hosts. They use only +, -, * and /, and are within 1e-15.
#pragma once

namespace baton {

struct CosSin {
  double cos, sin;
};

CosSin cos_sin(double angle);  // accurate for angles in [0, 2^26)
double logarithm(double x);  // the natural logarithm of a positive normal number

}  // namespace baton
