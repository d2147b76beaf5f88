// How thread blocks share a batch. CUDA runs this, and so do the CPU threads that stand in for it in the tests.
#pragma once

#include "march.h"
#include "team.h"

namespace jaxdrift {

// Sizes are in numbers. A game that fits stays in its block's shared memory from the first step to the last.
struct Launch {
  int blocks;
  size_t working, tape;
  bool on_chip;

  PORTABLE size_t shared_size() const { return on_chip ? working : 0; }
  PORTABLE size_t global_size_per_block() const { return tape + (on_chip ? 0 : working); }
};

template <class Loop, class T>
Launch plan_launch(const Batch<T>& batch, int64_t most_blocks, size_t shared_bytes) {
  const size_t working = Loop::working_size(batch);
  return {int(smaller(batch.games, most_blocks)), working, Loop::tape_size(batch), working * sizeof(T) <= shared_bytes};
}

template <class Loop, class T, class Team>
PORTABLE void run_block(const Team& team, int block, const Launch& launch, const Batch<T>& batch, T* shared,
                        T* global) {
  T* tape = global + block * launch.global_size_per_block();
  for (int64_t game = block; game < batch.games; game += launch.blocks) {
    Loop(batch, game, launch.on_chip ? shared : tape + launch.tape, tape).run(team);
  }
}

}  // namespace jaxdrift
