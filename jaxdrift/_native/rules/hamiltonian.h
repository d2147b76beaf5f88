// The right side of PDE (12), as in hamiltonian.py. Lengths are in cells, and the step's duration is multiplied in.
#pragma once

#include <string>

#include "../step.h"

namespace jaxdrift {

// The fields of a `Hamiltonian`. A scheme's own come after them.
template <int kDimension>
struct Terms;

// On a line, any norm comes down to a multiple of |φ′| and a drift.
template <>
struct Terms<1> {
  static std::string fields() { return "diffusivity delta drift"; }
  enum { kDiffusivity, kDelta, kDrift, kTerms };
  static constexpr bool kHasDrift = true;
};

template <>
struct Terms<2> {
  static std::string fields() { return "diffusivity delta to_weights"; }
  enum { kDiffusivity, kDelta = kDiffusivity + 2, kToWeights, kTerms = kToWeights + 4 };
  static constexpr bool kHasDrift = false;
};

// Each has an entry for every cell.
template <int kDimension>
struct VaryingTerms {
  static std::string fields() { return "diffusivity delta drift"; }
  enum { kDiffusivity, kDelta = kDimension, kDrift, kTerms = kDrift + kDimension };
  static constexpr bool kHasDrift = true;
};

// The scheme supplies ½ tr(D∇²φ) as `spreading`, b·∇φ as `transport`, and `norm_of_weights`. The last is taken across
// two cells. Halving δ in its place moves a multiplication out of the loop over cells.
template <class Scheme, class X>
PORTABLE auto hamiltonian(const X& x) {
  const auto of_game = Scheme::spreading(x) - 0.5 * field<Scheme::kDelta>(x) * Scheme::norm_of_weights(x);
  if constexpr (Scheme::kHasDrift) {
    return of_game + Scheme::transport(x);
  } else {
    return of_game;
  }
}

}  // namespace jaxdrift
