// Steps on one tile of a loop, which is all of its cells unless several threads share it.
#pragma once

#include "loop.h"

namespace jaxdrift {

// A tile owns the rows, or on a line the cells, from `low` up to `high`. Before the step `deadline` it also works on a
// halo: all that those depend on. The halo's outer cells go wrong, but nothing that is owned ever reads them.
struct Ownership {
  static constexpr int64_t kEverything = int64_t(1) << 40;
  int64_t low = -kEverything, high = kEverything;
  int deadline = 0;

  PORTABLE Box of(Box box, Footprint footprint, int64_t steps_to_go = 0) const {
    const int64_t first = low - footprint.before * steps_to_go, end = high + footprint.after * steps_to_go;
    if (footprint.dimension == 1) return {box.rows, box.columns.between(first, end)};
    return {box.rows.between(first, end), box.columns};
  }
};

// How many numbers a tile of this shape needs: `working` in fast memory, and a `tape` for the steps that the adjoint
// recomputes. The working windows are a pair that take turns, and then their tangents, or else the adjoint's flows.
struct ScratchSize {
  size_t working, tape;

  template <class T>
  PORTABLE ScratchSize(const Batch<T>& batch, Cell shape, Footprint footprint, Mode mode) {
    const size_t window = Padding<T>(shape, footprint).size;
    working = window * (mode == Mode::kValue ? 2 : mode == Mode::kTangent ? 4 : 2 + footprint.flows);
    tape = mode == Mode::kAdjoint ? window * batch.stage_length : 0;
  }
};

// `Steps` is a `Step`, or anything that is called like one. The tile's state is the potential on the way forward, and
// its gradient, the mass, on the way back. `kSplit` says whether the loop has other tiles.
template <class Steps, class T, Mode kMode, class Team, bool kSplit = false>
class Tile {
 public:
  Ownership ownership;
  Window<T> state;

  PORTABLE Tile(const Team& team, const Steps& steps, const Loop<T>& loop, Cell shape, T* working, T* tape)
      : team_(team),
        steps_(steps),
        loop_(loop),
        size_(loop.batch, shape, steps.footprint(), kMode),
        padding_(shape, steps.footprint()),
        working_(working),
        tape_(tape) {
    team.clear(working, size_.working);
    team.clear(tape, size_.tape);
  }

  PORTABLE Box box(int done) const {
    return kSplit ? ownership.of(loop_.box(done), steps_.footprint(), ownership.deadline - done) : loop_.box(done);
  }
  PORTABLE Box owned(int done) const {
    return kSplit ? ownership.of(loop_.box(done), steps_.footprint()) : loop_.box(done);
  }

  PORTABLE Window<T> potential() const { return state; }
  PORTABLE Window<T> tangent() const { return tangent_of(state); }

  // Room for the state after `done` steps, in the window that was not handed out last.
  PORTABLE Window<T> next_window(int done) { return padding_.window(working_, turn_ ^= 1, box(done)); }
  PORTABLE Window<T> tangent_of(Window<T> window) const {
    return {window.cells + 2 * padding_.size, window.pitch, window.box};
  }

  template <class From>
  PORTABLE void begin(int done, Window<From> potential, [[maybe_unused]] Window<T> tangent) {
    state = next_window(done);
    fill(potential, state);
    if constexpr (kMode == Mode::kTangent) fill(tangent, tangent_of(state));
  }

  PORTABLE void advance(int done, int until) {
    for (; done < until; ++done) state = step(done, state, next_window(done + 1));
  }

  // Sets the mass after `done` steps to zero.
  PORTABLE void begin_backward(int done) {
    if constexpr (kSplit) team_.clear(working_, size_.working);
    state = next_window(done);
  }

  // Adds the gradients in the snapshots that were taken after `done` steps or more, down from `slot`.
  PORTABLE void add_snapshots(int done, int& slot) const {
    for (; slot >= 0 && loop_.keep[slot] >= done; --slot) {
      add_nearest(team_, state.on(owned(done)), loop_.box(done), loop_.snapshot(loop_.batch.d_snapshots, slot));
    }
  }

  // A stage is played again from its checkpoint onto the tape, and then undone. The gradient in the coefficients of
  // each period is added to its row of `gradients`.
  PORTABLE void undo(int stage, int& slot, T* gradients) {
    const int first = stage * loop_.batch.stage_length, end = smaller(first + loop_.batch.stage_length, loop_.steps());
    auto taped = [&](int done) { return padding_.window(tape_, done - first, box(done)); };
    Window<T> potential = taped(first);
    fill(loop_.checkpoint(stage), potential);
    for (int done = first; done + 1 < end; ++done) potential = step(done, potential, taped(done + 1));

    auto sums = steps_.zero_sums();
    for (int done = end; done-- > first;) {
      add_snapshots(done + 1, slot);
      const T* coefficients = in_force(done);
      const Window<T> earlier = next_window(done);
      potential = padding_.window(tape_, done - first, earlier.box);
      T* of_period = gradients + period_ * size_t(loop_.batch.fields);
      state = steps_.in_round(loop_.rounds - 1 - done, of_period)
                  .adjoint(team_, coefficients, potential, state, earlier,
                           padding_.window(working_, 2, state.box).cells, padding_.size, sums.data());
      fold_ghosts(team_, steps_.footprint(), state);
      if (done > first && (period_ == 0 || loop_.ends[period_ - 1] < done)) continue;
      for (int k = 0; k < int(sums.size()); ++k) {
        const double sum = team_.sum(lane_sum(sums.data()[k]));
        if (team_.index == 0) of_period[k] += T(sum);
        sums.data()[k] = Lanes<T>{};
      }
    }
  }

 private:
  PORTABLE const T* in_force(int done) {
    period_ = loop_.period_of(done, period_);
    return loop_.in_period(loop_.batch.coefficients, period_);
  }

  PORTABLE Window<T> step(int done, const Window<T>& from, Window<T> to) {
    const T* coefficients = in_force(done);
    const Steps steps = steps_.in_round(loop_.rounds - 1 - done);
    if constexpr (kMode == Mode::kTangent) {
      const T* d_coefficients = loop_.in_period(loop_.batch.d_coefficients, period_);
      steps.tangent(team_, coefficients, d_coefficients, from, tangent_of(from), to, tangent_of(to));
      fill_ghosts(team_, steps_.footprint(), tangent_of(to));
    } else {
      steps.value(team_, coefficients, from, to);
    }
    fill_ghosts(team_, steps_.footprint(), to);
    return to;
  }

  template <class From>
  PORTABLE void fill(Window<From> from, Window<T> to) const {
    copy_nearest(team_, from, to);
    fill_ghosts(team_, steps_.footprint(), to);
  }

  const Team team_;
  const Steps steps_;
  const Loop<T>& loop_;
  const ScratchSize size_;
  const Padding<T> padding_;
  T *working_, *tape_;
  int period_ = 0, turn_ = 0;
};

}  // namespace jaxdrift
