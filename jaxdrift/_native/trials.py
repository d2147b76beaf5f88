"""Comparing a kernel with the loop in JAX that defines it. A GPU's kernel must pass this before it is used."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._native import cuda
from jaxdrift._native.library import Launch, Library
from jaxdrift._native.target import PERIODS, Case, Target, dimension_of
from jaxdrift._numerics.arrays import float_type

# The losses, and the rules.
Inputs = tuple[Float[Array, "games *window"], eqx.Module]

MODES = ("value", "tangent", "adjoint")
# Of the mean difference, since rounding can tip a single cell's derivative over a kink.
TOLERANCES = {"float64": 1e-9, "float32": 2e-3}
# By dimension: a width and a number of steps. A game has more cells than a block has threads, and fits on any chip.
_SMALL = {1: (301, 12), 2: (17, 9)}
_DRIVER = Path("/proc/driver/nvidia/version")


def inputs_for(case: Case, games: int) -> Inputs:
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


def relative_error(ours: list[Array], theirs: list[Array]) -> float:
    """The worst of any array. It is infinite if either side has a NaN or an infinity."""
    errors = []
    for first, second in zip(ours, theirs, strict=True):
        found, expected = np.asarray(first, float), np.asarray(second, float)
        if not (np.isfinite(found).all() and np.isfinite(expected).all()):
            return np.inf
        errors.append(abs(found - expected).sum() / max(abs(expected).sum(), 1e-30))
    return float(max(errors))


def driver_of(device: jax.Device) -> str:
    module = _DRIVER.read_text().splitlines()[:1] if device.platform == "gpu" and _DRIVER.exists() else []
    return " ".join(" ".join([device.client.platform_version, *module]).split())


def error_of_every_launch(library: Library, case_of: Callable[..., Case], kernel: str, mode: str) -> float:
    """The worst error on a small batch, for each size of block, on the chip and off it."""
    case = case_of(kernel, *_SMALL[dimension_of(kernel)])
    # With more games than blocks, a block goes on to a second game.
    inputs, blocks = inputs_for(case, games=3), 2
    launches = itertools.product(cuda.THREADS, (True, False))
    targets = [Target(launch=Launch(library, threads, blocks, on_chip)) for threads, on_chip in launches]
    expected, *found = jax.jit(lambda inputs: [in_mode(mode, case, each, inputs) for each in (None, *targets)])(inputs)
    return max(relative_error(each, expected) for each in found)


@functools.cache
def fault_of(library: Library, case_of: Callable[..., Case], kernel: str, precision: str, mode: str) -> str | None:
    """What is wrong with this kernel on any kind of card at hand, or None. The errors are cached beside the library."""

    def measure(card: jax.Device) -> float:
        with jax.enable_x64(precision == "float64"), jax.default_device(card):
            return error_of_every_launch(library, case_of, kernel, mode)

    for card in cuda.cards():
        subject = repr((library.name, kernel, precision, mode, card.device_kind, driver_of(card), jax.__version__))
        record = cuda.cache_folder() / "checks" / hashlib.sha256(subject.encode()).hexdigest()[:16]
        try:
            error = float(record.read_bytes())
        except (OSError, ValueError):
            try:
                # This is called while a program is being compiled. A new thread has none of that program's settings.
                with ThreadPoolExecutor(1) as pool:
                    error = pool.submit(measure, card).result()
            except jax.errors.JaxRuntimeError as failure:
                # The card may only have been full, so this is not recorded.
                return f"fails on {card.device_kind}: {str(failure).splitlines()[0]}"
            with contextlib.suppress(OSError):
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_text(repr(error))
        if not error <= TOLERANCES[precision]:
            return f"disagrees with JAX on {card.device_kind}, by {error:.0e}"
    return None
