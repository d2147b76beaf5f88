// A further pass over the cells of a step, on a CPU. Stages combine freely, so no combination has to be compiled.
//
// Its formula is written like a rule of step.h, and `field<kFields>(x)` is the cell's value after the passes before it.
// The first `kScalars` fields are numbers, and the rest are tables with an entry for each cell.
// `field<kFields + 1>(x)` is the round, counted from the start of the game.
#pragma once

#include <string>

#include "step.h"
#include "team.h"

namespace jaxdrift {

// A stage's `count` numbers. The first cell of the step's box is entry `first` of each table, and they are `size`
// apart.
template <class Number>
struct Fields {
  const Number* numbers;
  ptrdiff_t count, first, pitch, size;
  int round;

  ptrdiff_t place(int scalars, int table, int row, int column) const {
    return scalars + table * size + first + row * pitch + column;
  }
};

// Every window is on the step's box. The adjoint takes `mass` to the gradient in `before`, which it puts in `passed`,
// and adds the gradient in the taps to `flows`. If the number of `tables` is not positive, `count` decides.
template <class T>
struct CompiledStage {
  using Cells = const Window<T>&;

  std::string name, field_names;
  int scalars, tables;
  Footprint footprint;
  bool reads_before;
  void (*value)(const Fields<T>&, Cells from, Cells before, Cells to);
  void (*tangent)(const Fields<T>&, const T* d_numbers, Cells from, Cells d_from, Cells to, Cells d_to);
  void (*adjoint)(const Fields<T>&, T* d_numbers, Cells from, Cells before, Cells mass, Cells passed, Cells flows);
  void (*interleaved)(const Fields<Lanes<T>>&, const Lanes<T>* from, Lanes<T>* to, int count);
};

template <class T>
void add_to(T* cells, Lanes<T> x) {
  x += load(cells);
  std::memcpy(cells, &x, sizeof x);
}

// Whole vectors run past the end of a row, where the tables hold other fields. What they leave there could overflow.
template <class T>
void clear_beyond(const Window<T>& window) {
  static constexpr T kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Lanes<T> lanes = load(kPlaces);
  const int last = in_whole_vectors<T>(window.box.columns.size) - kLanes<T>;
  for (int row = 0; last >= 0 && row < window.box.rows.size; ++row) {
    store(&window(row, last), lanes < T(window.box.columns.size - last) ? load(&window(row, last)) : Lanes<T>{});
  }
}

template <class Rule, class T>
class Stage {
  static constexpr int kTaps = Rule::kTaps, kScalars = Rule::kScalars, kFields = Rule::kFields;
  using Cells = const Window<T>&;

 public:
  static CompiledStage<T> compiled() {
    Footprint footprint{};
    for (int k = 0; k < kTaps; ++k) {
      footprint.before = greater(footprint.before, -Rule::tap(k).column);
      footprint.after = greater(footprint.after, Rule::tap(k).column);
    }
    return {Rule::name(), Rule::fields(), kScalars, kFields - kScalars, footprint, true,
            value,        tangent,        adjoint,  interleaved};
  }

 private:
  // Copies, so that the compiler knows that no store changes them.
  struct Arguments {
    Fields<T> fields;
    Window<T> from, before;
    Lanes<T> scalars[kScalars + 1];

    Arguments(const Fields<T>& own, const T* numbers, Cells taps, Cells earlier)
        : fields(own), from(taps), before(earlier) {
      fields.numbers = numbers;
      unrolled<kScalars>([&](auto k) { scalars[k] = in_every_lane(numbers[k]); });
    }

    template <int k>
    Lanes<T> at(std::integral_constant<int, k>, int row, int column) const {
      if constexpr (k < kTaps) {
        return load(&from(row + Rule::tap(k).row, column + Rule::tap(k).column));
      } else if constexpr (k < kTaps + kScalars) {
        return scalars[k - kTaps];
      } else if constexpr (k < kTaps + kFields) {
        return load(fields.numbers + fields.place(kScalars, k - kTaps - kScalars, row, column));
      } else if constexpr (k == kTaps + kFields) {
        return load(&before(row, column));
      } else {
        return in_every_lane(T(fields.round));
      }
    }
  };

