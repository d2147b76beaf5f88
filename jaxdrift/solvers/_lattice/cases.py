"""A game of any size for each kernel of the recursion, on which to compare it with JAX."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdrift._core.problem import lower
from jaxdrift._core.rounds import LineRound, Round, VaryingRound
from jaxdrift._core.rounds_potential import round_with
from jaxdrift._core.stopping import Obstacle, Payments
from jaxdrift._native.chain import Chain
from jaxdrift._native.target import Case, Target, dimension_of, norm_of, waves_on
from jaxdrift._numerics.arrays import Scalar
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.losses import Square
from jaxdrift.norms import Polytope
from jaxdrift.norms._base import NormLike
from jaxdrift.solvers._lattice.backward import play_back
from jaxdrift.solvers._lattice.terms import RoundTables, chain_back
from jaxdrift.solvers._lattice.window import Layout, Window
from jaxdrift.steps import regular

KERNELS = ("line round", "plane round 1", "plane round 2", "plane round inf", "line round terms", "plane round terms")


def case_of(kernel: str, width: int, count: int) -> Case:
    make = _rounds_with_terms if kernel.endswith("terms") else _rounds
    return make(dimension_of(kernel), norm_of(kernel) or Polytope([-0.3, 1.0]), width, count)


def _rounds(dimension: int, norm: NormLike, width: int, count: int) -> Case:
    steps = np.array([-1, 2] if dimension == 1 else [[1, 0], [0.5, 1.5], [-1.5, -1.4]])
    problem = lower(DiscreteGame(loss=Square(), delta=0, rounds=count, steps=steps, norm=norm))
    layout = Layout(problem.noise.lattice, count, math.inf, max(width - count, 1) / math.sqrt(count))
    ends, keep = np.array([1, count // 3, count]), np.array([0, count // 5 + 1, count // 5 + 2, count - 1])

    def loop(target: Target | None, losses: Array, rules: eqx.Module) -> Array:
        assert isinstance(rules, Round | LineRound)
        cones = jnp.stack(
            [problem.noise.frame.zero_step, layout.margin.astype(float), *np.full((2, dimension), np.inf)], 1
        )
        windows = play_back(layout, Window(losses, jnp.asarray(-layout.margin)), rules, ends, cones, keep, target)
        exact = (tuple(map(slice, layout.exact_shape(count - done))) for done in keep)
        return jnp.concatenate([windows.values[slot][cells].ravel() for slot, cells in enumerate(exact)])

    return Case(loop, layout.shape, jax.vmap(lambda delta: round_with(problem, delta).simplified()))


def _rounds_with_terms(dimension: int, norm: NormLike, width: int, count: int) -> Case:
    """Every stage of a lattice at once, on pages that take turns."""
    problem = lower(DiscreteGame(loss=Square(), delta=0, rounds=count, steps=regular(dimension), norm=norm))
    layout = Layout(problem.noise.lattice, count, math.inf, max(width - count, 1) / math.sqrt(count))
    pages, velocity = RoundTables(layout, dimension + 1), np.full(dimension, 1 / (dimension + 1))
    ends, keep = np.array([1, count // 3, count]), np.array([0, count // 5 + 1, count - 1])

    def loop(target: Target | None, losses: Array, rules: eqx.Module) -> Array:
        assert isinstance(rules, Chain)
        cones = np.stack([velocity, layout.margin, *np.full((2, dimension), np.inf)], 1)
        final = Window(losses, jnp.asarray(-layout.margin))
        windows = play_back(layout, final, rules, ends, jnp.asarray(cones), keep, target, chain_back)
        exact = (tuple(map(slice, layout.exact_shape(count - done))) for done in keep)
        return jnp.concatenate([windows.values[slot][cells].ravel() for slot, cells in enumerate(exact)])

    def rule(delta: Scalar) -> Chain:
        waves = waves_on((pages.count, *pages.shape), 3)
        stages = (
            VaryingRound(velocity + delta / 9, delta * waves[0]),
            Payments(1 - delta, delta * waves[1]),
            Obstacle(waves[2] - 3 * delta),
        )
        corners = np.floor(np.arange(pages.count)[:, None] * velocity[None]) - np.array([pages.shape]) // 2
        return Chain(
            VaryingRound.unit(round_with(problem, delta)),
            stages,
            jnp.asarray(corners),
            jnp.ones(dimension),
            pages.shape,
        )

    return Case(loop, layout.shape, jax.vmap(rule))
