// The values of several games on a line, one in each lane of a CPU's vectors.
//
// A short line spends much of a step on its ends and its kinks. Games that keep time together share that cost.
#pragma once

#include <algorithm>

#include "chain.h"
#include "loop.h"

namespace jaxdrift {

template <class T>
class Interleaved {
  using Cells = Lanes<T>;
  static constexpr int kPadding = 4;
  static constexpr size_t kMostBytes = 1 << 16;  // Longer lines would leave the cache, and gain little.

 public:
  static size_t line_size(const Batch<T>& batch) { return batch.shape.column + 2 * kPadding; }
  static size_t scratch_size(const Batch<T>& batch) { return (2 * line_size(batch) + batch.fields) * kLanes<T>; }
  static bool suits(CompiledSteps<T> steps, const Batch<T>& batch) {
    return steps.can_interleave() && batch.stages == 0 && 2 * line_size(batch) * sizeof(Cells) <= kMostBytes &&
           batch.fields * sizeof(Cells) <= 4 * kMostBytes;
  }

  // The loops are `first`, and that of the same level in each of the next games.
  Interleaved(CompiledSteps<T> steps, const Batch<T>& batch, int64_t first)
      : steps_(steps), batch_(batch), lead_(batch, first, steps.footprint()) {}

  // Returns false, having done nothing, if the games do not keep time together.
  bool run(T* scratch) {
    const Chain<T>& chain = steps_.chain;
    auto placement = [&](const Loop<T>& of) { return of.in_period(batch_.coefficients, 0) + chain.own; };
    for (int lane = 1; lane < kLanes<T>; ++lane) {
      const Loop<T> other = loop(lane);
      if (!chain.links.empty() &&
          !std::equal(placement(other), placement(other) + chain.placement(), placement(lead_))) {
        return false;
      }
      if (!std::equal(other.ends, other.ends + batch_.periods, lead_.ends) ||
          !std::equal(other.keep, other.keep + batch_.slots, lead_.keep) || !lead_.across.widen(other.across)) {
        return false;
      }
    }
    Cells* now = reinterpret_cast<Cells*>(scratch) + kPadding;
    Cells* next = now + line_size(batch_);
    Cells* coefficients = next + line_size(batch_) - kPadding;
    Range range = lead_.box(0).columns;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const Window<const T> window = loop(lane).initial(batch_.initial);
      for (int i = 0; i < range.size; ++i) now[i][lane] = window(0, nearest(range.first + i, window.box.columns));
    }

    for (int done = 0, slot = 0, period = 0;;) {
      for (; slot < batch_.slots && lead_.keep[slot] <= done; ++slot) {
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          const Window<T> window = loop(lane).snapshot(batch_.snapshots, slot);
          for (int i = 0; i < window.box.columns.size; ++i)
            window(0, i) = now[nearest(window.box.columns.first + i, range)][lane];
        }
      }
      if (done >= lead_.steps()) return true;
      period = lead_.period_of(done, period);
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const T* own = loop(lane).in_period(batch_.coefficients, period);
        for (int k = 0; k < batch_.fields; ++k) coefficients[k][lane] = own[k];
      }
      const int until = smaller(lead_.keep[slot], smaller(lead_.ends[period], lead_.steps()));
      for (; done < until; ++done) {
        const Range narrower = lead_.box(done + 1).columns;
        now[-2] = now[-1] = now[0], now[range.size + 1] = now[range.size] = now[range.size - 1];
        steps_.in_round(lead_.rounds - 1 - done)
            .interleaved(coefficients, now + narrower.first - range.first, next, narrower);
        std::swap(now, next), range = narrower;
      }
    }
  }

 private:
  Loop<T> loop(int lane) const { return {batch_, lead_.number + lane * batch_.levels, steps_.footprint()}; }

  static int nearest(int cell, Range range) { return clamp(cell - range.first, 0, range.size - 1); }

  const CompiledSteps<T> steps_;
  const Batch<T>& batch_;
  Loop<T> lead_;
};

}  // namespace jaxdrift
