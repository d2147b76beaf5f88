// What is paid before the deadline, as in stopping.py.
#pragma once

#include "../kinks.h"
#include "../step.h"

namespace jaxdrift {

struct WithoutTaps {
  static constexpr int kTaps = 0;
  static constexpr Cell tap(int) { return {}; }
};

struct Payments : WithoutTaps {
  static std::string name() { return "payments"; }
  static std::string fields() { return "survival paid"; }
  enum { kSurvival, kScalars, kPaid = kScalars, kFields };

  template <class X>
  static auto next(const X& x) {
    return field<kSurvival>(x) * field<kFields>(x) + field<kPaid>(x);
  }
};

// At a tie the game goes on.
template <class GoingOn, class Stopping>
auto stop_or_go_on(const Stopping& stopping, const GoingOn& going_on) {
  return where(stopping.value > going_on.value, stopping, going_on);
}

struct Obstacle : WithoutTaps {
  static std::string name() { return "obstacle"; }
  static std::string fields() { return "losses"; }
  enum { kScalars, kLosses = kScalars, kFields };

  template <class X>
  static auto next(const X& x) {
    return stop_or_go_on(field<kLosses>(x), field<kFields>(x));
  }
};

struct MovingObstacle : WithoutTaps {
  static std::string name() { return "moving obstacle"; }
  static std::string fields() { return "losses slope"; }
  enum { kScalars, kLosses = kScalars, kSlope, kFields, kRound };

  template <class X>
  static auto next(const X& x) {
    return stop_or_go_on(field<kLosses>(x) + stop_gradient(field<kRound>(x)) * field<kSlope>(x), field<kFields>(x));
  }
};

}  // namespace jaxdrift
