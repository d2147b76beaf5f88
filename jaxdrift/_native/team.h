// The threads that share one game. Every member runs the same code, and `sync` separates writing from reading.
#pragma once

#include "lanes.h"

namespace jaxdrift {

// One CPU thread.
struct Solo {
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

  double sum(double x) const { return x; }
};

// A CUDA thread block, or CPU threads that stand in for one. `board` has a number for each member.
template <class Barrier>
struct Block {
  int index, size;
  double* board;
  Barrier sync;

  template <class F>
  PORTABLE void each(int rows, int columns, int /* stride is 1 */, F f) const {
    for (int cell = index; cell < rows * columns; cell += size) f(cell / columns, cell % columns);
  }

  template <class F>
  PORTABLE void along_line(int columns, int /* stride is 1 */, F f) const {
    for (int column = index; column < columns; column += size) f(0, column);
  }

  // A fixed tree, since atomics would add in a different order on every run.
  PORTABLE double sum(double x) const {
    board[index] = x;
    sync();
    for (int stride = 1; stride < size; stride *= 2) {
      if (index % (2 * stride) == 0 && index + stride < size) board[index] += board[index + stride];
      sync();
    }
    x = board[0];
    sync();
    return x;
  }
};

}  // namespace jaxdrift
