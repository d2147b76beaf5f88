// One large loop on several CPU threads, by tiles with halos.
//
// Each tile copies its cells and their halo, takes a block of steps alone, and hands back the cells that it owns. The
// adjoint is the transpose of that: each tile takes the mass on its own cells back through a stage, and the results are
// added up. So threads meet once in a block, and a value is the same to the last bit however it is tiled.
#pragma once

#include <deque>

#include "chain.h"
#include "helpers.h"
#include "tile.h"

namespace jaxdrift {

// How a batch's loops are cut, along their first axis.
template <class T>
struct Tiling {
  const Batch<T>& batch;
  Footprint footprint;
  Mode mode;
  int threads;

  int length(Box box) const { return footprint.dimension == 1 ? box.columns.size : box.rows.size; }
  int longest() const { return footprint.dimension == 1 ? batch.shape.column : batch.shape.row; }
  int reach() const { return footprint.before + footprint.after; }

  // A shorter tile would spend more on its halo and on meeting the others than it saves.
  int shortest() const {
    return greater(footprint.dimension == 1 ? 128 * kLanes<T> : 16 * reach(),
                   mode == Mode::kAdjoint ? batch.stage_length * reach() / 2 : 0);
  }
  int count(int length) const { return clamp(length / shortest(), 1, threads); }

  // A halo adds a sixteenth to the work of a tile with two neighbours. The adjoint goes by whole stages.
  int block(int length) const { return greater(4, length / count(length) / (8 * reach())); }

  Cell tile_shape() const {
    const int owned = greater(longest() / threads + 1, 2 * shortest());
    const int steps = mode == Mode::kAdjoint ? batch.stage_length : block(owned * threads);
    // The box moves too, by up to a cell in each step.
    const int most = int(smaller<int64_t>(longest(), owned + int64_t(steps) * (reach() + 2)));
    return footprint.dimension == 1 ? Cell{1, most} : Cell{most, batch.shape.column};
  }

  ScratchSize whole_size() const { return {batch, batch.shape, footprint, forward_mode()}; }
  ScratchSize tile_size() const { return {batch, tile_shape(), footprint, mode}; }
  size_t scratch_size() const { return whole_size().working + threads * (tile_size().working + tile_size().tape); }

  // The whole window only holds the state between blocks, so it needs no flows and no tape.
  Mode forward_mode() const { return mode == Mode::kAdjoint ? Mode::kValue : mode; }
};

// It is called like a `Tile`.
template <class T, Mode kMode>
class Tiles {
  using Whole = Tile<CompiledSteps<T>, T, kMode == Mode::kAdjoint ? Mode::kValue : kMode, OneThread>;
  using Part = Tile<CompiledSteps<T>, T, kMode, OneThread, true>;

 public:
  Tiles(Helpers& helpers, const Tiling<T>& tiling, CompiledSteps<T> steps, const Loop<T>& loop, T* scratch)
      : helpers_(helpers), tiling_(tiling), loop_(loop), whole_({}, steps, loop, loop.batch.shape, scratch, scratch) {
    const ScratchSize size = tiling.tile_size();
    for (int k = 0; k < tiling.threads; ++k) {
      T* working = scratch + tiling.whole_size().working + k * (size.working + size.tape);
      parts_.emplace_back(OneThread{}, steps, loop, tiling.tile_shape(), working, working + size.working);
    }
  }

  Window<T> potential() const { return whole_.potential(); }
  Window<T> tangent() const { return whole_.tangent(); }
  void begin(int done, Window<const T> potential, Window<T> tangent) { whole_.begin(done, potential, tangent); }
  void begin_backward(int done) { whole_.begin_backward(done); }
  void add_snapshots(int done, int& slot) const { whole_.add_snapshots(done, slot); }

  void advance(int done, int until) {
    while (done < until) {
      const int end = done + smaller(tiling_.block(tiling_.length(loop_.box(done))), until - done);
      const Window<T> next = whole_.next_window(end);
      on_each_tile(end, [&](Part& tile, int) {
        tile.begin(done, whole_.potential(), whole_.tangent());
        tile.advance(done, end);
        copy_nearest(OneThread{}, tile.potential(), next.on(tile.owned(end)));
        if (kMode == Mode::kTangent) {
          copy_nearest(OneThread{}, tile.tangent(), whole_.tangent_of(next).on(tile.owned(end)));
        }
      });
      whole_.state = next, done = end;
    }
  }

  void undo(int stage, int& slot, T* gradients) {
    const Batch<T>& batch = loop_.batch;
    const int first = stage * batch.stage_length, end = smaller(first + batch.stage_length, loop_.steps());
    const size_t table = size_t(batch.periods) * batch.fields;
    gradients_.resize(table * parts_.size());
    const int tiles = on_each_tile(end, [&](Part& tile, int number) {
      int own_slot = slot;
      tile.begin_backward(end);
      copy_nearest(OneThread{}, whole_.state, tile.state);
      tile.undo(stage, own_slot, &gradients_[number * table]);
    });
    while (slot >= 0 && loop_.keep[slot] > first) --slot;

    // The order of these sums is fixed, so that every run rounds alike.
    const Window<T> mass = whole_.state = whole_.next_window(first);
    for (int row = 0; row < mass.box.rows.size; ++row) OneThread{}.clear(&mass(row, 0), mass.box.columns.size);
    for (int k = 0; k < tiles; ++k) {
      const Window<T> part = parts_[k].state, sum = mass.on(part.box);
      OneThread{}.each(part.box.rows.size, part.box.columns.size, 1, [=](int i, int j) { sum(i, j) += part(i, j); });
    }
    for (size_t k = 0; stage == 0 && k < gradients_.size(); ++k) gradients[k % table] += gradients_[k];
  }

 private:
  // Cuts the cells after `deadline` steps into equal tiles, runs the task on each, and returns how many there are.
  template <class Task>
  int on_each_tile(int deadline, Task task) {
    const Box box = loop_.box(deadline);
    const Range axis = loop_.dimension == 1 ? box.columns : box.rows;
    const int count = tiling_.count(axis.size);
    helpers_.each([&](int k) {
      if (k >= count) return;
      Ownership& ownership = parts_[k].ownership = {};
      ownership.deadline = deadline;
      if (k > 0) ownership.low = axis.first + int64_t(axis.size) * k / count;
      if (k + 1 < count) ownership.high = axis.first + int64_t(axis.size) * (k + 1) / count;
      task(parts_[k], k);
    });
    return count;
  }

  Helpers& helpers_;
  const Tiling<T>& tiling_;
  const Loop<T>& loop_;
  Whole whole_;
  std::deque<Part> parts_;
  std::vector<T> gradients_;
};

}  // namespace jaxdrift
