// One step of any local rule: its value, its tangent and its adjoint.
//
// A rule has a `name()`, a dimension, `kTaps` cells that it reads at the offsets `tap(k)`, and `kFields` coefficients,
// which `fields()` names in order. Its formula is `next(x)`, which reads `at<row, column>(x)` and `field<k>(x)`.
#pragma once

#include "dual.h"
#include "window.h"

namespace jaxdrift {

// `read(k)` is tap k, or a coefficient for the k that follow.
template <class LocalRule, class Read>
struct Inputs {
  using Rule = LocalRule;
  Read read;
};

template <class Rule>
PORTABLE constexpr int tap_number(Cell offset) {
  int k = 0;
  while (Rule::tap(k).row != offset.row || Rule::tap(k).column != offset.column) ++k;
  return k;
}

template <int kRow, int kColumn, class X>
PORTABLE auto at(const X& x) {
  return x.read(std::integral_constant<int, tap_number<typename X::Rule>({kRow, kColumn})>{});
}

template <int kField, class X>
PORTABLE auto field(const X& x) {
  return x.read(std::integral_constant<int, X::Rule::kTaps + kField>{});
}

// The product of a field of two numbers with a vector.
template <int kField, class X, class First, class Second>
PORTABLE auto dot(const X& x, const First& first, const Second& second) {
  return field<kField>(x) * first + field<kField + 1>(x) * second;
}

template <class Rule, class Read>
PORTABLE auto evaluate(Read read) {
  return Rule::next(Inputs<Rule, Read>{read});
}

template <class Rule, class T>
class Step {
  static constexpr int kTaps = Rule::kTaps, kFields = Rule::kFields, kDimension = Rule::kDimension;
  static constexpr int kStride = kLanes<T>;
  static constexpr unsigned kOfTaps = (1u << kTaps) - 1, kOfFields = ((1u << kFields) - 1) << kTaps;
  // On a line, the flows between neighbours can stay in a CPU's registers.
  static constexpr bool kInOnePass = kDimension == 1 && kStride > 1 && kTaps <= kStride + 1;

 public:
  PORTABLE static constexpr Footprint footprint() {
    Footprint extent{kDimension, 0, 0, kInOnePass ? 0 : kTaps, Rule::kGrows};
    for (int k = 0; k < kTaps; ++k) {
      extent.before = greater(extent.before, -Rule::tap(k).column);
      extent.after = greater(extent.after, Rule::tap(k).column);
    }
    return extent;
  }

  // A thread's part of the gradient in the coefficients.
  struct Sums {
    Lanes<T> of[kFields];
    PORTABLE static constexpr int size() { return kFields; }
    PORTABLE Lanes<T>* data() { return of; }
  };
  PORTABLE static Sums zero_sums() { return {}; }

  // Only the stages of chain.h care which round it is.
  PORTABLE static Step in_round(int, T* = nullptr) { return {}; }

  template <class Team>
  PORTABLE static void value(const Team& team, const T* coefficients, const Window<T>& from, Window<T> to) {
    const Arguments x(from.on(to.box), coefficients);
    // A root is a long chain of operations, which a CPU overlaps with another row's only if they come mixed.
    constexpr int kRows = rows_at_once();
    const Box groups{{0, (to.box.rows.size + kRows - 1) / kRows}, to.box.columns};
    each_vector(team, groups, [&](int group, int column) {
      Lanes<T> values[kRows];
      unrolled<kRows>([&](auto row) {
        values[row] = evaluate<Rule>([&](auto k) { return Dual<T>{x.at(k, group * kRows + row, column), {}}; }).value;
      });
      unrolled<kRows>([&](auto row) { store(&to(group * kRows + row, column), values[row]); });
    });
  }

  template <class Team>
  PORTABLE static void tangent(const Team& team, const T* coefficients, const T* d_coefficients, const Window<T>& from,
                               const Window<T>& d_from, Window<T> to, Window<T> d_to) {
    const Arguments x(from.on(to.box), coefficients), dx(d_from.on(to.box), d_coefficients);
    each_vector(team, to.box, [&](int row, int column) {
      const auto result =
          evaluate<Rule>([&](auto k) { return Dual<T, 1>{x.at(k, row, column), {dx.at(k, row, column)}}; });
      store(&to(row, column), result.value);
      store(&d_to(row, column), result.partials[0]);
    });
  }

