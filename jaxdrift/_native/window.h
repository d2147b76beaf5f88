// A working copy of the potential, its reflecting boundary, and the transposes of both.
#pragma once

#include <cstddef>

#include "cone.h"

namespace jaxdrift {

// What a time loop needs to know of a rule. A step reads up to `before` cells back and `after` cells on, along each
// axis. Its adjoint needs `flows` windows of scratch. If it `grows`, the cells that matter grow by one in each round.
struct Footprint {
  int dimension, before, after, flows;
  bool grows;

  PORTABLE constexpr int ghosts() const { return greater(before, after); }
};

// Values on a box. `cells` points at the first, and `pitch` leads from one row to the next.
template <class T>
struct Window {
  T* cells;
  int pitch;
  Box box;

  PORTABLE T& operator()(int row, int column) const { return cells[row * pitch + column]; }

  // The same memory, indexed from the first cell of another box.
  PORTABLE Window on(Box other) const {
    return {&(*this)(other.rows.first - box.rows.first, other.columns.first - box.columns.first), pitch, other};
  }
};

template <class T>
constexpr int kMostRowsAtOnce = kLanes<T> > 1 ? 4 : 1;

// The memory of a window. Its padding holds the ghost cells, and all that whole vectors reach past them.
template <class T>
struct Padding {
  int pitch, origin;
  size_t size;

  PORTABLE Padding(Cell shape, Footprint footprint) {
    const bool is_line = footprint.dimension == 1;
    const int rows = is_line ? 0 : footprint.ghosts() + 1 + kMostRowsAtOnce<T>;
    const int columns = in_whole_vectors<T>(is_line ? 2 * kLanes<T> + 6 : kLanes<T> + footprint.ghosts() + 2);
    pitch = in_whole_vectors<T>(shape.column) + 2 * columns;
    origin = rows * pitch + columns;
    size = size_t(shape.row + 2 * rows) * pitch;
    // A CPU makes a load wait for a recent store at the same place in another page, so windows lie half a page apart.
    constexpr size_t kPage = 4096 / sizeof(T);
    if (kLanes<T> > 1 && size > kPage / 2) size += (kPage + kPage / 2 - size % kPage) % kPage;
  }

  PORTABLE Window<T> window(T* memory, int number, Box box) const {
    return {memory + number * size + origin, pitch, box};
  }
};

// Each cell of `to` takes the nearest cell of `from`.
template <class Team, class From, class T>
PORTABLE void copy_nearest(const Team& team, Window<From> from, Window<T> to) {
  const int down = to.box.rows.first - from.box.rows.first, across = to.box.columns.first - from.box.columns.first;
  const int columns = to.box.columns.size, left = clamp(-across, 0, columns);
  const int shared = clamp(from.box.columns.size - across, left, columns) - left;
  for (int row = 0; row < to.box.rows.size; ++row) {
    const From* source = &from(clamp(row + down, 0, from.box.rows.size - 1), 0);
    if (shared > 0) team.copy(source + left + across, &to(row, left), shared);
    team.each(1, columns - shared, 1, [=](int, int outside) {
      to(row, outside < left ? outside : outside + shared) = source[outside < left ? 0 : from.box.columns.size - 1];
    });
  }
  team.sync();
}

// The transpose of `copy_nearest` from a window on the box `whole`. It is added to `part`, which lies in that box.
template <class Team, class To, class T>
PORTABLE void add_nearest(const Team& team, Window<T> part, Box whole, Window<To> to) {
  auto takers = [](int cell, Range source, Range target) {
    const int same = cell - target.first, first = cell == source.first ? 0 : clamp(same, 0, target.size);
    return Range{first, (cell == source.last() ? target.size : clamp(same + 1, 0, target.size)) - first};
  };
  team.each(part.box.rows.size, part.box.columns.size, 1, [=](int row, int column) {
    const Range rows = takers(part.box.rows.first + row, whole.rows, to.box.rows);
    const Range columns = takers(part.box.columns.first + column, whole.columns, to.box.columns);
    for (int i = rows.first; i <= rows.last(); ++i) {
      ROLLED
      for (int j = columns.first; j <= columns.last(); ++j) part(row, column) += to(i, j);
    }
  });
  team.sync();
}

// Ghost cells repeat the cells beside them.
template <class Team, class T>
PORTABLE void fill_ghosts(const Team& team, Footprint footprint, Window<T> window) {
  const int rows = window.box.rows.size, columns = window.box.columns.size, ghosts = footprint.ghosts();
  team.each(1, rows, 1, [=](int, int row) {
    const T first = window(row, 0), last = window(row, columns - 1);
    window(row, -1) = first, window(row, columns) = last;
    for (int k = 1; k < ghosts; ++k) window(row, -1 - k) = first, window(row, columns + k) = last;
  });
  team.sync();
  if (footprint.dimension == 1) return;
  for (int k = 0; k < ghosts; ++k) {
    team.copy(&window(0, -ghosts), &window(-1 - k, -ghosts), columns + 2 * ghosts);
    team.copy(&window(rows - 1, -ghosts), &window(rows + k, -ghosts), columns + 2 * ghosts);
  }
  team.sync();
}

// The transpose of `fill_ghosts`.
template <class Team, class T>
PORTABLE void fold_ghosts(const Team& team, Footprint footprint, Window<T> window) {
  const int rows = window.box.rows.size, columns = window.box.columns.size, ghosts = footprint.ghosts();
  auto move = [](T& ghost, T& cell) { cell += ghost, ghost = 0; };
  if (footprint.dimension == 2) {
    team.each(1, columns + 2 * ghosts, 1, [=](int, int padded) {
      const int j = padded - ghosts;
      for (int k = 0; k < ghosts; ++k) {
        move(window(-1 - k, j), window(0, j)), move(window(rows + k, j), window(rows - 1, j));
      }
    });
    team.sync();
  }
  team.each(1, rows, 1, [=](int, int row) {
    for (int k = 0; k < ghosts; ++k) {
      move(window(row, -1 - k), window(row, 0)), move(window(row, columns + k), window(row, columns - 1));
    }
  });
  team.sync();
}

}  // namespace jaxdrift
