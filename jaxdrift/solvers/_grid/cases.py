"""A game of any size for each kernel of the grids, on which to compare it with JAX."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdrift._core.loop import timetable
from jaxdrift._core.problem import lower
from jaxdrift._core.stopping import MovingObstacle, Payments
from jaxdrift._native.chain import Chain
from jaxdrift._native.target import Case, Target, dimension_of, norm_of, waves_on
from jaxdrift._numerics.arrays import Scalar
from jaxdrift.games._continuous import Game
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.losses import Square
from jaxdrift.norms import Polytope
from jaxdrift.norms._base import NormLike
from jaxdrift.norms._gauges import PNorm
from jaxdrift.solvers._grid.choice_stencil import LONGEST, VaryingWidest, choice_stencil
from jaxdrift.solvers._grid.euler import (
    Edges,
    Rule,
    Stencil,
    VaryingChoice,
    VaryingHamiltonian,
    euler_steps,
    for_step,
    plain_hamiltonian,
    softened_stencil,
    upwind_stencil,
)

_SKEWED = np.array([[1, 0.6], [0.6, 0.5]])
KERNELS: tuple[str, ...] = (
    "line stencil",
    "softened line stencil",
    "line choice",
    "line stencil terms",
    "plane stencil terms",
)
KERNELS += tuple(
    f"{rule} {p}" for rule in ("plane stencil", "softened plane stencil", "plane choice") for p in (1, 2, "inf")
)


def case_of(kernel: str, width: int, count: int) -> Case:
    sizes = dimension_of(kernel), norm_of(kernel) or Polytope([-0.3, 1.0]), width, count
    if kernel.endswith("terms"):
        return _stencils_with_terms(*sizes)
    if "choice" in kernel:
        # JAX takes a few choices in one formula, and more in a loop.
        return _stencils(functools.partial(_choice_of, 2 if kernel.endswith(("1", "inf")) else 5), *sizes)
    return _stencils(softened_stencil if "softened" in kernel else upwind_stencil, *sizes)


def _stencils(
    make: Callable[[Hamiltonian, Scalar], Rule], dimension: int, norm: NormLike, width: int, count: int
) -> Case:
    """Two grids, whose first period is empty."""
    sizes, counts = (width // 6 + 1, width // 2), np.array([[0, count // 5, 1], [0, count - count // 3, count // 3]])
    problem = lower(Game(loss=Square(), delta=0, diffusion=_SKEWED[:dimension, :dimension], norm=norm))

    def loop(target: Target | None, losses: Array, stencils: eqx.Module) -> Array:
        assert isinstance(stencils, Stencil | Chain)
        times = timetable(problem.scheduled_delta, jnp.ones(counts.shape), counts)
        return euler_steps(stencils, losses, sizes, times, target).ravel()

    def rules(deltas: Array) -> Rule:
        def stencil(spacing: Scalar, delta: Scalar) -> Rule:
            return make(plain_hamiltonian(problem, jnp.full(dimension, spacing), 3 * delta), spacing**2 / 5)

        return jax.vmap(jax.vmap(stencil, (None, 0)), (0, None))(jnp.array([0.6, 0.3]), deltas)

    return Case(loop, (2,) + (2 * sizes[1] + 1,) * dimension, rules)


def _choice_of(count: int, hamiltonian: Hamiltonian, duration: Scalar) -> Rule:
    dimension, random = len(hamiltonian.diffusivity), np.random.default_rng(0)
    pairs = dimension * (dimension + 1) // 2
    rates = random.uniform(0, 2 / pairs, (count, pairs)) * (np.arange(count * pairs) != 4).reshape(count, pairs)
    offsets = random.integers(-LONGEST, LONGEST + 1, (count, pairs, dimension)).astype(float)
    drift = eqx.tree_at(lambda h: h.diffusivity, hamiltonian, 0 * hamiltonian.diffusivity)
    return choice_stencil(drift, rates * hamiltonian.diffusivity[0], jnp.asarray(offsets), duration, soften=True)


def _stencils_with_terms(dimension: int, norm: NormLike, width: int, count: int) -> Case:
    """Every stage of a grid at once."""
    shape = (2 * (width // 2) + 1,) * dimension
    waves = waves_on(shape, 8)

    def make(hamiltonian: Hamiltonian, duration: Scalar) -> Chain[Stencil]:
        delta, by_axis = hamiltonian.delta, waves[:dimension]
        varying = Hamiltonian(
            (0.03 + delta / 30) * (1 + by_axis),
            delta * duration * waves[2],
            PNorm(1.0),
            drift=delta / 30 * by_axis[::-1],
        )
        unit = Stencil(
            for_step(
                Hamiltonian(jnp.zeros(dimension), jnp.ones(()), hamiltonian.norm, hamiltonian.to_weights), jnp.ones(())
            )
        )
        choice = (
            VaryingChoice(delta, delta / 20 * waves[3], delta / 9 * waves[4])
            if dimension == 1
            else VaryingWidest(delta / 20 * waves.reshape(2, 4, *shape))
        )
        stages = (
            VaryingHamiltonian(varying, dimension),
            choice,
            Payments(1 - delta / 9, delta / 9 * waves[5]),
            MovingObstacle(waves[7] - 4 * delta, delta / 50 * waves[0]),
            Edges(waves[6 : 6 + dimension] - 2 * delta, delta * by_axis, dimension),
        )
        return Chain(unit, stages, jnp.full((1, dimension), -float(width // 2)), jnp.zeros(dimension), shape)

    return _stencils(make, dimension, norm, width, count)
