// One game of a batch, and where its numbers lie. `Course` in primitive.py describes the arguments.
#pragma once

#include "sheet.h"

namespace jaxdrift {

// The arrays of a whole batch. Derivatives are inputs or outputs by the mode, and those that it lacks are null.
// Games that are `loops` apart are copies, by `vmap`, of one loop.
template <class T>
struct Batch {
  int64_t games;
  Cell shape;
  int loops, periods, slots, stages, stage_length;
  const int32_t *ends, *keep, *corners;
  const T *cones, *initial, *coefficients;
  T *snapshots, *checkpoints, *d_initial, *d_coefficients, *d_snapshots;
};

template <class Rule, class T>
struct Game {
  static constexpr int kDimension = Rule::kDimension, kCoefficients = Rule::kCoefficients;

  const Batch<T>& batch;
  int64_t number;
  const int32_t *ends, *keep, *corners;
  int rounds;
  Cone down, across;

  PORTABLE Game(const Batch<T>& all, int64_t game)
      : batch(all),
        number(game),
        ends(all.ends + game * all.periods),
        keep(all.keep + game * all.slots),
        corners(all.corners + game * (all.slots + 1) * kDimension),
        rounds(ends[all.periods - 1]) {
    const T* cones = all.cones + game * kDimension * 4;
    if constexpr (kDimension == 2) down = Cone(cones, all.shape.row, Rule::kGrows);
    across = Cone(cones + (kDimension - 1) * 4, all.shape.column, Rule::kGrows);
  }

  PORTABLE int steps() const { return clamp(keep[batch.slots - 1], 0, rounds); }

  PORTABLE Box box(int done) const {
    return {kDimension == 1 ? Range{0, 1} : down.after(rounds - done), across.after(rounds - done)};
  }

  template <class Number>
  PORTABLE Number* in_period(Number* table, int period) const {
    return table + (number * batch.periods + period) * kCoefficients;
  }

  template <class Number>
  PORTABLE Sheet<Number> initial(Number* array) const {
    return window(array, number, listed_corner(0));
  }

  PORTABLE Sheet<T> snapshot(T* array, int slot) const {
    return window(array, number * batch.slots + slot, listed_corner(slot + 1));
  }

  PORTABLE Sheet<T> checkpoint(int stage, Box box) const {
    return window(batch.checkpoints, number * batch.stages + stage, {box.rows.first, box.columns.first});
  }

 private:
  PORTABLE Cell listed_corner(int place) const {
    return {kDimension == 1 ? 0 : corners[2 * place], corners[kDimension * place + kDimension - 1]};
  }

  template <class Number>
  PORTABLE Sheet<Number> window(Number* array, int64_t index, Cell corner) const {
    const Cell shape = batch.shape;
    return {array + index * shape.row * shape.column,
            shape.column,
            {{corner.row, shape.row}, {corner.column, shape.column}}};
  }
};

}  // namespace jaxdrift
