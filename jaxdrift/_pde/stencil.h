// An Euler step of PDE (12), as in stencil.py. The coefficients are the leaves of the rule there, in order.
#pragma once

#include "../_native/cone.h"
#include "../_native/kinks.h"

namespace jaxdrift {

template <bool kSoften>
struct LineStencil {
  static constexpr int kDimension = 1, kTaps = 3, kCoefficients = kSoften ? 4 : 3;
  static constexpr bool kGrows = false;
  PORTABLE static Cell tap(int k) { return {0, k - 1}; }

  PORTABLE static auto formula() {
    return [](auto behind, auto centre, auto ahead, auto diffusivity, auto downhill, auto steady, auto... peclet) {
      const auto rise = ahead - behind;
      const auto bend = (ahead + behind) - 2 * centre;
      return centre + (diffusivity * bend - 0.5 * steady * rise - 0.5 * downhill * size(rise, bend, peclet...));
    };
  }

  // Twice the size of the slope.
  template <class Rise, class Bend>
  PORTABLE static auto size(const Rise& rise, const Bend&) {
    return magnitude(rise);
  }

  template <class Rise, class Bend, class Peclet>
  PORTABLE static auto size(const Rise& rise, const Bend& bend, const Peclet& peclet) {
    return plus_rarely((magnitude(rise) - 2 * magnitude(bend)).value, magnitude(rise), [&] {
      const auto u = overlap(0.5 * rise, magnitude(bend));
      const auto missed = -2.0 / 3 + u * (5.0 / 3 + u * (-1.0 / 3 + u * (-1 + 4.0 / 9 * u)));
      return 2 * u * u * (magnitude(bend) * (1.0 / 3 * u) + peclet * bend * missed);
    });
  }
};

// A linear form in the weights, and how much it changes from one cell to the next along each axis.
template <class Value, class Change0, class Change1>
struct Form {
  Value value;
  Change0 change0;
  Change1 change1;
};

template <class Value, class Change0, class Change1>
PORTABLE Form<Value, Change0, Change1> form(Value value, Change0 change0, Change1 change1) {
  return {value, change0, change1};
}

template <Norm kNorm, bool kSoften>
struct PlaneStencil {
  static constexpr int kDimension = 2, kTaps = kSoften && kNorm != Norm::kTwo ? 9 : 5, kCoefficients = 7;
  static constexpr bool kGrows = false;

  // The centre, the pair of neighbours along each axis, and the pair along each diagonal.
  PORTABLE static Cell tap(int k) {
    const int pair = (k + 1) / 2, side = k % 2 ? 1 : -1;
    return {pair == 1 || pair > 2 ? side : 0, pair == 4 ? -side : pair > 1 ? side : 0};
  }

  PORTABLE static auto formula() {
    if constexpr (kTaps == 5) {
      return [](auto centre, auto a0, auto b0, auto a1, auto b1, auto... coefficients) {
        return step(centre, a0, b0, a1, b1, stop_gradient(centre), coefficients...);
      };
    } else {
      return [](auto centre, auto a0, auto b0, auto a1, auto b1, auto a2, auto b2, auto a3, auto b3,
                auto... coefficients) {
        return step(centre, a0, b0, a1, b1, 0.25 * ((a2 + b2) - (a3 + b3)), coefficients...);
      };
    }
  }

  // `twist` is the mixed second difference, which only the softened 1-norm and ∞-norm read.
  template <class... Arguments>
  PORTABLE static auto step(const Arguments&... arguments) {
    return [](auto centre, auto ahead0, auto behind0, auto ahead1, auto behind1, [[maybe_unused]] auto twist,
              auto spreading0, auto spreading1, auto pull, auto w00, auto w01, auto w10, auto w11) {
      const auto slope0 = 0.5 * (ahead0 - behind0);
      const auto slope1 = 0.5 * (ahead1 - behind1);
      const auto bend0 = (ahead0 + behind0) - 2 * centre;
      const auto bend1 = (ahead1 + behind1) - 2 * centre;
      const auto weight0 = w00 * slope0 + w01 * slope1;
      const auto weight1 = w10 * slope0 + w11 * slope1;
      auto advance = [&](auto size) { return centre + (spreading0 * bend0 + spreading1 * bend1 - pull * size); };

      if constexpr (!kSoften) {
        return advance(norm<kNorm>(weight0, weight1));
      } else if constexpr (kNorm == Norm::kTwo) {
        const auto width = largest(norm<kNorm>(w00, w10) * bend0, norm<kNorm>(w01, w11) * bend1);
        return advance(softened(norm<kNorm>(weight0, weight1), width));
      } else {
        const auto sizes = magnitude(slope0) + magnitude(slope1) + magnitude(bend0) + magnitude(bend1);
        return advance(softened_polygon(form(weight0, w00 * bend0 + w01 * twist, w00 * twist + w01 * bend1),
                                        form(weight1, w10 * bend0 + w11 * twist, w10 * twist + w11 * bend1),
                                        stop_gradient(largest(w00, w01, w10, w11) * sizes)));
      }
    }(arguments...);
  }

  template <class First, class Second, class T>
  PORTABLE static auto softened_polygon(const First& first, const Second& second, const Dual<T>& scale) {
    const Dual<T> floor = kRoundingFloor<T> * scale;
    auto size = [&](auto f) { return softened(f.value, largest(floor, f.change0, f.change1)); };
    if constexpr (kNorm == Norm::kOne) {
      return size(first) + size(second);
    } else {
      auto negated = [](auto f) { return form(-1 * f.value, -1 * f.change0, -1 * f.change1); };
      auto maximum = [&](auto a, auto b) {
        const auto gap = form(a.value - b.value, a.change0 - b.change0, a.change1 - b.change1);
        const auto leads = gap.value.value > floor.value;
        return form(0.5 * (a.value + b.value + size(gap)), where(leads, a.change0, b.change0),
                    where(leads, a.change1, b.change1));
      };
      return maximum(maximum(maximum(first, second), negated(first)), negated(second)).value;
    }
  }
};

}  // namespace jaxdrift
