// Recursion (5) for a normal set, as in rounds.py.
#pragma once

#include "../kinks.h"
#include "../step.h"

namespace jaxdrift {

struct LineRound {
  static std::string name() { return "line round"; }
  static std::string fields() { return "skew pull"; }
  enum { kSkew, kPull, kFields };

  static constexpr int kDimension = 1, kTaps = 2;
  static constexpr bool kGrows = true;
  PORTABLE static constexpr Cell tap(int k) { return {0, k}; }

  template <class X>
  PORTABLE static auto next(const X& x) {
    const auto first = at<0, 0>(x);
    const auto second = at<0, 1>(x);
    const auto skew = field<kSkew>(x);
    const auto pull = field<kPull>(x);
    const auto rise = second - first;
    const auto chance = 0.5 + skew;
    // The same value in four operations: the lesser of the mean potentials under a drift to either side. Like the
    // plain mean, it keeps a symmetric potential symmetric to the last bit.
    const auto leftward = first + (chance - pull) * rise;
    const auto rightward = second - (0.5 + -1 * skew - pull) * rise;
    return straight_through(smaller(leftward.value, rightward.value), first + chance * rise - pull * magnitude(rise));
  }
};

template <Norm kNorm>
struct PlaneRound {
  static std::string name() { return "plane round " + name_of(kNorm); }
  static std::string fields() { return "delta to_weights zero_step"; }
  enum { kDelta, kToWeights, kZeroStep = kToWeights + 4, kFields = kZeroStep + 2 };

  static constexpr int kDimension = 2, kTaps = 3;
  static constexpr bool kGrows = true, kTakesRoot = kNorm == Norm::kTwo;
  PORTABLE static constexpr Cell tap(int k) { return {k == 1, k == 2}; }

  template <class X>
  PORTABLE static auto next(const X& x) {
    const auto here = at<0, 0>(x);
    const auto down = at<1, 0>(x) - here;
    const auto across = at<0, 1>(x) - here;
    const auto size = norm<kNorm>(dot<kToWeights>(x, down, across), dot<kToWeights + 2>(x, down, across));
    return here + (dot<kZeroStep>(x, down, across) - field<kDelta>(x) * size);
  }
};

// A stage of stage.h, for a δ that varies. The round before it took the norm of the weights off the first tap.
template <int kAxes>
struct VaryingRound {
  static std::string name() { return kAxes == 1 ? "varying line round" : "varying plane round"; }
  static std::string fields() { return "zero_step delta"; }
  enum { kZeroStep, kScalars = kAxes, kDelta = kScalars, kFields };

  static constexpr int kTaps = kAxes + 1;
  static constexpr Cell tap(int k) { return {k == 2, k == 1}; }

  template <class X>
  static auto next(const X& x) {
    const auto here = at<0, 0>(x);
    const auto of_drift = field<kDelta>(x) * (field<kFields>(x) - here);
    if constexpr (kAxes == 1) {
      return here + (field<kZeroStep>(x) * (at<0, 1>(x) - here) + of_drift);
    } else {
      return here + (dot<kZeroStep>(x, at<1, 0>(x) - here, at<0, 1>(x) - here) + of_drift);
    }
  }
};

}  // namespace jaxdrift
