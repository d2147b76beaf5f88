// The time loop of one game.
#pragma once

#include "game.h"
#include "step.h"

namespace jaxdrift {

enum class Mode { kValue, kTangent, kAdjoint };

template <class Rule, class T, Mode kMode>
class March {
  static constexpr int kDimension = Rule::kDimension, kCoefficients = Rule::kCoefficients;
  static constexpr int kSheets = kMode == Mode::kValue ? 2 : kMode == Mode::kTangent ? 4 : 1 + Rule::kTaps;

 public:
  using LocalRule = Rule;
  static constexpr bool kIsValue = kMode == Mode::kValue;

  // How many numbers a game needs in fast memory, and how many for the steps that the adjoint recomputes.
  static size_t working_size(const Batch<T>& batch) { return kSheets * Padding<T>(batch.shape, kDimension).size; }
  static size_t tape_size(const Batch<T>& batch) {
    return kMode == Mode::kAdjoint ? batch.stage_length * Padding<T>(batch.shape, kDimension).size : 0;
  }

  PORTABLE March(const Batch<T>& batch, int64_t game, T* working, T* tape)
      : batch_(batch), game_(batch, game), padding_(batch.shape, kDimension), working_(working), tape_(tape) {}

  template <class Team>
  PORTABLE void run(const Team& team) const {
    clear(team, working_, kSheets, padding_.size);
    if constexpr (kMode == Mode::kAdjoint) {
      backward(team);
    } else {
      forward(team);
    }
  }

 private:
  template <class Team>
  PORTABLE void forward(const Team& team) const {
    constexpr bool kTangent = kMode == Mode::kTangent;
    Sheet<T> now = padding_.sheet(working_, 0, game_.box(0));
    auto d = [&](Sheet<T> sheet) { return Sheet<T>{sheet.cells + 2 * padding_.size, sheet.pitch, sheet.box}; };
    begin(team, game_.initial(batch_.initial), now);
    if constexpr (kTangent) begin(team, game_.initial(batch_.d_initial), d(now));

    for (int done = 0, slot = 0, period = 0, stage = 0;;) {
      for (; slot < batch_.slots && game_.keep[slot] <= done; ++slot) {
        copy_nearest(team, kTangent ? d(now) : now,
                     game_.snapshot(kTangent ? batch_.d_snapshots : batch_.snapshots, slot));
      }
      if (slot == batch_.slots || done >= game_.rounds) break;
      if (stage < batch_.stages && done == stage * batch_.stage_length)
        copy_nearest(team, now, game_.checkpoint(stage++, now.box));
      while (game_.ends[period] <= done) ++period;

      int until = smaller(game_.keep[slot], smaller(game_.ends[period], game_.rounds));
      if (stage < batch_.stages) until = smaller(until, stage * batch_.stage_length);
      const T* coefficients = game_.in_period(batch_.coefficients, period);
      for (; done < until; ++done) {
        const Sheet<T> next = padding_.sheet(working_, (done + 1) % 2, game_.box(done + 1));
        if constexpr (kTangent) {
          Step<Rule, T>::tangent(team, coefficients, game_.in_period(batch_.d_coefficients, period), now, d(now), next,
                                 d(next));
        } else {
          Step<Rule, T>::value(team, coefficients, now, next);
        }
        now = next;
      }
    }
    // No step reads the checkpoints of a game that ends early, but a result must not hold stale memory.
    for (int stage = (game_.steps() + batch_.stage_length - 1) / batch_.stage_length; stage < batch_.stages; ++stage) {
      copy_nearest(team, now, game_.checkpoint(stage, now.box));
    }
  }

  // Each stage is played again from its checkpoint onto the tape, and then undone.
  template <class Team>
  PORTABLE void backward(const Team& team) const {
    clear(team, tape_, batch_.stage_length, padding_.size);
    clear(team, game_.initial(batch_.d_initial).cells, batch_.shape.row, batch_.shape.column);
    clear(team, game_.in_period(batch_.d_coefficients, 0), batch_.periods, kCoefficients);
    Sheet<T> mass = padding_.sheet(working_, 0, game_.box(game_.steps()));
    int slot = batch_.slots - 1, period = batch_.periods - 1;
    auto add_snapshots = [&](int done) {
      for (; slot >= 0 && game_.keep[slot] >= done; --slot)
        add_nearest(team, mass, game_.snapshot(batch_.d_snapshots, slot));
    };

    for (int stage = smaller(batch_.stages, (game_.steps() + batch_.stage_length - 1) / batch_.stage_length);
         stage-- > 0;) {
      const int first = stage * batch_.stage_length, last = smaller(first + batch_.stage_length, game_.steps()) - 1;
      auto taped = [&](int done) { return padding_.sheet(tape_, done - first, game_.box(done)); };
      Sheet<T> now = taped(first);
      begin(team, game_.checkpoint(stage, now.box), now);
      while (period > 0 && game_.ends[period - 1] > first) --period;
      for (int done = first; done <= last; ++done) {
        while (game_.ends[period] <= done) ++period;
        if (done == last) break;
        const Sheet<T> next = taped(done + 1);
        Step<Rule, T>::value(team, game_.in_period(batch_.coefficients, period), now, next);
        now = next;
      }

      Lanes<T> sums[kCoefficients] = {};
      for (int done = last; done >= first; --done) {
        add_snapshots(done + 1);
        while (period > 0 && game_.ends[period - 1] > done) --period;
        T* flows = padding_.sheet(working_, 1, mass.box).cells;
        Step<Rule, T>::adjoint(team, game_.in_period(batch_.coefficients, period), taped(done), mass, flows,
                               padding_.size, sums);
        if (done > first && (period == 0 || game_.ends[period - 1] < done)) continue;
        unrolled<kCoefficients>([&](int k) {
          const double sum = team.sum(lane_sum(sums[k]));
          if (team.index == 0) game_.in_period(batch_.d_coefficients, period)[k] += T(sum);
          sums[k] = Lanes<T>{};
        });
      }
    }
    add_snapshots(0);
    add_nearest(team, game_.initial(batch_.d_initial), mass);
  }

  template <class Team, class From>
  PORTABLE void begin(const Team& team, Sheet<From> from, Sheet<T> sheet) const {
    copy_nearest(team, from, sheet);
    fill_ghosts<kDimension>(team, sheet);
  }

  const Batch<T>& batch_;
  const Game<Rule, T> game_;
  Padding<T> padding_;
  T *working_, *tape_;
};

}  // namespace jaxdrift
