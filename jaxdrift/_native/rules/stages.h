// The stages of stages.py.
#pragma once

#include "stencil.h"
#include "stopping.h"

namespace jaxdrift {

template <int kAxes>
struct AxisTaps {
  static constexpr int kDimension = kAxes, kTaps = 2 * kAxes + 1;
  static constexpr Cell tap(int k) {
    constexpr Cell kOffsets[] = {{0, 0}, {0, 1}, {0, -1}, {1, 0}, {-1, 0}};
    return kOffsets[k];
  }
  static std::string shape() { return kAxes == 1 ? "line" : "plane"; }
};

// The rule before it took the norm of the weights off each cell, and did nothing else.
template <int kAxes>
struct Varying : AxisTaps<kAxes>, VaryingTerms<kAxes> {
  using Named = VaryingTerms<kAxes>;
  static std::string name() { return "varying " + AxisTaps<kAxes>::shape(); }
  static constexpr int kScalars = 0, kFields = Named::kTerms;

  template <class X>
  static auto spreading(const X& x) {
    if constexpr (kAxes == 1) {
      return field<Named::kDiffusivity>(x) * bend_along<0, 1>(x);
    } else {
      return dot<Named::kDiffusivity>(x, bend_along<1, 0>(x), bend_along<0, 1>(x));
    }
  }
  template <class X>
  static auto norm_of_weights(const X& x) {
    return 2 * (at<0, 0>(x) - field<kFields>(x));
  }
  template <class X>
  static auto transport(const X& x) {
    if constexpr (kAxes == 1) {
      return 0.5 * field<Named::kDrift>(x) * rise_along<0, 1>(x);
    } else {
      return 0.5 * dot<Named::kDrift>(x, rise_along<1, 0>(x), rise_along<0, 1>(x));
    }
  }
};

struct VaryingChoice {
  static std::string name() { return "varying line choice"; }
  static std::string fields() { return "softening half_range skew"; }
  enum { kSoftening, kScalars, kHalfRange = kScalars, kSkew, kFields };

  static constexpr int kTaps = 5;
  static constexpr Cell tap(int k) { return {0, k - 2}; }

  template <class X>
  static auto next(const X& x) {
    const auto rise = rise_along<0, 1>(x);
    const auto width = 0.5 * field<kSoftening>(x) * magnitude(rise_along<0, 2>(x) - 2 * rise);
    const auto bend = bend_along<0, 1>(x) - 0.5 * field<kSkew>(x) * rise;
    return field<kFields>(x) + field<kHalfRange>(x) * softened(bend, width);
  }
};

template <int kAxes>
struct Edges : AxisTaps<kAxes> {
  static std::string name() { return AxisTaps<kAxes>::shape() + " edges"; }
  static std::string fields() { return "from_edge from_neighbour"; }
  enum { kScalars, kFromEdge = kScalars, kFromNeighbour = kAxes, kFields = 2 * kAxes };

  template <int kAxis, int kRow, int kColumn, class X>
  static auto chord(const X& x) {
    const auto one = at<kRow, kColumn>(x);
    const auto other = at<-kRow, -kColumn>(x);
    return field<kFromEdge + kAxis>(x) + field<kFromNeighbour + kAxis>(x) * where(one.value < other.value, one, other);
  }

  template <class X>
  static auto next(const X& x) {
    if constexpr (kAxes == 1) {
      return stop_or_go_on(chord<0, 0, 1>(x), field<kFields>(x));
    } else {
      return stop_or_go_on(chord<1, 0, 1>(x), stop_or_go_on(chord<0, 1, 0>(x), field<kFields>(x)));
    }
  }
};

}  // namespace jaxdrift
