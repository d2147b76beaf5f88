"""Running a kernel beside JAX on one device, and recording the outcome."""

import functools
import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._checking.cases import KERNELS, PERIODS, Case
from jaxdrift._native.library import Target
from jaxdrift._native.record import Machine, Trial, as_record, recorded_trials
from jaxdrift._storage.atomic import replacing
from jaxdrift._validation.arrays import float_type

# The losses, and the rules.
Inputs = tuple[Float[Array, "games *window"], eqx.Module]

# By platform and dimension: the games in a batch, and the width of their window. The first is cut into tiles on a CPU,
# and on a GPU it is too large for a multiprocessor's own memory if it is a plane.
_BATCHES = {
    "cpu": {1: [(1, 6001), (37, 301)], 2: [(1, 221), (5, 71)]},
    "cuda": {1: [(1, 8001), (1024, 2001)], 2: [(1, 301), (256, 101)]},
}
_STEPS = {1: 400, 2: 64}
# Of the mean difference, since rounding can tip a single cell's derivative over a kink.
_TOLERANCES = {"float64": 1e-9, "float32": 2e-3}
_MODES = ("value", "tangent", "adjoint")


def trial_count(target: Target, kernel: str) -> int:
    return len(_TOLERANCES) * len(_BATCHES[target.platform][KERNELS[kernel].dimension]) * len(_MODES)


def run_trials(target: Target, kernel: str, device: jax.Device) -> Iterator[Trial]:
    dimension, make_case = KERNELS[kernel]
    for precision, tolerance in _TOLERANCES.items():
        for games, width in _BATCHES[target.platform][dimension]:
            with jax.enable_x64(precision == "float64"), jax.default_device(device):
                case = make_case(width, _STEPS[dimension])
                outcomes = _outcomes(case, target, _smooth_inputs(case, games))
            for mode, (error, seconds, jax_seconds) in zip(_MODES, outcomes, strict=True):
                cells, agrees = math.prod(case.window[-dimension:]), error is not None and error <= tolerance
                yield Trial(kernel, precision, mode, games, cells, error, agrees, seconds, jax_seconds)


def save_trials(machine: Machine, trials: list[Trial]) -> None:
    """They replace the earlier trials of their kernels."""
    kernels = {trial.kernel for trial in trials}
    others = [trial for trial in recorded_trials(machine) if trial.kernel not in kernels]
    with replacing(machine.record_file, overwrite=True) as temporary:
        temporary.write_text(json.dumps(as_record(machine, others + trials)), encoding="utf-8")


def _smooth_inputs(case: Case, games: int) -> Inputs:
    """Losses with a few kinks and a jump, as real ones have. Noise would put one in every cell, and skew the times."""
    random, cells = np.random.default_rng(0), np.indices(case.window)
    rates, phases = random.uniform(0.03, 0.1, (games, len(cells))), random.uniform(0, 6, games)
    waves = np.sin(np.tensordot(rates, cells, 1).T + phases).T
    losses = waves + np.cos(0.07 * cells[-1]) + (cells[-1] > 0.4 * case.window[-1])
    rules = jax.jit(jax.vmap(case.rules))(random.uniform(0, 0.2, (games, PERIODS)))
    return jnp.asarray(losses, float_type()), rules


def in_mode(mode: str, case: Case, target: Target | None, inputs: Inputs) -> list[Array]:
    """The snapshots, their change in one direction, or the gradient of one weighted sum of them."""

    def waves(like: Array) -> Array:
        return 1.5 + jnp.cos(0.01 * jnp.arange(like.size, dtype=like.dtype)).reshape(like.shape)

    batch = jax.vmap(functools.partial(case.loop, target))
    if mode == "value":
        return [batch(*inputs)]
    if mode == "tangent":
        return [jax.jvp(batch, inputs, jax.tree.map(lambda leaf: leaf * waves(leaf), inputs))[1]]
    snapshots, transpose = jax.vjp(batch, *inputs)
    return jax.tree.leaves(transpose(waves(snapshots)))


def _outcomes(case: Case, target: Target, inputs: Inputs) -> list[tuple[float | None, float | None, float | None]]:
    """For each mode, the error, and the seconds of the kernel and of JAX. All is compiled before anything is timed."""
    with ThreadPoolExecutor() as pool:
        programs = {
            (mode, side): pool.submit(jax.jit(functools.partial(in_mode, mode, case, side)).lower(inputs).compile)
            for mode in _MODES
            for side in (target, None)
        }
    outcomes: list[tuple[float | None, float | None, float | None]] = []
    for mode in _MODES:
        try:
            ours, seconds = _timed(programs[mode, target].result(), inputs)
            theirs, jax_seconds = _timed(programs[mode, None].result(), inputs)
        except jax.errors.JaxRuntimeError as fault:
            logging.getLogger("jaxdrift").error("%s", str(fault).splitlines()[0])
            outcomes.append((None, None, None))
        else:
            outcomes.append((relative_error(ours, theirs), seconds, jax_seconds))
    return outcomes


def _timed(program: Callable[[Inputs], list[Array]], inputs: Inputs) -> tuple[list[Array], float]:
    """The result, and the best of at least two runs."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times) < 0.05):
        began = time.perf_counter()
        result = jax.block_until_ready(program(inputs))
        times.append(time.perf_counter() - began)
    return result, min(times)


def relative_error(ours: list[Array], theirs: list[Array]) -> float | None:
    """The worst of any array, or None if either side has a NaN or an infinity."""
    errors = []
    for first, second in zip(ours, theirs, strict=True):
        found, expected = np.asarray(first, float), np.asarray(second, float)
        if not (np.isfinite(found).all() and np.isfinite(expected).all()):
            return None
        errors.append(abs(found - expected).sum() / max(abs(expected).sum(), 1e-30))
    return float(max(errors))
