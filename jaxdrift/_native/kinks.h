// The functions of _numerics/kinks.py and the p-norms, with the same derivatives at their kinks.
#pragma once

#include <string>

#include "dual.h"

namespace jaxdrift {

// tiny^(1/3), epsilon^(3/4) and epsilon^(2/3) of each precision.
template <class T>
constexpr T kNegligible = sizeof(T) == 8 ? 2.8126442852362986e-103 : 2.2737367544323206e-13;
template <class T>
constexpr T kTie = sizeof(T) == 8 ? 1.8189894035458565e-12 : 6.4155305118844185e-06;
template <class T>
constexpr T kRoundingFloor = sizeof(T) == 8 ? 3.666852862501036e-11 : 2.4221817809573368e-05;

template <class T>
PORTABLE Lanes<T> sign(Lanes<T> x) {
  return x != 0 ? with_sign_of(x, in_every_lane(T(1))) : Lanes<T>{};
}

// 0 within `slack` of zero.
template <class T>
PORTABLE Lanes<T> sign(Lanes<T> x, Lanes<T> slack) {
  const Lanes<T> zero{}, one = in_every_lane(T(1));
  return (x > slack ? one : zero) - (x < -slack ? one : zero);
}

template <class T, unsigned kA>
PORTABLE auto magnitude(const Dual<T, kA>& a) {
  return chain(absolute(a.value), a, sign<T>(a.value));
}

template <class T, unsigned kA>
PORTABLE auto root(const Dual<T, kA>& a) {
  const Lanes<T> value = square_root(a.value);
  return chain(value, a, value > kNegligible<T> ? T(0.5) / value : Lanes<T>{});
}

// The largest magnitude. Tied terms share its derivative equally.
template <class T, unsigned... kInputs>
PORTABLE auto largest(const Dual<T, kInputs>&... terms) {
  Lanes<T> most = Lanes<T>{};
  ((most = greater(absolute(terms.value), most)), ...);
  auto tied = [&](Lanes<T> term) { return absolute(term) >= most - kTie<T> * most ? in_every_lane(T(1)) : Lanes<T>{}; };
  const Lanes<T> weight = T(1) / greater((tied(terms.value) + ...), in_every_lane(T(1)));
  return chain(most, (chain(most, terms, tied(terms.value) * sign<T>(terms.value)) + ...), weight);
}

template <class T, unsigned kX, unsigned kWidth>
PORTABLE auto overlap(const Dual<T, kX>& x, const Dual<T, kWidth>& width) {
  const auto inside = width - magnitude(x);
  return where(inside.value > 0, inside, Dual<T>{}) / (kNegligible<T> + width);
}

template <class X, class Width>
PORTABLE auto softened(const X& x, const Width& width) {
  return plus_rarely(absolute(x.value), width.value, magnitude(x), [&] {
    const auto u = overlap(x, width);
    return width * (u * u) * (1.0 / 3 * u);
  });
}

enum class Norm { kOne, kTwo, kInfinity };

// As `PNorm._kernel` spells it.
inline std::string name_of(Norm norm) { return norm == Norm::kOne ? "1" : norm == Norm::kTwo ? "2" : "inf"; }

template <Norm kNorm, class T, unsigned kA, unsigned kB>
PORTABLE auto norm(const Dual<T, kA>& a, const Dual<T, kB>& b) {
  if constexpr (kNorm == Norm::kOne) {
    const Lanes<T> slack = kTie<T> * greater(absolute(a.value), absolute(b.value));
    return chain(absolute(a.value) + absolute(b.value), a, sign<T>(a.value, slack), b, sign<T>(b.value, slack));
  } else if constexpr (kNorm == Norm::kTwo) {
    return root(a * a + b * b);
  } else {
    return largest(a, b);
  }
}

}  // namespace jaxdrift
