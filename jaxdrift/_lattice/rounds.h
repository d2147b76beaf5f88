// Recursion (5) for a normal set, as in _games/rounds.py. The coefficients are the leaves of the rule there, in order.
#pragma once

#include "../_native/cone.h"
#include "../_native/kinks.h"

namespace jaxdrift {

struct LineRound {
  static constexpr int kDimension = 1, kTaps = 2, kCoefficients = 2;
  static constexpr bool kGrows = true;
  PORTABLE static Cell tap(int k) { return {0, k}; }

  PORTABLE static auto formula() {
    return [](auto first, auto second, auto skew, auto pull) {
      const auto rise = second - first;
      const auto chance = 0.5 + skew;
      // The same value in four operations: the lesser of the mean potentials under a drift to either side. Like the
      // plain mean, it keeps a symmetric potential symmetric to the last bit.
      const auto leftward = first + (chance - pull) * rise;
      const auto rightward = second - (0.5 + -1 * skew - pull) * rise;
      return straight_through(smaller(leftward.value, rightward.value), first + chance * rise - pull * magnitude(rise));
    };
  }
};

template <Norm kNorm>
struct PlaneRound {
  static constexpr int kDimension = 2, kTaps = 3, kCoefficients = 7;
  static constexpr bool kGrows = true;
  PORTABLE static Cell tap(int k) { return {k == 1, k == 2}; }

  PORTABLE static auto formula() {
    return [](auto here, auto below, auto beside, auto delta, auto w00, auto w01, auto w10, auto w11, auto standstill0,
              auto standstill1) {
      const auto rise0 = below - here;
      const auto rise1 = beside - here;
      const auto size = norm<kNorm>(w00 * rise0 + w01 * rise1, w10 * rise0 + w11 * rise1);
      return here + (standstill0 * rise0 + standstill1 * rise1 - delta * size);
    };
  }
};

}  // namespace jaxdrift
