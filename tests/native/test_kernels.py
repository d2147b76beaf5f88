"""Each kernel against the loop that defines it, in values, tangents and gradients, on seeded random input."""

import dataclasses
import functools
import math
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift._lattice.backward import play_back, play_back_natively
from jaxdrift._lattice.window import Layout, Window
from jaxdrift._native import library
from jaxdrift._pde.euler import euler_steps, stencils_for
from jaxdrift._pde.grid import stacked_grids
from jaxdrift._pde.stencil import softened_stencil, upwind_stencil
from jaxdrift._pde.timetable import timetable

# scripts/sanitize builds its own.
library.FOLDER = Path(os.environ.get("KERNELS_UNDER_TEST", library.FOLDER))
pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")

SKEW = np.array([[1, 0.6], [0.6, 0.5]])
# More games than any vector has lanes on two threads, and no multiple of them.
GAMES = {1: 37, 2: 3}


def rounds(dimension, norm, deltas):
    """δ varies by round, and the steps do not sum to zero."""
    count, keep = (23, np.array([0, 4, 5, 22])) if dimension == 1 else (9, np.array([3, 8]))
    steps = [-1, 2] if dimension == 1 else [[1, 0], [0.5, 1.5], [-1.5, -1.4]]
    game = jd.DiscreteGame(loss=jd.losses.Square(), delta=0, rounds=count, steps=steps, norm=norm)
    layout, ends = Layout(game._lattice, count, math.inf, 0.7), np.arange(1, count + 1)
    velocity = np.asarray(jax.jit(lambda game: game._round(0).zero_step)(game))
    cones = np.stack([velocity, layout.margin, *np.full((2, dimension), np.inf)], 1)

    def loop(target, losses, rules):
        final = Window(losses, jnp.asarray(-layout.margin))
        if target is None:
            windows = play_back(layout, final, rules, ends, velocity.copy(), keep)
        else:
            windows = play_back_natively(layout, final, rules, ends, cones.copy(), keep, target=target, reversible=True)
        exact = (tuple(map(slice, layout.exact_shape(count - done))) for done in keep)
        return jnp.concatenate([windows.values[slot][cells].ravel() for slot, cells in enumerate(exact)])

    def rule(delta):
        return dataclasses.replace(game._round(0), delta=delta).simplified()

    return loop, layout.shape, jax.jit(jax.vmap(jax.vmap(rule)))(deltas[:, :count])


def stencil(dimension, norm, soften, deltas):
    """Two grids of awkward sizes, with periods of different δ, one of them empty."""
    sizes, counts = (3, 10) if dimension == 1 else (2, 5), np.array([[0, 2, 1], [0, 7, 4]])

    def period(delta):
        game = jd.Game(loss=jd.losses.Square(), delta=3 * delta, diffusion=SKEW[:dimension, :dimension], norm=norm)
        grids = stacked_grids(game._origin, game._spread, jnp.full(dimension, 2.0), sizes)
        times = timetable(game.delta, grids.spacing[:, :1] ** 2 / 5, counts[:, :1])
        stencils = stencils_for(game, grids, times, softened_stencil if soften else upwind_stencil)
        return jax.tree.map(lambda leaf: leaf[:, 0], stencils)

    def loop(target, losses, stencils):
        return euler_steps(stencils, losses, sizes, timetable(0.0, 1.0, counts), target=target, reversible=True).ravel()

    window = (2,) + (2 * sizes[1] + 1,) * dimension
    return loop, window, jax.jit(jax.vmap(jax.vmap(period, out_axes=1)))(deltas[:, :3])


ONE_SIDED = jd.norms.Polytope([-0.3, 1.0])
RULES = {
    "line round": (rounds, 1, ONE_SIDED),
    **{f"plane round {p}": (rounds, 2, p) for p in (1, 2, math.inf)},
    "line stencil": (stencil, 1, ONE_SIDED, False),
    "softened line stencil": (stencil, 1, ONE_SIDED, True),
    **{f"plane stencil {p}": (stencil, 2, p, False) for p in (1, 2, math.inf)},
    **{f"softened plane stencil {p}": (stencil, 2, p, True) for p in (1, 2, math.inf)},
}
QUICK = ("line round", "plane round 2", "softened line stencil")


