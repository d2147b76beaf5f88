// Numbers that carry their derivatives, so that one formula serves the value, the tangent and the adjoint.
#pragma once

#include <type_traits>
#include <utility>

#include "lanes.h"

namespace jaxdrift {

constexpr int count_bits(unsigned bits) { return bits ? (bits & 1) + count_bits(bits >> 1) : 0; }

// Calls f(0), ..., f(kCount - 1), with each index as a compile-time constant.
template <class F, int... kIndex>
PORTABLE void unrolled([[maybe_unused]] F f, std::integer_sequence<int, kIndex...>) {
  (f(std::integral_constant<int, kIndex>{}), ...);
}
template <int kCount, class F>
PORTABLE void unrolled(F f) {
  unrolled(f, std::make_integer_sequence<int, kCount>{});
}

// Bit k of `kInputs` says that the number depends on input k. Derivatives that are known to be zero cost nothing, and
// with no inputs this is a plain number.
template <class T, unsigned kInputs = 0>
struct Dual {
  Lanes<T> value;
  Lanes<T> partials[kInputs ? count_bits(kInputs) : 1];

  template <int k>
  static constexpr int kPlace = count_bits(kInputs & ((1u << k) - 1));
};

// The derivative in input k.
template <int k, class T, unsigned kInputs>
PORTABLE Lanes<T> partial([[maybe_unused]] const Dual<T, kInputs>& number) {
  if constexpr (kInputs >> k & 1) {
    return number.partials[Dual<T, kInputs>::template kPlace<k>];
  } else {
    return Lanes<T>{};
  }
}

constexpr int width_of(unsigned bits) { return bits ? 1 + width_of(bits >> 1) : 0; }

// The chain rule: a function of a and b that has this value and these two derivatives.
template <class T, unsigned kA, unsigned kB, class DA, class DB>
PORTABLE auto chain(Lanes<T> value, const Dual<T, kA>& a, DA by_a, const Dual<T, kB>& b, DB by_b) {
  using Result = Dual<T, kA | kB>;
  Result result{value, {}};
  unrolled<width_of(kA | kB)>([&](auto input) {
    constexpr int k = decltype(input)::value, in_a = Dual<T, kA>::template kPlace<k>;
    constexpr int in_b = Dual<T, kB>::template kPlace<k>, place = Result::template kPlace<k>;
    if constexpr ((kA & kB) >> k & 1) {
      result.partials[place] = by_a * a.partials[in_a] + by_b * b.partials[in_b];
    } else if constexpr (kA >> k & 1) {
      result.partials[place] = by_a * a.partials[in_a];
    } else if constexpr (kB >> k & 1) {
      result.partials[place] = by_b * b.partials[in_b];
    }
  });
  return result;
}

template <class T, unsigned kA, class DA>
PORTABLE auto chain(Lanes<T> value, const Dual<T, kA>& a, DA by_a) {
  return chain(value, a, by_a, Dual<T>{}, T(0));
}

template <class T, unsigned kA, unsigned kB>
PORTABLE auto operator+(const Dual<T, kA>& a, const Dual<T, kB>& b) {
  return chain(a.value + b.value, a, T(1), b, T(1));
}
template <class T, unsigned kA, unsigned kB>
PORTABLE auto operator-(const Dual<T, kA>& a, const Dual<T, kB>& b) {
  return chain(a.value - b.value, a, T(1), b, T(-1));
}
template <class T, unsigned kA, unsigned kB>
PORTABLE auto operator*(const Dual<T, kA>& a, const Dual<T, kB>& b) {
  return chain(a.value * b.value, a, b.value, b, a.value);
}
template <class T, unsigned kA, unsigned kB>
PORTABLE auto operator/(const Dual<T, kA>& a, const Dual<T, kB>& b) {
  const Lanes<T> reciprocal = T(1) / b.value, ratio = a.value / b.value;
  return chain(ratio, a, reciprocal, b, -ratio * reciprocal);
}
template <class T, unsigned kA>
PORTABLE auto operator+(double a, const Dual<T, kA>& b) {
  return chain(T(a) + b.value, b, T(1));
}
template <class T, unsigned kA>
PORTABLE auto operator*(double a, const Dual<T, kA>& b) {
  return chain(T(a) * b.value, b, T(a));
}

template <class T, unsigned kA>
PORTABLE Dual<T> stop_gradient(const Dual<T, kA>& a) {
  return {a.value, {}};
}

// `value`, with the derivatives of `original`.
template <class T, unsigned kA>
PORTABLE auto straight_through(Lanes<T> value, const Dual<T, kA>& original) {
  return chain(value, original, T(1));
}

template <class Mask, class T, unsigned kA, unsigned kB>
PORTABLE auto where(Mask condition, const Dual<T, kA>& a, const Dual<T, kB>& b) {
  const Lanes<T> zero{}, one = in_every_lane(T(1));
  return chain(condition ? a.value : b.value, a, condition ? one : zero, b, condition ? zero : one);
}

// base + term(), for a costly term that is zero unless `size` is less than `width`.
template <class V, class Base, class Term>
PORTABLE auto plus_rarely(V size, V width, const Base& base, Term term) {
  if (__builtin_expect(any_less(size, width), 0)) return base + term();
  using T = std::decay_t<decltype(lane_sum(base.value))>;
  return chain(base.value, base, T(1), decltype(term()){}, T(1));
}

}  // namespace jaxdrift
