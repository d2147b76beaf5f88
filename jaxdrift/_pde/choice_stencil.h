// The steps of choice_stencil.py, where the adversary picks the variance. They run on a CPU only.
#pragma once

#include "../_native/compiled_steps.h"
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

// The greatest spreading of any choice in the plane. The offsets of its differences and the number of choices are known
// only as it runs, so it has no formula for `Step`, and its derivatives are written out.
template <class T>
class Widest {
  static constexpr int kPairs = 3;
  using V = Lanes<T>;

 public:
  // `LONGEST` in directions.py.
  static constexpr int kLongest = 4;

  // The rates of all choices, and then their offsets.
  Widest(const T* rates, int fields, int pitch) : rates_(rates), choices_(fields / (3 * kPairs)) {
    auto cells = [](T offset) { return int(clamp<T>(offset, -kLongest, kLongest)); };
    for (const T* offset = rates + choices_ * kPairs; offset < rates + 3 * choices_ * kPairs; offset += 2) {
      apart_.push_back(cells(offset[0]) * pitch + cells(offset[1]));
    }
  }

  void add_value(Window<T> from, Window<T> to) const {
    OneThread{}.each(to.box.rows.size, to.box.columns.size, kLanes<T>, [&](int row, int column) {
      V most = spreading(0, rates_, &from(row, column));
      for (int k = 1; k < choices_; ++k) most = greater(most, spreading(k, rates_, &from(row, column)));
      store(&to(row, column), load(&to(row, column)) + most);
    });
  }

  void add_tangent(const T* d_rates, Window<T> from, Window<T> d_from, Window<T> d_to) const {
    std::vector<V> weights(choices_);
    OneThread{}.each(d_to.box.rows.size, d_to.box.columns.size, kLanes<T>, [&](int row, int column) {
      V change = load(&d_to(row, column));
      weigh(&from(row, column), in_every_lane(T(1)), weights.data());
      for (int k = 0; k < choices_; ++k) {
        change += weights[k] * (spreading(k, rates_, &d_from(row, column)) + spreading(k, d_rates, &from(row, column)));
      }
      store(&d_to(row, column), change);
    });
  }

  // A row is spread along one offset at a time, so that no store overlaps the load that follows it.
  void add_adjoint(Window<T> from, Window<T> mass, Window<T> earlier, V* sums) const {
    const int vectors = in_whole_vectors<T>(mass.box.columns.size) / kLanes<T>;
    std::vector<V> weights(size_t(vectors) * choices_);
    for (int row = 0; row < mass.box.rows.size; ++row) {
      for (int v = 0; v < vectors; ++v) {
        weigh(&from(row, v * kLanes<T>), load(&mass(row, v * kLanes<T>)), &weights[v * choices_]);
      }
      for (int term = 0; term < choices_ * kPairs; ++term) {
        const V* weight = &weights[term / kPairs];
        V sum{};
        for (int v = 0; v < vectors; ++v) sum += weight[v * choices_] * bend(term, &from(row, v * kLanes<T>));
        sums[term] += sum;
        if (rates_[term] == 0) continue;
        for (const int side : {-1, 0, 1}) {
          T* cell = &earlier(row, 0) + side * apart_[term];
          const T rate = side ? rates_[term] : -2 * rates_[term];
          for (int v = 0; v < vectors; ++v, cell += kLanes<T>) {
            const V total = load(cell) + rate * weight[v * choices_];
            std::memcpy(cell, &total, sizeof total);
          }
        }
      }
    }
  }

 private:
  V bend(int term, const T* cell) const {
    return (load(cell + apart_[term]) + load(cell - apart_[term])) - 2 * load(cell);
  }

  V spreading(int choice, const T* rates, const T* cell) const {
    const int first = choice * kPairs;
    return rates[first] * bend(first, cell) + rates[first + 1] * bend(first + 1, cell) +
           rates[first + 2] * bend(first + 2, cell);
  }

  // The best choices share the `total` equally.
  void weigh(const T* cell, V total, V* weights) const {
    V most = weights[0] = spreading(0, rates_, cell), size = absolute(most), count{};
    for (int k = 1; k < choices_; ++k) {
      weights[k] = spreading(k, rates_, cell);
      most = greater(most, weights[k]), size = greater(size, absolute(weights[k]));
    }
    const V one = in_every_lane(T(1));
    for (int k = 0; k < choices_; ++k) count += weights[k] = weights[k] >= most - kTie<T> * size ? one : V{};
    const V each = total / greater(count, one);
    for (int k = 0; k < choices_; ++k) weights[k] *= each;
  }

  const T* rates_;
  int choices_;
  std::vector<int> apart_;
};

// The plain stencil, plus the widest choice.
template <Norm kNorm, class T>
struct PlaneChoice {
  using Plain = Compiled<Euler<Plane<kNorm>>, T>;
  static constexpr int kTerms = Terms<2>::kTerms;

  static void value(const T* coefficients, const Window<T>& from, const Window<T>& to, int fields) {
    Plain::value(coefficients, from, to, kTerms);
    Widest<T>(coefficients + kTerms, fields - kTerms, from.pitch).add_value(from.on(to.box), to);
  }

  static void tangent(const T* coefficients, const T* d_coefficients, const Window<T>& from, const Window<T>& d_from,
                      const Window<T>& to, const Window<T>& d_to, int fields) {
    Plain::tangent(coefficients, d_coefficients, from, d_from, to, d_to, kTerms);
    const Widest<T> widest(coefficients + kTerms, fields - kTerms, from.pitch);
    widest.add_value(from.on(to.box), to);
    widest.add_tangent(d_coefficients + kTerms, from.on(to.box), d_from.on(to.box), d_to);
  }

  static T* adjoint(const T* coefficients, const Window<T>& from, const Window<T>& mass, const Window<T>& earlier,
                    T* flows, size_t apart, Lanes<T>* sums, int fields) {
    Plain::adjoint(coefficients, from, mass, earlier, flows, apart, sums, kTerms);
    Widest<T>(coefficients + kTerms, fields - kTerms, from.pitch)
        .add_adjoint(from.on(mass.box), mass, earlier.on(mass.box), sums + kTerms);
    return earlier.cells;
  }

  static CompiledRule<T> rule() {
    Footprint footprint = Plain::rule().footprint;
    footprint.before = footprint.after = Widest<T>::kLongest;
    const std::string names = Terms<2>::fields() + " rates offsets";
    return {"plane choice " + name_of(kNorm), names, kTerms + 9, footprint, value, tangent, adjoint, {}};
  }
};

}  // namespace jaxdrift
