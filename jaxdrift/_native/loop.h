// One time loop of a batch, and where its numbers lie. `LoopBounds` in primitive.py describes the arguments.
#pragma once

#include "window.h"

namespace jaxdrift {

enum class Mode { kValue, kTangent, kAdjoint };

// The arrays of a whole batch. Derivatives are inputs or outputs by the mode, and those that it lacks are null.
// Each game has `levels` loops in a row, one for each of its grids. A period has `fields` coefficients.
template <class T>
struct Batch {
  int64_t loops;
  Cell shape;
  int levels, periods, fields, slots, stages, stage_length;
  const int32_t *ends, *keep, *corners;
  const T *cones, *initial, *coefficients;
  T *snapshots, *checkpoints, *d_initial, *d_coefficients, *d_snapshots;
};

template <class T>
struct Loop {
  const Batch<T>& batch;
  int64_t number;
  int dimension;
  const int32_t *ends, *keep;
  int rounds;
  Cone down, across;

  PORTABLE Loop(const Batch<T>& all, int64_t loop, Footprint footprint)
      : batch(all),
        number(loop),
        dimension(footprint.dimension),
        ends(all.ends + loop * all.periods),
        keep(all.keep + loop * all.slots),
        rounds(ends[all.periods - 1]) {
    const T* cones = all.cones + loop * dimension * 4;
    if (dimension == 2) down = Cone(cones, all.shape.row, footprint.grows);
    across = Cone(cones + (dimension - 1) * 4, all.shape.column, footprint.grows);
  }

  PORTABLE int steps() const { return clamp(keep[batch.slots - 1], 0, rounds); }
  PORTABLE int stages() const { return (steps() + batch.stage_length - 1) / batch.stage_length; }

  // The cells that matter after `done` steps.
  PORTABLE Box box(int done) const {
    return {dimension == 1 ? Range{0, 1} : down.after(rounds - done), across.after(rounds - done)};
  }

  // The period of the step after `done` steps, searched for from a period nearby.
  PORTABLE int period_of(int done, int nearby) const {
    while (ends[nearby] <= done) ++nearby;
    while (nearby > 0 && ends[nearby - 1] > done) --nearby;
    return nearby;
  }

  template <class Number>
  PORTABLE Number* in_period(Number* table, int period) const {
    return table + (number * batch.periods + period) * batch.fields;
  }

  template <class Number>
  PORTABLE Window<Number> initial(Number* array) const {
    return window(array, number, listed_corner(0));
  }

  PORTABLE Window<T> snapshot(T* array, int slot) const {
    return window(array, number * batch.slots + slot, listed_corner(slot + 1));
  }

  PORTABLE Window<T> checkpoint(int stage) const {
    const Box kept = box(smaller(stage * batch.stage_length, steps()));
    return window(batch.checkpoints, number * batch.stages + stage, {kept.rows.first, kept.columns.first});
  }

 private:
  PORTABLE Cell listed_corner(int place) const {
    const int32_t* corner = batch.corners + (number * (batch.slots + 1) + place) * dimension;
    return {dimension == 1 ? 0 : corner[0], corner[dimension - 1]};
  }

  template <class Number>
  PORTABLE Window<Number> window(Number* array, int64_t index, Cell corner) const {
    const Cell shape = batch.shape;
    return {array + index * shape.row * shape.column,
            shape.column,
            {{corner.row, shape.row}, {corner.column, shape.column}}};
  }
};

}  // namespace jaxdrift
