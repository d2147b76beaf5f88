// The cells that a game works on at each step.
#pragma once

#include <cstdint>

#include "lanes.h"

namespace jaxdrift {

// NaN becomes `low`.
template <class Number>
PORTABLE Number clamp(Number x, Number low, Number high) {
  return x > low ? smaller(x, high) : low;
}

struct Cell {
  int row, column;
};

struct Range {
  int first, size;
  PORTABLE int last() const { return first + size - 1; }
};

// A line is a box of one row.
struct Box {
  Range rows, columns;
};

// One axis of `Course.cones` in primitive.py. From one round to the one before, the range never widens, and its first
// cell moves by at most 1. The padding of a sheet relies on both, so they hold for any input, NaN included.
class Cone {
 public:
  Cone() = default;

  template <class T>
  PORTABLE Cone(const T* numbers, int capacity, bool grows)
      : velocity_(int64_t(clamp<double>(numbers[0], 0, grows) * kUnit)),
        margin_(int(clamp<double>(numbers[1], 0, capacity))),
        half_width_(int(clamp<double>(numbers[2], 0, capacity))),
        spread_(clamp<double>(numbers[3], 0, 2.0 * capacity)),
        capacity_(capacity),
        grows_(grows) {}

  PORTABLE Range after(int64_t rounds) const {
    const int64_t reachable = rounds * grows_ + 2 * int64_t(margin_) + 1;
    const double room = half_width_ - margin_ - 2;
    const bool narrows = room > 0 && spread_ * spread_ * rounds < room * room;
    const int64_t half = narrows ? margin_ + 2 + int(spread_ * std::sqrt(double(rounds))) : half_width_;
    const int64_t size = smaller<int64_t>(smaller(reachable, 2 * half + 1), capacity_);
    const int64_t centre = (rounds * velocity_ + kUnit / 2) >> 30;
    return {int(clamp<int64_t>(centre - (size - 1) / 2, -margin_, reachable - margin_ - size)), int(size)};
  }

  // Takes in another cone about the same centre, and says whether it is one.
  bool widen(const Cone& other) {
    half_width_ = greater(half_width_, other.half_width_), spread_ = greater(spread_, other.spread_);
    return velocity_ == other.velocity_ && margin_ == other.margin_;
  }

 private:
  static constexpr int64_t kUnit =
      1 << 30;  // The velocity is in fixed point, so that no rounding makes it skip a cell.
  int64_t velocity_ = 0;
  int margin_ = 0, half_width_ = 0;
  double spread_ = 0;
  int capacity_ = 1;
  bool grows_ = false;
};

}  // namespace jaxdrift
