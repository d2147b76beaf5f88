// One step of any local rule: its value, its tangent and its adjoint.
//
// A rule has a dimension, `kTaps` cells that it reads at the offsets `tap(k)`, `kCoefficients`, and a `formula()` whose
// arguments are the taps and then the coefficients.
#pragma once

#include "dual.h"
#include "sheet.h"

namespace jaxdrift {

// The formula of argument(0), argument(1), ...
template <class Rule, class F, int... k>
PORTABLE auto evaluate(F argument, std::integer_sequence<int, k...>) {
  return Rule::formula()(argument(std::integral_constant<int, k>{})...);
}
template <class Rule, class F>
PORTABLE auto evaluate(F argument) {
  return evaluate<Rule>(argument, std::make_integer_sequence<int, Rule::kTaps + Rule::kCoefficients>{});
}

template <class Rule, class T>
class Step {
  static constexpr int kTaps = Rule::kTaps, kCoefficients = Rule::kCoefficients, kDimension = Rule::kDimension;
  static constexpr int kStride = kLanes<T>;

  // The arguments of the formula on one sheet.
  struct Arguments {
    Sheet<T> sheet;
    Lanes<T> coefficients[kCoefficients];

    PORTABLE Arguments(Sheet<T> from, Box box, const T* numbers) : sheet(aligned(from, box)) {
      unrolled<kCoefficients>([&](auto k) { coefficients[k] = in_every_lane(numbers[k]); });
    }

    template <int k>
    PORTABLE Lanes<T> at(std::integral_constant<int, k>, int row, int column) const {
      if constexpr (k < kTaps) {
        return load(&sheet(row + Rule::tap(k).row, column + Rule::tap(k).column));
      } else {
        return coefficients[k - kTaps];
      }
    }
  };

  // The same sheet, indexed from the first cell of another box.
  PORTABLE static Sheet<T> aligned(Sheet<T> sheet, Box box) {
    return {&sheet(box.rows.first - sheet.box.rows.first, box.columns.first - sheet.box.columns.first), sheet.pitch,
            box};
  }

  // Whole vectors run past the end of a row. What they leave there stays finite, and no cell of the box reads it.
  template <class Team, class F>
  PORTABLE static void each_vector(const Team& team, Box box, F f) {
    if constexpr (kDimension == 1) {
      team.along_line(box.columns.size, kStride, f);
    } else {
      team.each(box.rows.size, box.columns.size, kStride, f);
    }
    team.sync();
  }

 public:
  template <class Team>
  PORTABLE static void value(const Team& team, const T* coefficients, Sheet<T> from, Sheet<T> to) {
    const Arguments x(from, to.box, coefficients);
    each_vector(team, to.box, [&](int row, int column) {
      store(&to(row, column), evaluate<Rule>([&](auto k) { return Dual<T>{x.at(k, row, column), {}}; }).value);
    });
    fill_ghosts<kDimension>(team, to);
  }

  template <class Team>
  PORTABLE static void tangent(const Team& team, const T* coefficients, const T* d_coefficients, Sheet<T> from,
                               Sheet<T> d_from, Sheet<T> to, Sheet<T> d_to) {
    const Arguments x(from, to.box, coefficients), dx(d_from, to.box, d_coefficients);
    each_vector(team, to.box, [&](int row, int column) {
      const auto result =
          evaluate<Rule>([&](auto k) { return Dual<T, 1>{x.at(k, row, column), {dx.at(k, row, column)}}; });
      store(&to(row, column), result.value);
      store(&d_to(row, column), result.partials[0]);
    });
    fill_ghosts<kDimension>(team, to);
    fill_ghosts<kDimension>(team, d_to);
  }

