"""Running one function over many games, in blocks that fit the platform, on all of this process's devices."""

import collections
import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from jaxdrift._core.plan import Cost
from jaxdrift._native.backends import default_devices
from jaxdrift._numerics.arrays import Scalar, float_type
from jaxdrift.games._common import AbstractGame

# Takes a template, a value for each of the recipe's paths, and the rounds if they vary. Equal jobs share a compilation.
Job = Callable[[AbstractGame, list[Array], Scalar | None], PyTree[Array]]
Places = Int[np.ndarray, " count"]
# For some games: the value of each of the recipe's paths, and their rounds if those vary.
Columns = tuple[list[Float[np.ndarray, "count ..."]], Float[np.ndarray, " count"] | None]
# Some games, and the results for each.
Block = tuple[Places, PyTree[np.ndarray]]
Program = tuple[jax.stages.Compiled, float]

# A loop in JAX is fastest while a whole batch stays in a core's first cache. A kernel takes one game at a time.
_CPU_JAX_BYTES, _CPU_KERNEL_BYTES, _CPU_WIDTH_IN_JAX = 2**16, 2**20, 32.0
# For a plan that knows no sizes. Its compiled program tells the truth, and the blocks then shrink to fit.
_LEAST_GIGABYTES = 2e-5
# A batch takes a few milliseconds, so that padding a short one costs little. A long sweep makes each call of several.
_CPU_BATCH_UPDATES, _CPU_BLOCK_UPDATES = 2**23, 2**28
_SHORT_SURVEY, _SURVEY_WIDTH = 2**10, 2**14
_ACCELERATOR_BATCH_GIGABYTES = 2.0
_ACCELERATOR_BATCH_UPDATES = 2**38


@dataclasses.dataclass(frozen=True)
class Blocking:
    """In one call, each device solves `batches` batches one after another, and a batch is `width` games at once.
    A call may take this many `gigabytes` of a device."""

    width: int
    batches: int
    threads: int
    devices: tuple[jax.Device, ...]
    gigabytes: float

    @property
    def games(self) -> int:
        return self.width * self.batches * len(self.devices)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_blocking(cost: Cost, games: int, *, gradients: bool) -> Blocking:
    """A first guess, from the plan and the work of one game, for this process's share of the games."""
    devices, updates, limit, in_cache = default_devices(), cost.updates, cost.memory_limit, _CPU_WIDTH_IN_JAX
    gigabytes = (cost.gradient_gigabytes if gradients else cost.gigabytes) or _LEAST_GIGABYTES
    if cost.cells:
        window = cost.cells * float_type().itemsize
        in_cache = _CPU_KERNEL_BYTES / window if cost.target else min(in_cache, _CPU_JAX_BYTES / window)
    per_device = math.ceil(games / len(devices))
    if devices[0].platform != "cpu":
        # An accelerator is filled only by a wide batch, and threads would just contend for it.
        budget = min(_ACCELERATOR_BATCH_GIGABYTES, limit)
        width = _even_share(per_device, min(budget / gigabytes, _ACCELERATOR_BATCH_UPDATES / updates))
        return Blocking(width, batches=1, threads=1, devices=devices, gigabytes=budget)
    # XLA runs so small a program on one core, hence the threads.
    threads = max(1, int(min(math.ceil(_cores() / len(devices)), limit / gigabytes)))
    budget = limit / threads
    # The sizes follow the work of a game, and hardly the number of games, so that another length seldom compiles.
    width = _power_below(min(in_cache, budget / gigabytes, max(_CPU_BATCH_UPDATES / updates, _lanes(cost))), 2)
    batches = _power_below(min(per_device / (4 * threads * width), _CPU_BLOCK_UPDATES / (updates * width)), 8)
    return Blocking(width, batches, threads, devices, budget)


def _lanes(cost: Cost) -> int:
    """A kernel works on this many short lines at once. It spreads one large game over the cores."""
    return 8 if cost.target and cost.updates < _CPU_BLOCK_UPDATES / 16 else 1


def _power_below(most: float, base: int) -> int:
    return base ** int(math.log(max(most, 1), base) + 1e-9)


def blocking_to_measure(games: int) -> Blocking:
    """For a job that only looks at each game, with no time loop."""
    devices = default_devices()
    width = _SURVEY_WIDTH if games > 4 * _SHORT_SURVEY * len(devices) else _SHORT_SURVEY
    return Blocking(width, batches=1, threads=1, devices=devices, gigabytes=_ACCELERATOR_BATCH_GIGABYTES)


def _even_share(count: int, most: float) -> int:
    """The size, at most `most` but at least 1, that splits `count` into equal parts with the least padding."""
    return math.ceil(count / math.ceil(count / max(1, int(most))))


