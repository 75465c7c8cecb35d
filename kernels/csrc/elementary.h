// Functions whose bits no libm decides. They use only float64's +, -, * and /, and are within 1e-15.
#pragma once

namespace baton {

struct Turn {
  double cos, sin;
};

Turn turn(double angle);  // of an angle from 0 up, accurate below 2^26
double logarithm(double x);  // the natural one, of a positive normal number

}  // namespace baton
