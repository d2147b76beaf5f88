"""A time loop for each kernel, of any size. Each keeps several snapshots, and its δ changes on the way."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._games.continuous import Game
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._games.hamiltonian import Hamiltonian
from jaxdrift._games.rounds import LineRound, Round, VaryingRound
from jaxdrift._games.stopping import Obstacle, Payments
from jaxdrift._lattice.backward import play_back
from jaxdrift._lattice.terms import Pages, chain_back
from jaxdrift._lattice.window import Layout, Window
from jaxdrift._native.chain import Chain
from jaxdrift._native.library import Target
from jaxdrift._pde.choice_stencil import VaryingWidest, choice_stencil
from jaxdrift._pde.directions import LONGEST
from jaxdrift._pde.euler import euler_steps
from jaxdrift._pde.stages import Edges, VaryingChoice, VaryingHamiltonian
from jaxdrift._pde.stencil import Rule, Stencil, for_step, softened_stencil, upwind_stencil
from jaxdrift._schemes.timetable import timetable
from jaxdrift._validation.arrays import Scalar
from jaxdrift.losses import Square
from jaxdrift.norms import Norm, Polytope
from jaxdrift.norms._gauges import PNorm
from jaxdrift.steps import regular

PERIODS = 3
_SKEWED = np.array([[1, 0.6], [0.6, 0.5]])


class Case(NamedTuple):
    """`loop(target, losses, rules)` gives the snapshots of one game, from losses of the shape `window`. `rules` takes a
    δ below 0.2 for each of the `PERIODS`."""

    loop: Callable[[Target | None, Array, eqx.Module], Float[Array, " snapshots"]]
    window: tuple[int, ...]
    rules: Callable[[Float[Array, " periods"]], eqx.Module]


class Family(NamedTuple):
    """`case(width, steps)` has about that many cells along each axis."""

    dimension: int
    case: Callable[[int, int], Case]


def _norm(dimension: int, p: float) -> Norm | float:
    """On a line, one kernel serves every norm, so it gets one that is not even."""
    return Polytope([-0.3, 1.0]) if dimension == 1 else p


def _rounds(dimension: int, p: float, width: int, count: int) -> Case:
    steps = np.array([-1, 2] if dimension == 1 else [[1, 0], [0.5, 1.5], [-1.5, -1.4]])
    game = DiscreteGame(loss=Square(), delta=0, rounds=count, steps=steps, norm=_norm(dimension, p))
    layout = Layout(game._lattice, count, math.inf, max(width - count, 1) / math.sqrt(count))
    ends, keep = np.array([1, count // 3, count]), np.array([0, count // 5 + 1, count // 5 + 2, count - 1])

    def loop(target: Target | None, losses: Array, rules: eqx.Module) -> Array:
        assert isinstance(rules, Round | LineRound)
        cones = jnp.stack([game._frame.zero_step, layout.margin.astype(float), *np.full((2, dimension), np.inf)], 1)
        windows = play_back(layout, Window(losses, jnp.asarray(-layout.margin)), rules, ends, cones, keep, target)
        exact = (tuple(map(slice, layout.exact_shape(count - done))) for done in keep)
        return jnp.concatenate([windows.values[slot][cells].ravel() for slot, cells in enumerate(exact)])

    return Case(loop, layout.shape, jax.vmap(lambda delta: game._round_with(delta).simplified()))


def _stencils(make: Callable[[Hamiltonian, Scalar], Rule], dimension: int, p: float, width: int, count: int) -> Case:
    """Two grids, whose first period is empty."""
    sizes, counts = (width // 6 + 1, width // 2), np.array([[0, count // 5, 1], [0, count - count // 3, count // 3]])
    game = Game(loss=Square(), delta=0, diffusion=_SKEWED[:dimension, :dimension], norm=_norm(dimension, p))

    def loop(target: Target | None, losses: Array, stencils: eqx.Module) -> Array:
        assert isinstance(stencils, Stencil | Chain)
        times = timetable(jnp.zeros(()), jnp.ones(counts.shape), counts)
        return euler_steps(stencils, losses, sizes, times, target).ravel()

    def rules(deltas: Array) -> Rule:
        def stencil(spacing: Scalar, delta: Scalar) -> Rule:
            return make(game._hamiltonian(jnp.full(dimension, spacing), 3 * delta), spacing**2 / 5)

        return jax.vmap(jax.vmap(stencil, (None, 0)), (0, None))(jnp.array([0.6, 0.3]), deltas)

    return Case(loop, (2,) + (2 * sizes[1] + 1,) * dimension, rules)


def _choice_of(count: int, hamiltonian: Hamiltonian, duration: Scalar) -> Rule:
    dimension, random = len(hamiltonian.diffusivity), np.random.default_rng(0)
    pairs = dimension * (dimension + 1) // 2
    rates = random.uniform(0, 2 / pairs, (count, pairs)) * (np.arange(count * pairs) != 4).reshape(count, pairs)
    offsets = random.integers(-LONGEST, LONGEST + 1, (count, pairs, dimension)).astype(float)
    drift = eqx.tree_at(lambda h: h.diffusivity, hamiltonian, 0 * hamiltonian.diffusivity)
    return choice_stencil(drift, rates * hamiltonian.diffusivity[0], jnp.asarray(offsets), duration, soften=True)


def _by_cell(shape: tuple[int, ...], count: int) -> Float[np.ndarray, "count *cells"]:
    """Waves between 0 and 1."""
    cells = np.indices(shape)
    return np.array(
        [0.5 + 0.5 * np.sin(np.tensordot(0.3 / (1 + k + np.arange(len(shape))), cells, 1) + k) for k in range(count)]
    )


def _rounds_with_terms(dimension: int, width: int, count: int) -> Case:
    """Every stage of a lattice at once, on pages that take turns."""
    game = DiscreteGame(loss=Square(), delta=0, rounds=count, steps=regular(dimension), norm=_norm(dimension, 2))
    layout = Layout(game._lattice, count, math.inf, max(width - count, 1) / math.sqrt(count))
    pages, velocity = Pages(layout, dimension + 1), np.full(dimension, 1 / (dimension + 1))
    ends, keep = np.array([1, count // 3, count]), np.array([0, count // 5 + 1, count - 1])

    def loop(target: Target | None, losses: Array, rules: eqx.Module) -> Array:
        assert isinstance(rules, Chain)
        cones = np.stack([velocity, layout.margin, *np.full((2, dimension), np.inf)], 1)
        final = Window(losses, jnp.asarray(-layout.margin))
        windows = play_back(layout, final, rules, ends, jnp.asarray(cones), keep, target, chain_back)
        exact = (tuple(map(slice, layout.exact_shape(count - done))) for done in keep)
        return jnp.concatenate([windows.values[slot][cells].ravel() for slot, cells in enumerate(exact)])

    def rule(delta: Scalar) -> Chain:
        waves = _by_cell((pages.count, *pages.shape), 3)
        stages = (
            VaryingRound(velocity + delta / 9, delta * waves[0]),
            Payments(1 - delta, delta * waves[1]),
            Obstacle(waves[2] - 3 * delta),
        )
        corners = np.floor(np.arange(pages.count)[:, None] * velocity[None]) - np.array([pages.shape]) // 2
        return Chain(
            VaryingRound.unit(game._round_with(delta)), stages, jnp.asarray(corners), jnp.ones(dimension), pages.shape
        )

    return Case(loop, layout.shape, jax.vmap(rule))


def _stencils_with_terms(dimension: int, width: int, count: int) -> Case:
    """Every stage of a grid at once."""
    shape = (2 * (width // 2) + 1,) * dimension
    waves = _by_cell(shape, 8)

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
            Edges(waves[6 : 6 + dimension] - 2 * delta, delta * by_axis, dimension),
        )
        return Chain(unit, stages, jnp.full((1, dimension), -float(width // 2)), jnp.zeros(dimension), shape)

    return _stencils(make, dimension, 2, width, count)


def _families() -> dict[str, Family]:
    families: dict[str, Family] = {}
    for dimension, p in ((1, 2), (2, 1), (2, 2), (2, math.inf)):
        shape, norm = ("line", "") if dimension == 1 else ("plane", f" {p}")
        # JAX takes a few choices in one formula, and more in a loop.
        choice = functools.partial(_choice_of, 5 if p == 2 else 2)
        cases: dict[str, Callable[..., Case]] = {
            f"{shape} round{norm}": _rounds,
            f"{shape} stencil{norm}": functools.partial(_stencils, upwind_stencil),
            f"softened {shape} stencil{norm}": functools.partial(_stencils, softened_stencil),
            f"{shape} choice{norm}": functools.partial(_stencils, choice),
        }
        families |= {name: Family(dimension, functools.partial(case, dimension, p)) for name, case in cases.items()}
    for dimension, shape in ((1, "line"), (2, "plane")):
        families[f"{shape} round terms"] = Family(dimension, functools.partial(_rounds_with_terms, dimension))
        families[f"{shape} stencil terms"] = Family(dimension, functools.partial(_stencils_with_terms, dimension))
    return families


KERNELS = _families()
