// The values of several games on a line, one in each lane of a CPU's vectors.
//
// A short line spends much of a step on its ends and its kinks. Games that keep time together share that cost.
#pragma once

#include <algorithm>

#include "game.h"
#include "step.h"

namespace jaxdrift {

template <class Rule, class T>
class Abreast {
  using Cells = Lanes<T>;
  static constexpr int kTaps = Rule::kTaps, kPadding = 2;
  static constexpr size_t kMostBytes = 1 << 16;  // Longer lines would leave the cache, and gain little.

 public:
  static size_t working_size(const Batch<T>& batch) { return 2 * (batch.shape.column + 2 * kPadding) * kLanes<T>; }
  static bool suits(const Batch<T>& batch) {
    return batch.stages == 0 && working_size(batch) * sizeof(T) <= kMostBytes;
  }

  // The games are `first` and its next copies.
  Abreast(const Batch<T>& batch, int64_t first) : batch_(batch), lead_(batch, first) {}

  // Returns false, having done nothing, if the games do not keep time together.
  bool run(T* memory) {
    for (int lane = 1; lane < kLanes<T>; ++lane) {
      const Game<Rule, T> other = game(lane);
      if (!std::equal(other.ends, other.ends + batch_.periods, lead_.ends) ||
          !std::equal(other.keep, other.keep + batch_.slots, lead_.keep) || !lead_.across.widen(other.across)) {
        return false;
      }
    }
    Cells* now = reinterpret_cast<Cells*>(memory) + kPadding;
    Cells* next = now + batch_.shape.column + 2 * kPadding;
    Range range = lead_.box(0).columns;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const Sheet<const T> window = game(lane).initial(batch_.initial);
      for (int i = 0; i < range.size; ++i) now[i][lane] = window(0, nearest(range.first + i, window.box.columns));
    }

    for (int done = 0, slot = 0, period = 0;;) {
      for (; slot < batch_.slots && lead_.keep[slot] <= done; ++slot) {
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          const Sheet<T> window = game(lane).snapshot(batch_.snapshots, slot);
          for (int i = 0; i < window.box.columns.size; ++i)
            window(0, i) = now[nearest(window.box.columns.first + i, range)][lane];
        }
      }
      if (slot == batch_.slots || done >= lead_.rounds) return true;
      while (lead_.ends[period] <= done) ++period;
      Cells coefficients[Rule::kCoefficients];
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        for (int k = 0; k < Rule::kCoefficients; ++k)
          coefficients[k][lane] = game(lane).in_period(batch_.coefficients, period)[k];
      }
      for (const int until = smaller(lead_.keep[slot], smaller(lead_.ends[period], lead_.rounds)); done < until;
           ++done) {
        const Range narrower = lead_.box(done + 1).columns;
        now[-1] = now[0], now[range.size] = now[range.size - 1];
        step(coefficients, now + narrower.first - range.first + Rule::tap(0).column, next, narrower.size);
        std::swap(now, next), range = narrower;
      }
    }
  }

 private:
  Game<Rule, T> game(int lane) const { return {batch_, lead_.number + lane * batch_.loops}; }

  static int nearest(int cell, Range range) { return clamp(cell - range.first, 0, range.size - 1); }

  // The taps are neighbours, so all but the last are still in registers.
  static void step(const Cells* numbers, const Cells* from, Cells* to, int count) {
    Cells arguments[kTaps + Rule::kCoefficients];
    unrolled<kTaps - 1>([&](auto k) { arguments[k + 1] = from[k]; });
    unrolled<Rule::kCoefficients>([&](auto k) { arguments[kTaps + k] = numbers[k]; });
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      unrolled<kTaps - 1>([&](auto k) { arguments[k] = arguments[k + 1]; });
      arguments[kTaps - 1] = from[i + kTaps - 1];
      to[i] = evaluate<Rule>([&](auto k) { return Dual<T>{arguments[k], {}}; }).value;
    }
  }

  const Batch<T>& batch_;
  Game<Rule, T> lead_;
};

}  // namespace jaxdrift
