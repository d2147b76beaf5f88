// The differences of stencil.py, and an Euler step of PDE (12) by any of them.
#pragma once

#include "../kinks.h"
#include "hamiltonian.h"

namespace jaxdrift {

template <class Scheme>
struct Euler : Scheme {
  static constexpr bool kGrows = false;

  template <class X>
  PORTABLE static auto next(const X& x) {
    return at<0, 0>(x) + hamiltonian<Scheme>(x);
  }
};

// The centred differences in a direction.
template <int kRow, int kColumn, class X>
PORTABLE auto rise_along(const X& x) {
  return at<kRow, kColumn>(x) - at<-kRow, -kColumn>(x);
}
template <int kRow, int kColumn, class X>
PORTABLE auto bend_along(const X& x) {
  return (at<kRow, kColumn>(x) + at<-kRow, -kColumn>(x)) - 2 * at<0, 0>(x);
}

struct Line : Terms<1> {
  static std::string name() { return "line stencil"; }
  static constexpr int kDimension = 1, kTaps = 3, kFields = kTerms;
  PORTABLE static constexpr Cell tap(int k) { return {0, k - 1}; }

  template <class X>
  PORTABLE static auto rise(const X& x) {
    return rise_along<0, 1>(x);
  }
  template <class X>
  PORTABLE static auto transport(const X& x) {
    return 0.5 * field<kDrift>(x) * rise(x);
  }
  template <class X>
  PORTABLE static auto spreading(const X& x) {
    return field<kDiffusivity>(x) * bend_along<0, 1>(x);
  }
  template <class X>
  PORTABLE static auto norm_of_weights(const X& x) {
    return magnitude(rise(x));
  }
};

struct SoftenedLine : Line {
  static std::string name() { return "softened line stencil"; }
  static std::string fields() { return Line::fields() + " peclet"; }
  enum { kPeclet = kTerms, kFields };

  template <class X>
  PORTABLE static auto norm_of_weights(const X& x) {
    const auto bend = bend_along<0, 1>(x);
    const auto size = magnitude(rise(x));
    return plus_rarely(size.value, (2 * magnitude(bend)).value, size, [&] {
      const auto u = overlap(0.5 * rise(x), magnitude(bend));
      const auto missed = -2.0 / 3 + u * (5.0 / 3 + u * (-1.0 / 3 + u * (-1 + 4.0 / 9 * u)));
      return 2 * u * u * (magnitude(bend) * (1.0 / 3 * u) + field<kPeclet>(x) * bend * missed);
    });
  }
};

template <Norm kNorm>
struct Plane : Terms<2> {
  static std::string name() { return "plane stencil " + name_of(kNorm); }
  static constexpr int kDimension = 2, kTaps = 5, kFields = kTerms;
  static constexpr bool kTakesRoot = kNorm == Norm::kTwo;

  // The centre, the pair of neighbours along each axis, and the pair along each diagonal.
  PORTABLE static constexpr Cell tap(int k) {
    constexpr Cell kOffsets[] = {{0, 0}, {1, 0}, {-1, 0}, {0, 1}, {0, -1}, {1, 1}, {-1, -1}, {1, -1}, {-1, 1}};
    return kOffsets[k];
  }

  template <int kAxis, class X>
  PORTABLE static auto weight(const X& x) {
    return dot<kToWeights + 2 * kAxis>(x, rise_along<1, 0>(x), rise_along<0, 1>(x));
  }
  template <class X>
  PORTABLE static auto spreading(const X& x) {
    return dot<kDiffusivity>(x, bend_along<1, 0>(x), bend_along<0, 1>(x));
  }
  template <class X>
  PORTABLE static auto norm_of_weights(const X& x) {
    return norm<kNorm>(weight<0>(x), weight<1>(x));
  }
};

// A linear form in the weights, and how much it changes from one cell to the next along each axis.
template <class Value, class Down, class Across>
struct Form {
  Value value;
  Down down;
  Across across;
};

template <class Value, class Down, class Across>
PORTABLE Form<Value, Down, Across> form(Value value, Down down, Across across) {
  return {value, down, across};
}

// The kinks of the norm are averaged over a cell, as by `PNorm._cell_mean`.
template <Norm kNorm>
struct SoftenedPlane : Plane<kNorm> {
  using Base = Plane<kNorm>;
  static std::string name() { return "softened " + Base::name(); }
  static constexpr int kTaps = kNorm == Norm::kTwo ? 5 : 9, kToWeights = Base::kToWeights;

  template <class X>
  PORTABLE static auto norm_of_weights(const X& x) {
    const auto down = bend_along<1, 0>(x);
    const auto across = bend_along<0, 1>(x);
    if constexpr (kNorm == Norm::kTwo) {
      const auto unit_down = norm<kNorm>(field<kToWeights>(x), field<kToWeights + 2>(x));
      const auto unit_across = norm<kNorm>(field<kToWeights + 1>(x), field<kToWeights + 3>(x));
      return softened(Base::norm_of_weights(x), largest(2 * unit_down * down, 2 * unit_across * across));
    } else {
      const auto twist = 0.25 * ((at<1, 1>(x) + at<-1, -1>(x)) - (at<1, -1>(x) + at<-1, 1>(x)));
      const auto slopes = 0.5 * (magnitude(rise_along<1, 0>(x)) + magnitude(rise_along<0, 1>(x)));
      const auto scale = largest(stop_gradient(field<kToWeights>(x)), stop_gradient(field<kToWeights + 1>(x)),
                                 stop_gradient(field<kToWeights + 2>(x)), stop_gradient(field<kToWeights + 3>(x))) *
                         stop_gradient(slopes + magnitude(down) + magnitude(across));
      const auto first =
          form(0.5 * Base::template weight<0>(x), dot<kToWeights>(x, down, twist), dot<kToWeights>(x, twist, across));
      const auto second = form(0.5 * Base::template weight<1>(x), dot<kToWeights + 2>(x, down, twist),
                               dot<kToWeights + 2>(x, twist, across));
      return 2 * softened_polygon(first, second, scale);
    }
  }

 private:
  template <class First, class Second, class T>
  PORTABLE static auto softened_polygon(const First& first, const Second& second, const Dual<T>& scale) {
    const Dual<T> floor = kRoundingFloor<T> * scale;
    auto size = [&](auto f) { return softened(f.value, largest(floor, f.down, f.across)); };
    if constexpr (kNorm == Norm::kOne) {
      return size(first) + size(second);
    } else {
      auto negated = [](auto f) { return form(-1 * f.value, -1 * f.down, -1 * f.across); };
      auto maximum = [&](auto a, auto b) {
        const auto gap = form(a.value - b.value, a.down - b.down, a.across - b.across);
        const auto leads = gap.value.value > floor.value;
        return form(0.5 * (a.value + b.value + size(gap)), where(leads, a.down, b.down),
                    where(leads, a.across, b.across));
      };
      return maximum(maximum(maximum(first, second), negated(first)), negated(second)).value;
    }
  }
};

}  // namespace jaxdrift
