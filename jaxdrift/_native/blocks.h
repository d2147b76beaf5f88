// How thread blocks share a batch. CUDA runs this, and so do the CPU threads that stand in for it in the tests.
#pragma once

#include "march.h"
#include "step.h"
#include "team.h"
#include "tile.h"

namespace jaxdrift {

// Sizes are in numbers. A loop that fits stays in its block's shared memory from the first step to the last.
struct Launch {
  int blocks;
  ScratchSize scratch;
  bool on_chip;

  PORTABLE size_t shared_size() const { return on_chip ? scratch.working : 0; }
  PORTABLE size_t global_size_per_block() const { return scratch.tape + (on_chip ? 0 : scratch.working); }
};

// `kOnChip` is fixed when compiling, so that the compiler knows which memory each load reads.
template <class Rule, Mode kMode, bool kOnChip, class T, class Team>
PORTABLE void run_block(const Team& team, int block, const Launch& launch, const Batch<T>& batch, T* shared,
                        T* global) {
  T* tape = global + block * launch.global_size_per_block();
  T* working = kOnChip ? shared : tape + launch.scratch.tape;
  for (int64_t number = block; number < batch.loops; number += launch.blocks) {
    const Loop<T> loop(batch, number, Step<Rule, T>::footprint());
    Tile<Step<Rule, T>, T, kMode, Team> tile(team, {}, loop, batch.shape, working, tape);
    march<kMode>(team, loop, tile);
  }
}

}  // namespace jaxdrift
