// The steps of choice_stencil.py, where the adversary picks the variance. They run on a CPU only.
#pragma once

#include <vector>

#include "../stage.h"
#include "stencil.h"

namespace jaxdrift {

struct LineChoice : Line {
  static std::string name() { return "line choice"; }
  static std::string fields() { return Line::fields() + " half_range softening"; }
  enum { kHalfRange = kTerms, kSoftening, kFields };

  static constexpr int kTaps = 5;
  static constexpr Cell tap(int k) { return {0, k - 2}; }

  template <class X>
  static auto spreading(const X& x) {
    const auto change_in_bend = rise_along<0, 2>(x) - 2 * rise(x);
    const auto width = 0.5 * field<kSoftening>(x) * magnitude(change_in_bend);
    return Line::spreading(x) + field<kHalfRange>(x) * softened(bend_along<0, 1>(x), width);
  }
};

// A stage that adds the greatest spreading of any choice in the plane. The number of choices is known only as it runs,
// so it has no formula for `Stage`, and its derivatives are written out. Rates that are numbers come with their
// offsets. Rates that vary `kByCell` are for the axes and the diagonals.
template <class T, bool kByCell>
class Widest {
  static constexpr int kPairs = kByCell ? 4 : 3;
  // `LONGEST` in directions.py.
  static constexpr int kLongest = kByCell ? 1 : 4;
  using V = Lanes<T>;
  using Cells = const Window<T>&;

 public:
  static CompiledStage<T> compiled() {
    const Footprint footprint{2, kLongest, kLongest, 0, false};
    return {kByCell ? "varying widest" : "widest",
            kByCell ? "rates" : "rates offsets",
            0,
            kByCell ? -1 : 0,
            footprint,
            false,
            value,
            tangent,
            adjoint,
            nullptr};
  }

 private:
  Widest(const Fields<T>& fields, Cells from)
      : fields_(fields), from_(from), choices_(int(fields.count / (kPairs * (kByCell ? fields.size : 3)))) {
    auto cells = [](T offset) { return int(clamp<T>(offset, -kLongest, kLongest)); };
    const int fixed[] = {from.pitch, 1, from.pitch + 1, from.pitch - 1};
    for (int term = 0; term < choices_ * kPairs; ++term) {
      const T* offset = fields.numbers + choices_ * kPairs + 2 * term;
      apart_.push_back(kByCell ? fixed[term % kPairs] : cells(offset[0]) * from.pitch + cells(offset[1]));
    }
  }

  static void value(const Fields<T>& fields, Cells from, Cells before, Cells to) {
    const Widest own(fields, from);
    OneThread{}.each(to.box.rows.size, to.box.columns.size, kLanes<T>, [&](int row, int column) {
      V most = own.spreading(0, fields.numbers, from, row, column);
      for (int k = 1; k < own.choices_; ++k) most = greater(most, own.spreading(k, fields.numbers, from, row, column));
      store(&to(row, column), load(&before(row, column)) + most);
    });
  }

  static void tangent(const Fields<T>& fields, const T* d_rates, Cells from, Cells d_from, Cells to, Cells d_to) {
    const Widest own(fields, from);
    std::vector<V> weights(own.choices_);
    OneThread{}.each(d_to.box.rows.size, d_to.box.columns.size, kLanes<T>, [&](int row, int column) {
      V change = load(&d_to(row, column));
      own.weigh(row, column, in_every_lane(T(1)), weights.data());
      for (int k = 0; k < own.choices_; ++k) {
        change += weights[k] * (own.spreading(k, fields.numbers, d_from, row, column) +
                                own.spreading(k, d_rates, from, row, column));
      }
      store(&d_to(row, column), change);
    });
    value(fields, from, to, to);
  }

  // A row is spread along one offset at a time, so that no store overlaps the load that follows it.
  static void adjoint(const Fields<T>& fields, T* d_rates, Cells from, Cells, Cells mass, Cells passed, Cells flows) {
    const Widest own(fields, from);
    const int vectors = in_whole_vectors<T>(mass.box.columns.size) / kLanes<T>, choices = own.choices_;
    std::vector<V> weights(size_t(vectors) * choices), sums(choices * kPairs);
    for (int row = 0; row < mass.box.rows.size; ++row) {
      for (int v = 0; v < vectors; ++v) {
        const V here = load(&mass(row, v * kLanes<T>));
        own.weigh(row, v * kLanes<T>, here, &weights[v * choices]);
        store(&passed(row, v * kLanes<T>), here);
      }
      for (int term = 0; term < choices * kPairs; ++term) {
        const V* weight = &weights[term / kPairs];
        for (int v = 0; v < vectors; ++v) {
          const V slope = weight[v * choices] * own.bend(term, &from(row, v * kLanes<T>));
          kByCell ? add_to(d_rates + fields.place(0, term, row, v * kLanes<T>), slope) : void(sums[term] += slope);
        }
        if (!kByCell && fields.numbers[term] == 0) continue;
        for (const int side : {-1, 0, 1}) {
          T* cells = &flows(row, 0) + side * own.apart_[term];
          for (int v = 0; v < vectors; ++v) {
            const V rate = own.rate(term, fields.numbers, row, v * kLanes<T>);
            add_to(cells + v * kLanes<T>, T(side ? 1 : -2) * rate * weight[v * choices]);
          }
        }
      }
    }
    for (int term = 0; !kByCell && term < choices * kPairs; ++term) d_rates[term] += lane_sum(sums[term]);
  }

  V bend(int term, const T* cell) const {
    return (load(cell + apart_[term]) + load(cell - apart_[term])) - 2 * load(cell);
  }

  V rate(int term, const T* rates, int row, int column) const {
    return kByCell ? load(rates + fields_.place(0, term, row, column)) : in_every_lane(rates[term]);
  }

  V spreading(int choice, const T* rates, Cells of, int row, int column) const {
    V sum = -V{};
    unrolled<kPairs>([&](auto pair) {
      sum += rate(choice * kPairs + pair, rates, row, column) * bend(choice * kPairs + pair, &of(row, column));
    });
    return sum;
  }

  // The best choices share the `total` equally.
  void weigh(int row, int column, V total, V* weights) const {
    V most = weights[0] = spreading(0, fields_.numbers, from_, row, column), size = absolute(most), count{};
    for (int k = 1; k < choices_; ++k) {
      weights[k] = spreading(k, fields_.numbers, from_, row, column);
      most = greater(most, weights[k]), size = greater(size, absolute(weights[k]));
    }
    const V one = in_every_lane(T(1));
    for (int k = 0; k < choices_; ++k) count += weights[k] = weights[k] >= most - kTie<T> * size ? one : V{};
    const V each = total / greater(count, one);
    for (int k = 0; k < choices_; ++k) weights[k] *= each;
  }

  const Fields<T> fields_;
  const Window<T> from_;
  const int choices_;
  std::vector<int> apart_;
};

}  // namespace jaxdrift