  // Takes `mass`, the gradient in the step's result, to the gradient in `from`, and adds that in the coefficients to
  // `sums`. Each cell posts what it owes its taps in `flows`, which are `apart` numbers apart, and each tap then
  // collects, so that no two threads write to one place. `mass` and `flows` are zero beyond the box, which only ever
  // grows.
  template <class Team>
  PORTABLE static void adjoint(const Team& team, const T* coefficients, Sheet<T> from, Sheet<T>& mass,
                               [[maybe_unused]] T* flows, [[maybe_unused]] size_t apart, Lanes<T>* sums) {
    const Arguments x(from, mass.box, coefficients);
    const Sheet<T> masses = mass;
    Lanes<T> running[kCoefficients] = {};
    if constexpr (kTaps == 2 && kStride > 1) {
      const int size = from.box.columns.size + 1, shift = mass.box.columns.first - from.box.columns.first;
      if (shift < 0) in_one_pass<-1>(x, masses, size, running);
      if (shift == 0) in_one_pass<0>(x, masses, size, running);
      if (shift > 0) in_one_pass<1>(x, masses, size, running);
    } else {
      const Sheet<T> posted{flows, mass.pitch, mass.box}, owed = aligned(posted, from.box);
      each_vector(team, mass.box, [&](int row, int column) {
        const Debts debts(x, masses, row, column, running);
        unrolled<kTaps>([&](auto k) { store(&posted(row, column) + k * apart, debts.to_tap[k]); });
      });
      constexpr int kGhostRows = kDimension - 1;
      const Box with_ghosts{{0, from.box.rows.size + 2 * kGhostRows}, {0, from.box.columns.size + kStride + 1}};
      each_vector(team, with_ghosts, [=](int i, int j) {
        const int row = i - kGhostRows, column = j - kStride;
        Lanes<T> collected = -Lanes<T>{};
        unrolled<kTaps>([&](auto k) {
          collected += load(&owed(row - Rule::tap(k).row, column - Rule::tap(k).column) + k * apart);
        });
        store(&masses(row, column), collected);
      });
    }
    unrolled<kCoefficients>([&](auto k) { sums[k] += running[k]; });
    mass.box = from.box;
    fold_ghosts<kDimension>(team, mass);
  }

 private:
  // How the mass of some cells divides among their taps.
  struct Debts {
    Lanes<T> to_tap[kTaps];

    PORTABLE Debts(const Arguments& x, Sheet<T> masses, int row, int column, Lanes<T>* sums) {
      const Lanes<T> here = load(&masses(row, column));
      const auto result = evaluate<Rule>(
          [&](auto k) { return Dual<T, 1u << decltype(k)::value>{x.at(k, row, column), {in_every_lane(T(1))}}; });
      static_assert(sizeof result.partials == (kTaps + kCoefficients) * sizeof here,
                    "a formula must use every argument");
      // Every rule commutes with adding a constant, so the first tap is owed whatever the others are not.
      to_tap[0] = here;
      unrolled<kTaps - 1>([&](auto k) { to_tap[0] -= to_tap[k + 1] = here * result.partials[k + 1]; });
      unrolled<kCoefficients>([&](auto k) { sums[k] += here * result.partials[kTaps + k]; });
    }
  };

  // With two taps on one thread, the flows stay in registers. The box begins `kShift` cells earlier afterwards.
  template <int kShift>
  static void in_one_pass(const Arguments& x, Sheet<T> masses, int size, Lanes<T>* sums) {
    constexpr auto kAll = std::make_integer_sequence<int, kStride>{};
    constexpr int kDelay = kShift < 0 ? kStride : 0, kLag = kShift + kDelay;
    Lanes<T> first{}, second{};
#pragma GCC unroll 2
    for (int column = 0; column < size + kDelay; column += kStride) {
      const Debts debts(x, masses, 0, column, sums);
      store(&masses(0, column - kDelay),
            lagged<kLag>(first, debts.to_tap[0], kAll) + lagged<kLag + 1>(second, debts.to_tap[1], kAll));
      first = debts.to_tap[0], second = debts.to_tap[1];
    }
  }
};

}  // namespace jaxdrift