def _jitted(job: Job, width: int, devices: tuple[jax.Device, ...]) -> jax.stages.Wrapped:
    def on_device(template: AbstractGame, columns: PyTree[Array], places: Array) -> PyTree[Array]:
        # The places give the batch its length when the sweep has no parameter axis.
        def one(row: PyTree[Array]) -> PyTree[Array]:
            return job(template, *row[0])

        rows = columns, places
        return jax.vmap(one)(rows) if len(places) == width else jax.lax.map(one, rows, batch_size=width)

    if len(devices) == 1:
        return jax.jit(on_device)
    spread, mesh = PartitionSpec("games"), Mesh(devices, "games")
    return jax.jit(
        jax.shard_map(
            on_device, mesh=mesh, in_specs=(PartitionSpec(), spread, spread), out_specs=spread, check_vma=False
        )
    )


@functools.lru_cache(maxsize=64)
def _compiling(
    job: Job,
    structure: Any,
    types: tuple[jax.ShapeDtypeStruct, ...],
    blocking: Blocking,
    _key: Hashable,
) -> Future[Program]:
    """The job is traced here, under this thread's settings, and compiled on another core.

    `structure` and `types` are those of the job's arguments for a single game. `_key` is all else that it depends on:
    the precision, and what the user's functions compute, which changes if they read a global.
    """
    template, *row = structure.unflatten(types)
    rows = jax.tree.map(lambda one: jax.ShapeDtypeStruct((blocking.games, *one.shape[1:]), one.dtype), row)
    lowered, pool = _jitted(job, blocking.width, blocking.devices).lower(template, *rows), ThreadPoolExecutor(1)
    compiled = pool.submit(jax.enable_x64(float_type() == np.float64)(_compiled), lowered)
    pool.shutdown(wait=False)
    return compiled


def _compiled(lowered: jax.stages.Lowered) -> Program:
    """The program, and the gigabytes that it takes."""
    compiled = lowered.compile()
    return compiled, getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0) / 1e9


def _fitted(
    compiling: Callable[[Blocking], Future[Program]], blocking: Blocking
) -> tuple[jax.stages.Compiled, Blocking]:
    """The compiled job, and a blocking in which it fits: a plan knows nothing of what the user's loss takes."""
    while True:
        if (future := compiling(blocking)).exception():
            _compiling.cache_clear()
        compiled, needed = future.result()
        if needed <= blocking.gigabytes or blocking.width == 1:
            return compiled, blocking
        blocking = dataclasses.replace(blocking, width=max(1, int(0.9 * blocking.width * blocking.gigabytes / needed)))


def run_blocks(
    job: Job,
    template: AbstractGame,
    columns: Callable[[Places], Columns],
    places: Places,
    blocking: Blocking,
    code: str | None,
) -> Iterator[Block]:
    """The job's results for the games at these places, a block at a time and in order, as NumPy arrays.

    The job begins to compile at once, and runs when the first block is asked for. `code` is a digest of the user's own
    functions.
    """
    template, wide = jax.tree.map(np.asarray, template), float_type() == np.float64

    def arguments(block: Places, count: int) -> tuple[AbstractGame, Columns, Places]:
        # A short block is padded, since a new length would compile again.
        padded = np.resize(block, count)
        return template, columns(padded), padded

    leaves, structure = jax.tree.flatten(arguments(places, 1))
    types = tuple(jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves)
    compiling = functools.partial(_compiling, job, structure, types, _key=(wide, code))
    compiling(blocking)

    def run(compiled: jax.stages.Compiled, blocking: Blocking, block: Places) -> Block:
        # JAX's settings belong to a thread. A failed game is NaN by design, and has its status.
        with jax.enable_x64(wide), jax.default_device(blocking.devices[0]), jax.debug_nans(False):
            results = compiled(*arguments(block, blocking.games))
            return block, jax.tree.map(lambda array: np.asarray(array)[: len(block)], results)

    def blocks() -> Iterator[Block]:
        compiled, fitted = _fitted(compiling, blocking)
        if len(places) <= fitted.games:
            yield run(compiled, fitted, places)
            return
        failed = threading.Event()

        def unless_failed(block: Places) -> Block:
            # Ctrl-C ends the blocks that are running, and those that wait must not then begin.
            if failed.is_set():
                raise CancelledError
            try:
                return run(compiled, fitted, block)
            except BaseException:
                failed.set()
                raise

        with ThreadPoolExecutor(fitted.threads) as pool:
            running: collections.deque[Future[Block]] = collections.deque()
            try:
                for first in range(0, len(places), fitted.games):
                    running.append(pool.submit(unless_failed, places[first : first + fitted.games]))
                    if len(running) > 2 * fitted.threads:
                        yield running.popleft().result()
                while running:
                    yield running.popleft().result()
            except KeyboardInterrupt:
                failed.set()
                # A block that finished behind a slower one is kept.
                yield from (future.result() for future in running if future.done() and not future.exception())
                raise
            finally:
                failed.set()

    return blocks()
