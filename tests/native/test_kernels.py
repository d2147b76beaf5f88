"""Each kernel against the loop that defines it, in values, tangents and gradients, on seeded random input."""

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

# scripts/sanitize builds its own.
library.FOLDER = Path(os.environ.get("KERNELS_UNDER_TEST", library.FOLDER))
pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")

SKEW = np.array([[1, 0.6], [0.6, 0.5]])
# More games than any vector has lanes on two threads, and no multiple of them.
GAMES = {1: 37, 2: 3}


def rounds(dimension, norm):
    """δ varies by round, and the steps do not sum to zero."""
    count, keep = (23, np.array([0, 4, 5, 22])) if dimension == 1 else (9, np.array([3, 8]))
    steps = [-1, 2] if dimension == 1 else [[1, 0], [0.5, 1.5], [-1.5, -1.4]]

    def loop(target, losses, deltas):
        game = jd.DiscreteGame(loss=jd.losses.Square(), delta=0, rounds=count, steps=steps, norm=norm)
        rule, layout = game._round, Layout(game._lattice, count, math.inf, 0.7)
        rules = jax.vmap(
            lambda delta: type(rule)(rule.lattice, delta, rule.norm, rule.to_weights, rule.standstill).simplified()
        )(deltas)
        final, ends = Window(losses, -jnp.asarray(layout.margin)), np.arange(1, count + 1)
        if target is None:
            windows = play_back(layout, final, rules, ends, rule.standstill, keep)
        else:
            cones = jnp.stack([rule.standstill, layout.margin * 1.0, *np.full((2, dimension), np.inf)], 1)
            windows = play_back_natively(layout, final, rules, ends, cones, keep, target=target, reversible=True)
        exact = (tuple(map(slice, layout.exact_shape(count - done))) for done in keep)
        return jnp.concatenate([values[cells].ravel() for values, cells in zip(windows.values, exact, strict=True)])

    return loop, (count + 1 + 2 * math.ceil(0.35 * count**0.5),) * dimension, (count,)


def stencil(dimension, norm, soften):
    """Two grids of awkward sizes, with periods of different δ, one of them empty."""
    sizes, counts = (3, 10) if dimension == 1 else (2, 5), np.array([[0, 2, 1], [0, 7, 4]])

    def loop(target, losses, deltas):
        def period(delta):
            game = jd.Game(loss=jd.losses.Square(), delta=3 * delta, diffusion=SKEW[:dimension, :dimension], norm=norm)
            grids = stacked_grids(game, jnp.full(dimension, 2.0), sizes)
            stencils = stencils_for(game, grids, grids.spacing[:, :1] ** 2 / 5, upwind=not soften, soften=soften)
            return jax.tree.map(lambda leaf: leaf[:, 0], stencils)

        stencils = jax.vmap(period, out_axes=1)(deltas)
        return euler_steps(stencils, losses, sizes, counts, target=target, reversible=True).ravel()

    return loop, (2,) + (2 * sizes[1] + 1,) * dimension, (3,)


ONE_SIDED = [[-0.3], [1.0]]
RULES = {
    "line round": lambda: rounds(1, jd.norms.Polytope(ONE_SIDED)),
    **{f"plane round {p}": functools.partial(rounds, 2, p) for p in (1, 2, math.inf)},
    "line stencil": lambda: stencil(1, jd.norms.Polytope(ONE_SIDED), soften=False),
    "softened line stencil": lambda: stencil(1, jd.norms.Polytope(ONE_SIDED), soften=True),
    **{f"plane stencil {p}": functools.partial(stencil, 2, p, soften=False) for p in (1, 2, math.inf)},
    **{f"softened plane stencil {p}": functools.partial(stencil, 2, p, soften=True) for p in (1, 2, math.inf)},
}


def outcomes(rule, target):
    """The snapshots alone, and then with a random tangent and the gradient of a random weighted sum."""
    loop, window, periods = RULES[rule]()
    random, games = np.random.default_rng(0), GAMES[1 if "line" in rule else 2]
    inputs = random.normal(size=(games, *window)), random.uniform(0, 0.2, (games, *periods))
    # A flat loss sits on the kinks of the norm.
    inputs[0][0] = 1.0
    changes = tuple(random.normal(size=part.shape) for part in inputs)
    batch = jax.vmap(functools.partial(loop, target))

    @jax.jit
    def everything(inputs, changes):
        snapshots, linear = jax.linearize(batch, *inputs)
        weights = jnp.cos(jnp.arange(snapshots.size, dtype=snapshots.dtype)).reshape(snapshots.shape)
        return batch(*inputs), snapshots, linear(*changes), *jax.linear_transpose(linear, *inputs)(weights)

    return everything(inputs, changes)


@pytest.mark.parametrize("rule", RULES)
def test_every_build_equals_jax_in_both_precisions(rule):
    assert library.runnable_builds("cpu"), "the kernels were not built; run scripts/test"
    expected = outcomes(rule, None)
    for build in (*library.runnable_builds("cpu"), "threads"):
        for x64, tolerance in ((True, 1e-11), (False, 1e-3)):
            with jax.enable_x64(x64):
                found = outcomes(rule, library.register(build, "cpu"))
            for part, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                assert ours.dtype == (np.float64 if x64 else np.float32)
                scale = tolerance * np.abs(theirs).max() / (1 if part > 1 else 100)
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=scale, err_msg=f"{build}, part {part}")


@pytest.mark.parametrize("dimension", [1, 2])
def test_any_cone_stays_in_bounds_and_keeps_the_mass(dimension):
    """A failed game hands the kernel NaN and wild numbers."""
    steps = jd.steps.regular(dimension)
    game = jd.DiscreteGame(loss=jd.losses.Square(), delta=0.1, rounds=150 // dimension**2, steps=steps)
    layout, random = Layout(game._lattice, game.rounds, 2, 0), np.random.default_rng(0)
    cones = random.choice([np.nan, np.inf, -np.inf, -3, 0, 0.02, 0.3, 0.5, 0.99, 1, 2.5, 7, 1e30], (40, dimension, 4))
    rules = jax.tree.map(lambda leaf: leaf[None], game._round.simplified())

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