def outcomes(loop, targets, inputs, changes):
    """For each target: the snapshots alone, and then with a tangent and the gradient of a weighted sum."""

    def everything(target, inputs, changes):
        batch = jax.vmap(functools.partial(loop, target))
        snapshots, linear = jax.linearize(batch, *inputs)
        weights = np.cos(np.arange(snapshots.size)).reshape(snapshots.shape).astype(snapshots.dtype)
        gradients = jax.tree.leaves(jax.linear_transpose(linear, *inputs)(weights))
        return batch(*inputs), snapshots, linear(*changes), *gradients

    inputs, changes = jax.tree.map(lambda leaf: np.array(leaf, jnp.result_type(float)), (inputs, changes))
    return jax.jit(lambda *arguments: [everything(target, *arguments) for target in targets])(inputs, changes)


@pytest.mark.parametrize(
    "rule", [rule if rule in QUICK else pytest.param(rule, marks=pytest.mark.exhaustive) for rule in RULES]
)
def test_every_build_equals_jax_in_both_precisions(rule):
    assert library.runnable_builds("cpu"), "the kernels were not built; run scripts/test"
    (make, dimension, *settings), random = RULES[rule], np.random.default_rng(0)
    loop, window, rules = make(dimension, *settings, random.uniform(0, 0.2, (GAMES[dimension], 23)))
    inputs = random.normal(size=(GAMES[dimension], *window)), rules
    # A flat loss sits on the kinks of the norm.
    inputs[0][0] = 1.0
    changes = jax.tree.map(lambda leaf: 0.1 * random.normal(size=leaf.shape), inputs)
    targets = [library.register(build, "cpu") for build in (*library.runnable_builds("cpu"), "threads")]
    (expected,) = outcomes(loop, [None], inputs, changes)
    for x64, tolerance in ((True, 1e-11), (False, 1e-3)):
        with jax.enable_x64(x64):
            if not x64 and rule == "softened plane stencil inf":
                # Its ties are judged by the precision.
                (expected,) = outcomes(loop, [None], inputs, changes)
            results = outcomes(loop, targets, inputs, changes)
        for target, found in zip(targets, results, strict=True):
            for part, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                assert ours.dtype == (np.float64 if x64 else np.float32)
                scale = tolerance * np.abs(np.asarray(theirs)).max() / (1 if part > 1 else 100)
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=scale, err_msg=f"{target.name}, part {part}")


@pytest.mark.parametrize("dimension", [1, 2])
def test_any_cone_stays_in_bounds_and_keeps_the_mass(dimension):
    """A failed game hands the kernel NaN and wild numbers."""
    steps = jd.steps.regular(dimension)
    game = jd.DiscreteGame(loss=jd.losses.Square(), delta=0.1, rounds=150 // dimension**2, steps=steps)
    layout, random = Layout(game._lattice, game.rounds, 2, 0), np.random.default_rng(0)
    cones = random.choice([np.nan, np.inf, -np.inf, -3, 0, 0.02, 0.3, 0.5, 0.99, 1, 2.5, 7, 1e30], (40, dimension, 4))
    rules = jax.tree.map(lambda leaf: leaf[None], game._round(0).simplified())

    def total(losses, cones, target):
        final, ends, keep = Window(losses, jnp.full(dimension, 5)), np.array([game.rounds]), np.array([game.rounds - 1])
        windows = play_back_natively(layout, final, rules, ends, cones, keep, target=target, reversible=True)
        return windows.values.mean()

    losses = random.uniform(size=layout.shape)
    for build in (library.runnable_builds("cpu")[-1], "threads"):
        of_cone = functools.partial(total, target=library.register(build, "cpu"))
        values, masses = jax.jit(jax.vmap(jax.value_and_grad(of_cone), (None, 0)))(losses, cones)
        np.testing.assert_allclose(masses.reshape(40, -1).sum(1), 1, rtol=1e-12)
        np.testing.assert_allclose(masses.reshape(40, -1) @ losses.ravel(), values, rtol=1e-12)
