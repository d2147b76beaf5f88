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

  // The part from `low` up to, but without, `high`.
  PORTABLE Range between(int64_t low, int64_t high) const {
    const int64_t begin = greater<int64_t>(first, low), end = smaller<int64_t>(first + size, high);
    return {int(begin), int(greater<int64_t>(end - begin, 0))};
  }
};

// A line is a box of one row.
struct Box {
  Range rows, columns;
};

// One axis of `LoopBounds.cones` in primitive.py. From one round to the one before, the range never widens, and its
// first cell moves by at most 1. The padding of a window relies on both, so they hold for any input, NaN included.
class Cone {
 public:
  Cone() = default;

  template <class T>
  PORTABLE Cone(const T* numbers, int capacity, bool grows)
      : velocity_(int64_t(clamp<double>(numbers[0], 0, grows) * kUnit)),
        margin_(int(clamp<double>(numbers[1], 0, capacity))),
        half_width_(int(clamp<double>(numbers[2], 0, capacity))),
        spread_(int64_t(clamp<double>(numbers[3], 0, smaller(2.0 * capacity, 65536.0)) * kSpreadUnit) + 1),
        capacity_(capacity),
        grows_(grows) {}

  PORTABLE Range after(int64_t rounds) const {
    if (!grows_) {
      // Nothing else bounds how fast it widens, so it is as wide as it would be this many rounds later.
      const int64_t lead = spread_ * spread_ / (kSpreadUnit * kSpreadUnit);
      const int half =
          int(smaller<int64_t>(smaller(half_width_, (capacity_ - 1) / 2), margin_ + spread_after(rounds + lead)));
      return {-half, 2 * half + 1};
    }
    const int64_t reachable = rounds + 2 * int64_t(margin_) + 1;
    const int64_t half = smaller<int64_t>(half_width_, margin_ + 2 + spread_after(rounds));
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
  // spread·√rounds, or up to 6% more. Every thread of a GPU works this out at every step, so it takes no root: the
  // tangent (rounds/r + r)/2 lies above it, and r is the nearest power of two.
  PORTABLE int64_t spread_after(int64_t rounds) const {
#ifdef __CUDA_ARCH__
    const int bits = (64 - __clzll(rounds | 1)) / 2;
#else
    const int bits = (64 - __builtin_clzll(rounds | 1)) / 2;
#endif
    return (spread_ * (rounds + (int64_t(1) << 2 * bits)) / kSpreadUnit) >> (bits + 1);
  }

  // The velocity is in fixed point, so that no rounding makes it skip a cell.
  static constexpr int64_t kUnit = 1 << 30, kSpreadUnit = 1 << 8;
  int64_t velocity_ = 0;
  int margin_ = 0, half_width_ = 0;
  int64_t spread_ = 0;
  int capacity_ = 1;
  bool grows_ = false;
};

}  // namespace jaxdrift
