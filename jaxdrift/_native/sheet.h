// A game's working copy of the potential, its reflecting boundary, and the transposes of both.
#pragma once

#include <cstddef>

#include "cone.h"

namespace jaxdrift {

// Values on a box. `cells` points at the first, and `pitch` leads from one row to the next.
template <class T>
struct Sheet {
  T* cells;
  int pitch;
  Box box;

  PORTABLE T& operator()(int row, int column) const { return cells[row * pitch + column]; }
};

// The memory of a sheet. Its padding holds the ghost cells, and all that whole vectors reach past them.
template <class T>
struct Padding {
  static constexpr int kColumns = kLanes<T> > 2 ? 2 * kLanes<T> : 4;
  int pitch, origin;
  size_t size;

  PORTABLE Padding(Cell shape, int dimension) {
    const int rows = dimension == 1 ? 0 : 3;
    pitch = (shape.column + kLanes<T> - 1) / kLanes<T> * kLanes<T> + 2 * kColumns;
    origin = rows * pitch + kColumns;
    size = size_t(shape.row + 2 * rows) * pitch;
  }

  PORTABLE Sheet<T> sheet(T* memory, int number, Box box) const {
    return {memory + number * size + origin, pitch, box};
  }
};

template <class Team, class T>
OUT_OF_LINE void clear(const Team& team, T* memory, int rows, size_t columns) {
  for (int row = 0; row < rows; ++row) {
    team.each(1, int(columns), 1, [=](int, int column) { memory[row * columns + column] = 0; });
  }
  team.sync();
}

// Each cell of `to` takes the nearest cell of `from`.
template <class Team, class From, class T>
OUT_OF_LINE void copy_nearest(const Team& team, Sheet<From> from, Sheet<T> to) {
  const int down = to.box.rows.first - from.box.rows.first, across = to.box.columns.first - from.box.columns.first;
  team.each(to.box.rows.size, to.box.columns.size, 1, [=](int row, int column) {
    to(row, column) =
        from(clamp(row + down, 0, from.box.rows.size - 1), clamp(column + across, 0, from.box.columns.size - 1));
  });
  team.sync();
}

// The transpose of `copy_nearest`, which it adds to `from`.
template <class Team, class To, class T>
OUT_OF_LINE void add_nearest(const Team& team, Sheet<T> from, Sheet<To> to) {
  auto takers = [](int cell, Range source, Range target) {
    const int same = cell + source.first - target.first, first = cell == 0 ? 0 : clamp(same, 0, target.size);
    return Range{first, (cell == source.size - 1 ? target.size : clamp(same + 1, 0, target.size)) - first};
  };
  team.each(from.box.rows.size, from.box.columns.size, 1, [=](int row, int column) {
    const Range rows = takers(row, from.box.rows, to.box.rows),
                columns = takers(column, from.box.columns, to.box.columns);
    for (int i = rows.first; i <= rows.last(); ++i) {
      for (int j = columns.first; j <= columns.last(); ++j) from(row, column) += to(i, j);
    }
  });
  team.sync();
}

// Ghost cells repeat the cells beside them.
template <int kDimension, class Team, class T>
PORTABLE void fill_ghosts(const Team& team, Sheet<T> sheet) {
  const int rows = kDimension == 1 ? 1 : sheet.box.rows.size, columns = sheet.box.columns.size;
  team.each(1, rows, 1,
            [=](int, int row) { sheet(row, -1) = sheet(row, 0), sheet(row, columns) = sheet(row, columns - 1); });
  team.sync();
  if constexpr (kDimension == 2) {
    team.each(1, columns + 2, 1,
              [=](int, int j) { sheet(-1, j - 1) = sheet(0, j - 1), sheet(rows, j - 1) = sheet(rows - 1, j - 1); });
    team.sync();
  }
}

// The transpose of `fill_ghosts`.
template <int kDimension, class Team, class T>
PORTABLE void fold_ghosts(const Team& team, Sheet<T> sheet) {
  const int rows = kDimension == 1 ? 1 : sheet.box.rows.size, columns = sheet.box.columns.size;
  auto move = [](T& ghost, T& cell) { cell += ghost, ghost = 0; };
  if constexpr (kDimension == 2) {
    team.each(1, columns + 2, 1, [=](int, int j) {
      move(sheet(-1, j - 1), sheet(0, j - 1)), move(sheet(rows, j - 1), sheet(rows - 1, j - 1));
    });
    team.sync();
  }
  team.each(1, rows, 1, [=](int, int row) {
    move(sheet(row, -1), sheet(row, 0)), move(sheet(row, columns), sheet(row, columns - 1));
  });
  team.sync();
}

}  // namespace jaxdrift
