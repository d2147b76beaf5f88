// The right side of PDE (12), as in hamiltonian.py. Lengths are in cells, and the step's duration is multiplied in.
#pragma once

#include <string>

#include "../_native/step.h"

namespace jaxdrift {

// The fields of a `Hamiltonian`. A scheme's own come after them.
template <int kDimension>
struct Terms;

// On a line, any norm comes down to a multiple of |φ′| and a drift.
template <>
struct Terms<1> {
  static std::string fields() { return "diffusivity delta drift"; }
  enum { kDiffusivity, kDelta, kDrift, kTerms };
};

template <>
struct Terms<2> {
  static std::string fields() { return "diffusivity delta to_weights"; }
  enum { kDiffusivity, kDelta = kDiffusivity + 2, kToWeights, kTerms = kToWeights + 4 };
};

// The scheme supplies ½ tr(D∇²φ) as `spreading`, the slope as `rise`, and `norm_of_weights`. The last two are taken
// across two cells. Halving their coefficients in their place moves a multiplication out of the loop over cells.
template <class Scheme, class X>
PORTABLE auto hamiltonian(const X& x) {
  const auto of_game = Scheme::spreading(x) - 0.5 * field<Scheme::kDelta>(x) * Scheme::norm_of_weights(x);
  if constexpr (Scheme::kDimension == 1) {
    return of_game + 0.5 * field<Scheme::kDrift>(x) * Scheme::rise(x);
  } else {
    return of_game;
  }
}

}  // namespace jaxdrift
