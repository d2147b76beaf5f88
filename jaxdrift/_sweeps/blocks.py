"""Running one function over many games, in blocks that fit the platform, on all of this process's devices."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Int

from jaxdrift._numerics.arrays import float_type
from jaxdrift._sweeps.groups import Group
from jaxdrift.solvers._base import Plan

Places = Int[np.ndarray, " count"]
# Takes a template and one value for each of the recipe's paths. Equal kernels share a compilation.
Kernel = Callable[[Any, list[Any]], Any]

_CPU_BATCH_BYTES = 2**16
_CPU_BLOCK_UPDATES = 2**26
_ACCELERATOR_BATCH_GIGABYTES = 2.0
_ACCELERATOR_BATCH_UPDATES = 2**38


@dataclasses.dataclass(frozen=True)
class Blocking:
    """In one call, each device solves `batches` batches one after another, and a batch is `width` games at once."""

    width: int
    batches: int
    threads: int
    devices: tuple[Any, ...]

    @property
    def games(self) -> int:
        return self.width * self.batches * len(self.devices)


def _local_devices() -> tuple[Any, ...]:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return tuple(jax.local_devices(backend=chosen)) if chosen is None or isinstance(chosen, str) else (chosen,)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_blocking(plan: Plan, games: int, *, gradients: bool, memory_limit: float) -> Blocking:
    devices = _local_devices()
    updates = plan.cells * plan.time_steps
    # Reverse mode keeps about √steps checkpoints, and the intermediate arrays of as many steps.
    gigabytes = plan.gigabytes * (1 + (2 * math.sqrt(plan.time_steps) if gradients else 0))
    per_device = math.ceil(games / len(devices))
    if devices[0].platform != "cpu":
        # An accelerator is filled only by a wide batch, and threads would just contend for it.
        widest = min(_ACCELERATOR_BATCH_GIGABYTES / gigabytes, _ACCELERATOR_BATCH_UPDATES / updates)
        return Blocking(_even_share(per_device, widest), batches=1, threads=1, devices=devices)
    # A CPU is fastest while a batch stays in its own caches. So small a loop uses one core, hence the threads.
    threads = max(1, min(math.ceil(_cores() / len(devices)), int(min(memory_limit / gigabytes, 2**20))))
    per_thread = math.ceil(per_device / threads)
    width = _even_share(per_thread, min(32, _CPU_BATCH_BYTES / (plan.cells * float_type().itemsize)))
    batches = _even_share(math.ceil(per_thread / width), _CPU_BLOCK_UPDATES / (updates * width))
    return Blocking(width, batches, threads, devices)


def _even_share(count: int, most: float) -> int:
    """The size, at most `most` but at least 1, that splits `count` into equal parts with the least padding."""
    return math.ceil(count / math.ceil(count / max(1, int(most))))


@functools.lru_cache(maxsize=64)
def _compiled(kernel: Kernel, width: int, devices: tuple[Any, ...]) -> Callable[..., Any]:
    def on_device(template: Any, columns: list[Any], places: Any) -> Any:
        # The places give the batch its length when the sweep has no parameter axis.
        return jax.lax.map(lambda row: kernel(template, row[0]), (columns, places), batch_size=width)

    if len(devices) > 1:
        spread = PartitionSpec("games")
        on_device = jax.shard_map(
            on_device,
            mesh=Mesh(devices, "games"),
            in_specs=(PartitionSpec(), spread, spread),
            out_specs=spread,
            check_vma=False,
        )
    # XLA keeps to 256-bit vectors unless it is told otherwise. A CPU with no wider ones ignores this.
    options = {"xla_cpu_prefer_vector_width": 512} if devices[0].platform == "cpu" else {}
    return jax.jit(on_device, compiler_options=options)


def run_blocks(kernel: Kernel, group: Group, places: Places, blocking: Blocking) -> Iterator[tuple[Places, Any]]:
    """The kernel's results for the games at these places, a block at a time and in order, as NumPy arrays."""
    compiled = _compiled(kernel, blocking.width, blocking.devices)
    template = jax.tree.map(np.asarray, group.template)
    wide = float_type() == np.float64

    def run(block: Places) -> tuple[Places, Any]:
        # JAX's settings belong to a thread. A short block is padded, since a new length would compile again.
        with jax.enable_x64(wide), jax.default_device(blocking.devices[0]):
            padded = np.resize(block, blocking.games)
            results = compiled(template, group.columns(padded), padded)
            return block, jax.tree.map(lambda array: np.asarray(array)[: len(block)], results)

    blocks = (places[first : first + blocking.games] for first in range(0, len(places), blocking.games))
    with ThreadPoolExecutor(blocking.threads) as pool:
        running: collections.deque[Future[tuple[Places, Any]]] = collections.deque()
        for number, block in enumerate(blocks):
            if number == 0 and blocking.threads > 1:
                # Compile here, or each thread would.
                with jax.enable_x64(wide), jax.default_device(blocking.devices[0]):
                    padded = np.resize(block, blocking.games)
                    compiled.lower(template, group.columns(padded), padded).compile()  # type: ignore[attr-defined]
            running.append(pool.submit(run, block))
            if len(running) > 2 * blocking.threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