  __attribute__((flatten)) static void value(const Fields<T>& fields, Cells from, Cells before, Cells result) {
    const Arguments x(fields, fields.numbers, from, before);
    const Window<T> to = result;
    for (int row = 0; row < to.box.rows.size; ++row) {
      OneThread{}.along_line(to.box.columns.size, kLanes<T>, [&](int, int column) {
        store(&to(row, column), evaluate<Rule>([&](auto k) { return Dual<T>{x.at(k, row, column), {}}; }).value);
      });
    }
  }

  __attribute__((flatten)) static void tangent(const Fields<T>& fields, const T* d_numbers, Cells from, Cells d_from,
                                               Cells to, Cells d_to) {
    const Arguments x(fields, fields.numbers, from, to), dx(fields, d_numbers, d_from, d_to);
    OneThread{}.each(to.box.rows.size, to.box.columns.size, kLanes<T>, [&](int row, int column) {
      const auto result =
          evaluate<Rule>([&](auto k) { return Dual<T, 1>{x.at(k, row, column), {dx.at(k, row, column)}}; });
      store(&to(row, column), result.value);
      store(&d_to(row, column), result.partials[0]);
    });
  }

  __attribute__((flatten)) static void adjoint(const Fields<T>& fields, T* d_numbers, Cells from, Cells before,
                                               Cells mass, Cells passed, Cells flows) {
    // A run of cells is spread to one tap at a time, so that no store overlaps the load that follows it.
    constexpr int kRun = 16 * kLanes<T>;
    const Arguments x(fields, fields.numbers, from, before);
    Lanes<T> sums[kScalars + 1] = {}, to_taps[kTaps + 1][kRun / kLanes<T>];
    OneThread{}.each(mass.box.rows.size, mass.box.columns.size, kRun, [&](int row, int first) {
      const int vectors = in_whole_vectors<T>(smaller(kRun, mass.box.columns.size - first)) / kLanes<T>;
      for (int v = 0; v < vectors; ++v) {
        const int column = first + v * kLanes<T>;
        const Lanes<T> here = load(&mass(row, column));
        const auto result = evaluate<Rule>(
            [&](auto k) { return Dual<T, 1u << decltype(k)::value>{x.at(k, row, column), {in_every_lane(T(1))}}; });
        unrolled<kTaps>([&](auto k) { to_taps[k][v] = here * partial<decltype(k)::value>(result); });
        unrolled<kScalars>([&](auto k) { sums[k] += here * partial<kTaps + decltype(k)::value>(result); });
        unrolled<kFields - kScalars>([&](auto k) {
          add_to(d_numbers + x.fields.place(kScalars, k, row, column),
                 here * partial<kTaps + kScalars + decltype(k)::value>(result));
        });
        store(&passed(row, column), here * partial<kTaps + kFields>(result));
      }
      for (int k = 0; k < kTaps; ++k) {
        T* cells = &flows(row + Rule::tap(k).row, first + Rule::tap(k).column);
        for (int v = 0; v < vectors; ++v) add_to(cells + v * kLanes<T>, to_taps[k][v]);
      }
    });
    unrolled<kScalars>([&](auto k) { d_numbers[k] += lane_sum(sums[k]); });
  }

  // On a line, where each lane is another game.
  __attribute__((flatten)) static void interleaved(const Fields<Lanes<T>>& own, const Lanes<T>* from, Lanes<T>* to,
                                                   int count) {
    const Fields<Lanes<T>> fields = own;
    for (int i = 0; i < count; ++i) {
      to[i] = evaluate<Rule>([&](auto k) {
                constexpr int kField = decltype(k)::value - kTaps;
                if constexpr (kField < 0) return Dual<T>{from[i + Rule::tap(k).column], {}};
                if (kField == kFields) return Dual<T>{to[i], {}};
                if (kField > kFields) return Dual<T>{in_every_lane(T(fields.round)), {}};
                return Dual<T>{
                    fields.numbers[kField < kScalars ? kField : fields.place(kScalars, kField - kScalars, 0, i)], {}};
              }).value;
    }
  }
};

}  // namespace jaxdrift