  // Takes `mass`, the gradient in the step's result, to the gradient in `from` and its ghosts. That goes in the memory
  // of `earlier`, and is returned. The gradient in the coefficients is added to `sums`.
  //
  // Each cell posts its flow to each tap in `flows`, which are `apart` numbers apart, and each tap then collects, so
  // that no two threads write to one place. The masses and flows are zero beyond their box, which only ever grows.
  template <class Team>
  PORTABLE static Window<T> adjoint(const Team& team, const T* coefficients, const Window<T>& from, Window<T> mass,
                                    Window<T> earlier, [[maybe_unused]] T* flows, [[maybe_unused]] size_t apart,
                                    Lanes<T>* sums) {
    const Arguments x(from.on(mass.box), coefficients);
    Lanes<T> running[kFields];
    unrolled<kFields>([&](auto k) { running[k] = sums[k]; });
    if constexpr (kInOnePass) {
      earlier.cells = in_one_pass(x, mass, earlier, running).on(from.box).cells;
    } else {
      const Window<T> posted{flows, mass.pitch, mass.box}, incoming = posted.on(from.box);
      // All the derivatives of the largest rules at once would not fit in a GPU's registers.
      constexpr bool kInTwoPasses = kTaps > 5;
      using ToTaps = Flows<kInTwoPasses ? kOfTaps : kOfTaps | kOfFields>;
      if constexpr (kInTwoPasses) {
        each_vector(team, mass.box,
                    [&](int row, int column) INLINED { Flows<kOfFields>(x, mass, row, column, running); });
      }
      each_vector(team, mass.box, [&](int row, int column) INLINED {
        const ToTaps flow(x, mass, row, column, running);
        unrolled<kTaps>([&](auto k) { store(&posted(row, column) + k * apart, flow.to_tap[k]); });
      });
      constexpr int kGhosts = footprint().ghosts(), kAbove = kDimension - 1, kLeft = in_whole_vectors<T>(kGhosts);
      const Box with_ghosts{{0, from.box.rows.size + 2 * kAbove}, {0, kLeft + from.box.columns.size + kGhosts}};
      each_vector(team, with_ghosts, [=](int i, int j) {
        const int row = i - kAbove, column = j - kLeft;
        Lanes<T> collected = -Lanes<T>{};
        unrolled<kTaps>([&](auto k) {
          collected += load(&incoming(row - Rule::tap(k).row, column - Rule::tap(k).column) + k * apart);
        });
        store(&earlier(row, column), collected);
      });
    }
    unrolled<kFields>([&](auto k) { sums[k] = running[k]; });
    return earlier;
  }

  // The value on a line, where each lane is another game. The taps are neighbours, so all but the last are still in
  // registers.
  static void interleaved(const Lanes<T>* coefficients, const Lanes<T>* from, Lanes<T>* to, int count) {
    Lanes<T> inputs[kTaps + kFields];
    unrolled<kTaps - 1>([&](auto k) { inputs[k + 1] = from[k]; });
    unrolled<kFields>([&](auto k) { inputs[kTaps + k] = coefficients[k]; });
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      unrolled<kTaps - 1>([&](auto k) { inputs[k] = inputs[k + 1]; });
      inputs[kTaps - 1] = from[i + kTaps - 1];
      to[i] = evaluate<Rule>([&](auto k) { return Dual<T>{inputs[k], {}}; }).value;
    }
  }

 private:
  PORTABLE static constexpr int rows_at_once() {
    if constexpr (kDimension == 2) return Rule::kTakesRoot ? kMostRowsAtOnce<T> : 1;
    return 1;
  }

  // The inputs of the formula on one window.
  struct Arguments {
    Window<T> window;
    Lanes<T> coefficients[kFields];

    PORTABLE Arguments(Window<T> from, const T* numbers) : window(from) {
      unrolled<kFields>([&](auto k) { coefficients[k] = in_every_lane(numbers[k]); });
    }

    template <int k>
    PORTABLE Lanes<T> at(std::integral_constant<int, k>, int row, int column) const {
      if constexpr (k < kTaps) {
        return load(&window(row + Rule::tap(k).row, column + Rule::tap(k).column));
      } else {
        return coefficients[k - kTaps];
      }
    }
  };

  // How the mass of some cells divides among their taps. Only the inputs with a bit in `kWanted` are differentiated.
  template <unsigned kWanted>
  struct Flows {
    Lanes<T> to_tap[kTaps];

    PORTABLE Flows(const Arguments& x, Window<T> mass, int row, int column, [[maybe_unused]] Lanes<T>* sums) {
      const Lanes<T> here = load(&mass(row, column));
      const auto result = evaluate<Rule>([&](auto k) {
        return Dual<T, kWanted & 1u << decltype(k)::value>{x.at(k, row, column), {in_every_lane(T(1))}};
      });
      unrolled<kTaps>([&](auto k) { to_tap[k] = here * partial<decltype(k)::value>(result); });
      if constexpr ((kWanted & kOfFields) != 0) {
        unrolled<kFields>([&](auto k) { sums[k] += here * partial<kTaps + decltype(k)::value>(result); });
      }
    }
  };

  // Whole vectors run past the end of a row, and groups of rows past the last. What they leave there stays finite, and
  // no cell of the box reads it.
  template <class Team, class F>
  PORTABLE static void each_vector(const Team& team, Box box, F f) {
    if constexpr (kDimension == 1) {
      team.along_line(box.columns.size, kStride, f);
    } else {
      team.each(box.rows.size, box.columns.size, kStride, f);
    }
    team.sync();
  }

  // The result begins at the first tap of the first cell, so that it is stored in whole vectors.
  static Window<T> in_one_pass(const Arguments& x, Window<T> mass, Window<T> earlier, Lanes<T>* sums) {
    earlier.box.columns = {mass.box.columns.first + Rule::tap(0).column, mass.box.columns.size + kTaps - 1};
    Lanes<T> before[kTaps] = {};
    store(&earlier(0, -kStride), Lanes<T>{});
#pragma GCC unroll 2
    for (int column = 0; column < earlier.box.columns.size; column += kStride) {
      const Flows<kOfTaps | kOfFields> flow(x, mass, 0, column, sums);
      Lanes<T> collected = -Lanes<T>{};
      unrolled<kTaps>([&](auto k) {
        collected += lagged<decltype(k)::value>(before[k], flow.to_tap[k], std::make_integer_sequence<int, kStride>{});
        before[k] = flow.to_tap[k];
      });
      store(&earlier(0, column), collected);
    }
    return earlier;
  }
};

}  // namespace jaxdrift
