// The time loop: when to take snapshots and checkpoints, and in which order the adjoint visits them.
#pragma once

#include "loop.h"

namespace jaxdrift {

// `tiles` is a `Tile` with all of the loop's cells, or `Tiles` that share them.
template <Mode kMode, class Team, class T, class Tiles>
PORTABLE void march_forward(const Team& team, const Loop<T>& loop, Tiles& tiles) {
  const Batch<T>& batch = loop.batch;
  tiles.begin(0, loop.initial(batch.initial), loop.initial(batch.d_initial));
  for (int done = 0, slot = 0, stage = 0;;) {
    const bool is_over = done >= loop.steps();
    for (; slot < batch.slots && loop.keep[slot] <= done; ++slot) {
      if constexpr (kMode == Mode::kTangent) {
        copy_nearest(team, tiles.tangent(), loop.snapshot(batch.d_snapshots, slot));
      } else {
        copy_nearest(team, tiles.potential(), loop.snapshot(batch.snapshots, slot));
      }
    }
    // No step reads the later checkpoints of a loop that ends early, but a result must not hold stale memory.
    for (; stage < batch.stages && (is_over || done == stage * batch.stage_length); ++stage) {
      copy_nearest(team, tiles.potential(), loop.checkpoint(stage));
    }
    if (is_over || team.must_stop()) return;
    int until = smaller(loop.keep[slot], loop.steps());
    if (stage < batch.stages) until = smaller(until, stage * batch.stage_length);
    until = team.next_pause(done, until, int64_t(batch.shape.row) * batch.shape.column);
    tiles.advance(done, until);
    done = until;
  }
}

template <class Team, class T, class Tiles>
PORTABLE void march_backward(const Team& team, const Loop<T>& loop, Tiles& tiles) {
  const Batch<T>& batch = loop.batch;
  const Window<T> d_initial = loop.initial(batch.d_initial);
  T* d_coefficients = loop.in_period(batch.d_coefficients, 0);
  team.clear(d_initial.cells, size_t(batch.shape.row) * batch.shape.column);
  team.clear(d_coefficients, size_t(batch.periods) * batch.fields);
  int slot = batch.slots - 1;
  tiles.begin_backward(loop.steps());
  for (int stage = smaller(batch.stages, loop.stages()); stage-- > 0;) {
    if (team.must_stop()) return;
    tiles.undo(stage, slot, d_coefficients);
  }
  tiles.add_snapshots(0, slot);
  add_nearest(team, d_initial, d_initial.box, tiles.potential());
}

template <Mode kMode, class Team, class T, class Tiles>
PORTABLE void march(const Team& team, const Loop<T>& loop, Tiles& tiles) {
  if constexpr (kMode == Mode::kAdjoint) {
    march_backward(team, loop, tiles);
  } else {
    march_forward<kMode>(team, loop, tiles);
  }
}

}  // namespace jaxdrift
