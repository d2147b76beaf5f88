// The threads that share one tile. Every member runs the same code, and `sync` separates writing from reading.
#pragma once

#include "lanes.h"

namespace jaxdrift {

struct OneThread {
  static constexpr int index = 0;
  void sync() const {}

  // Calls f(row, column) for every `stride`-th column of a block.
  template <class F>
  void each(int rows, int columns, int stride, F f) const {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; column += stride) f(row, column);
    }
  }

  template <class F>
  void along_line(int columns, int stride, F f) const {
#pragma GCC unroll 4
    for (int column = 0; column < columns; column += stride) f(0, column);
  }

  template <class T>
  void copy(const T* from, T* to, int count) const {
    std::memcpy(to, from, count * sizeof(T));
  }

  template <class T>
  void clear(T* memory, size_t count) const {
    std::memset(memory, 0, count * sizeof(T));
  }

  double sum(double x) const { return x; }
};

// A CUDA thread block, or CPU threads that stand in for one. `scratch` has a number for each member.
template <class Barrier>
struct ThreadBlock {
  int index, size;
  double* scratch;
  Barrier sync;

  PORTABLE bool must_stop() const { return false; }
  PORTABLE int next_pause(int, int until, int64_t) const { return until; }

  template <class F>
  PORTABLE void each(int rows, int columns, int /* stride is 1 */, F f) const {
    ROLLED
    for (int cell = index; cell < rows * columns; cell += size) f(cell / columns, cell % columns);
  }

  template <class F>
  PORTABLE void along_line(int columns, int /* stride is 1 */, F f) const {
    ROLLED
    for (int column = index; column < columns; column += size) f(0, column);
  }

  template <class T>
  PORTABLE void copy(const T* from, T* to, int count) const {
    along_line(count, 1, [=](int, int cell) { to[cell] = from[cell]; });
  }

  template <class T>
  PORTABLE void clear(T* memory, size_t count) const {
    ROLLED
    for (size_t cell = index; cell < count; cell += size) memory[cell] = 0;
    sync();
  }

  // A fixed tree, since atomics would add in a different order on every run.
  PORTABLE double sum(double x) const {
    scratch[index] = x;
    sync();
    ROLLED
    for (int stride = 1; stride < size; stride *= 2) {
      if ((index & (2 * stride - 1)) == 0 && index + stride < size) scratch[index] += scratch[index + stride];
      sync();
    }
    x = scratch[0];
    sync();
    return x;
  }
};

}  // namespace jaxdrift
