// The rules that every device has kernels for.
#pragma once

#include "../rules/rounds.h"
#include "../rules/stencil.h"

namespace jaxdrift {

// Calls f(norm) for each, as a compile-time constant.
template <class F>
void each_norm(F f) {
  unrolled<3>([&](auto number) { f(std::integral_constant<Norm, Norm(decltype(number)::value)>{}); });
}

// Calls f(Rule{}) for each.
template <class F>
void each_rule(F f) {
  f(LineRound{}), f(Euler<Line>{}), f(Euler<SoftenedLine>{});
  each_norm([&](auto norm) {
    constexpr Norm kNorm = decltype(norm)::value;
    f(PlaneRound<kNorm>{}), f(Euler<Plane<kNorm>>{}), f(Euler<SoftenedPlane<kNorm>>{});
  });
}

}  // namespace jaxdrift
