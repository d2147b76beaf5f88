"""The kernels of the recursion: which games they take, and a game of any size on which to compare each with JAX."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdrift._core.problem import LatticeProblem, lower
from jaxdrift._core.rounds import LineRound, Round, VaryingRound
from jaxdrift._core.rounds_potential import round_with
from jaxdrift._core.stopping import Obstacle, Payments
from jaxdrift._native.backends import Backend, choose_target
from jaxdrift._native.chain import Chain
from jaxdrift._native.target import Case, Target, dimension_of, norm_of, waves_on
from jaxdrift._numerics.arrays import Scalar
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.losses import Square
from jaxdrift.norms import Polytope
from jaxdrift.solvers._lattice.backward import play_back
from jaxdrift.solvers._lattice.terms import RoundTables
from jaxdrift.solvers._lattice.window import Layout, Window
from jaxdrift.steps import regular

KERNELS = ("line round", "plane round 1", "plane round 2", "plane round inf", "line round terms", "plane round terms")


def round_target(problem: LatticeProblem, backend: Backend) -> Target | None:
    """The kernels for this game, or None if JAX must play it."""
    obstacle, d = None, problem.dimension
    if not problem.noise.lattice.is_simplex or d > 2:
        obstacle = f"it has {len(problem.noise.steps)} steps in d={d}, and not d + 1 steps in d = 1 or 2"
    elif d == 2 and problem.norm.kernel is None:
        obstacle = f"its norm is {problem.norm!r}, and not 1, 2 or inf"
    return choose_target(backend, obstacle, case_of, on_gpu=not problem.terms)


def case_of(kernel: str, width: int, count: int) -> Case:
    """A kernel with terms gets every stage of a lattice at once, on pages that take turns. Other steps are skewed."""
    d, has_terms, norm = dimension_of(kernel), kernel.endswith("terms"), norm_of(kernel) or Polytope([-0.3, 1.0])
    steps = regular(d) if has_terms else np.array([-1, 2] if d == 1 else [[1, 0], [0.5, 1.5], [-1.5, -1.4]])
    problem = lower(DiscreteGame(loss=Square(), delta=0, rounds=count, steps=steps, norm=norm))
    layout = Layout(problem.noise.lattice, count, math.inf, max(width - count, 1) / math.sqrt(count))
    ends, keep = np.array([1, count // 3, count]), np.array([0, count // 5 + 1, count // 5 + 2, count - 1])

    def loop(target: Target | None, losses: Array, rules: eqx.Module) -> Array:
        assert isinstance(rules, Round | LineRound | Chain)
        cones = jnp.stack([problem.noise.frame.zero_step, layout.margin.astype(float), *np.full((2, d), np.inf)], 1)
        windows = play_back(layout, Window(losses, jnp.asarray(-layout.margin)), rules, ends, cones, keep, target)
        exact = (tuple(map(slice, layout.exact_shape(count - done))) for done in keep)
        return jnp.concatenate([windows.values[slot][cells].ravel() for slot, cells in enumerate(exact)])

    def rule(delta: Scalar) -> eqx.Module:
        plain = round_with(problem, delta)
        if not has_terms:
            return plain.simplified()
        pages, velocity = RoundTables(layout, d + 1), np.full(d, 1 / (d + 1))
        waves = waves_on((pages.count, *pages.shape), 3)
        stages = (
            VaryingRound(velocity + delta / 9, delta * waves[0]),
            Payments(1 - delta, delta * waves[1]),
            Obstacle(waves[2] - 3 * delta),
        )
        corners = np.floor(np.arange(pages.count)[:, None] * velocity[None]) - np.array([pages.shape]) // 2
        return Chain(VaryingRound.unit(plain), stages, jnp.asarray(corners), jnp.ones(d), pages.shape)

    return Case(loop, layout.shape, jax.vmap(rule))
