// The rules that every device has kernels for.
#pragma once

#include "../_games/rounds.h"
#include "../_pde/stencil.h"

namespace jaxdrift {

// Calls f(Rule{}) for each.
template <class F>
void each_rule(F f) {
  f(LineRound{}), f(Euler<Line>{}), f(Euler<SoftenedLine>{});
  unrolled<3>([&](auto number) {
    constexpr Norm kNorm = Norm(decltype(number)::value);
    f(PlaneRound<kNorm>{}), f(Euler<Plane<kNorm>>{}), f(Euler<SoftenedPlane<kNorm>>{});
  });
}

}  // namespace jaxdrift
