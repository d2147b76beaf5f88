"""Each kernel against the loop that defines it, in values, tangents and gradients, on seeded random input."""

import functools
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift._cli.check import CASES as KERNELS
from jaxdrift._core.problem import lower
from jaxdrift._core.rounds_potential import round_with
from jaxdrift._native import cpu, cuda
from jaxdrift._native.library import Launch
from jaxdrift._native.primitive import Kernel, LoopBounds, native_march
from jaxdrift._native.target import PERIODS, Target, dimension_of
from jaxdrift.solvers._lattice.backward import play_back
from jaxdrift.solvers._lattice.window import Layout, Window
from tests.native.stand_in import on_threads

pytestmark = [pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler"), pytest.mark.usefixtures("on_cpu")]
# More games than any vector has lanes on two threads, and no multiple of them; and the width and the steps of each.
SIZES = {1: (37, 27, 23), 2: (3, 11, 9)}
QUICK = ("line round",)


def fastest():
    return Target(launch=Launch(cpu.library()))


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
    "rule", [rule if rule in QUICK else pytest.param(rule, marks=pytest.mark.exhaustive) for rule in KERNELS]
)
def test_every_build_equals_jax_in_both_precisions(rule):
    dimension, make, random = dimension_of(rule), functools.partial(KERNELS[rule], rule), np.random.default_rng(0)
    games, *size = SIZES[dimension]
    loop, window, rules = make(*size)
    rules = jax.jit(jax.vmap(rules))(random.uniform(0, 0.2, (games, PERIODS)))
    inputs = random.normal(size=(games, *window)), rules
    # A flat loss sits on the kinks of the norm.
    inputs[0][0] = 1.0
    changes = jax.tree.map(lambda leaf: 0.1 * random.normal(size=leaf.shape), inputs)
    targets = [Target(launch=Launch(library)) for library in cpu.libraries()]
    targets += [on_threads()] if rule in cuda.RULES else []
    (expected,) = outcomes(loop, [None], inputs, changes)
    for x64, tolerance in ((True, 1e-11), (False, 1e-3)):
        with jax.enable_x64(x64):
            if not x64 and rule == "softened plane stencil inf":
                # Its ties are judged by the precision.
                (expected,) = outcomes(make(*size).loop, [None], inputs, changes)
            results = outcomes(make(*size).loop, targets, inputs, changes)
        for target, found in zip(targets, results, strict=True):
            for part, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                assert ours.dtype == (np.float64 if x64 else np.float32)
                scale = tolerance * np.abs(np.asarray(theirs)).max() / (1 if part > 1 else 100)
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=scale, err_msg=f"{target.launch}, part {part}")


@pytest.mark.parametrize("rule", KERNELS)
def test_a_kernel_has_the_values_of_jax_and_their_derivatives(rule):
    """JAX's own derivatives take seconds to compile, so here differences check the tangent, and it the adjoint."""
    dimension, make, random = dimension_of(rule), functools.partial(KERNELS[rule], rule), np.random.default_rng(1)
    loop, window, rules = make(*SIZES[dimension][1:])
    target = fastest()
    losses, deltas, step = random.normal(size=window), random.uniform(0, 0.2, PERIODS), 1e-7
    changes = random.normal(size=window), random.normal(size=PERIODS)

    def by(target, losses, deltas):
        return loop(target, losses, rules(deltas))

    def natively(losses, deltas):
        snapshots, linear = jax.linearize(functools.partial(by, target), losses, deltas)
        return snapshots, linear(*changes), jax.linear_transpose(linear, losses, deltas)(snapshots)

    snapshots, tangent, adjoint = jax.tree.map(np.asarray, jax.jit(natively)(losses, deltas))
    in_jax = jax.jit(functools.partial(by, None))
    below, at, above = (
        np.asarray(in_jax(losses + by * changes[0], deltas + by * changes[1])) for by in (-step, 0, step)
    )
    np.testing.assert_allclose(snapshots, at, rtol=0, atol=1e-12)
    np.testing.assert_allclose(tangent, (above - below) / (2 * step), rtol=0, atol=1e-6)
    assert sum(map(np.vdot, adjoint, changes)) == pytest.approx(np.vdot(snapshots, tangent), rel=1e-11)


@pytest.mark.parametrize("dimension", [1, 2])
def test_any_cone_stays_in_bounds_and_keeps_the_mass(dimension):
    """A failed game hands the kernel NaN and wild numbers."""
    steps = jd.steps.regular(dimension)
    game = jd.DiscreteGame(loss=jd.losses.Square(), delta=0.1, rounds=60 // dimension, steps=steps)
    layout, random = Layout(game._lattice, game.rounds, 2, 0), np.random.default_rng(0)
    cones = random.choice([np.nan, np.inf, -np.inf, -3, 0, 0.02, 0.3, 0.5, 0.99, 1, 2.5, 7, 1e30], (40, dimension, 4))
    rules = jax.tree.map(lambda leaf: leaf[None], round_with(lower(game), game.delta).simplified())

    def total(losses, cones, target):
        final, ends, keep = Window(losses, jnp.full(dimension, 5)), np.array([game.rounds]), np.array([game.rounds - 1])
        windows = play_back(layout, final, rules, ends, cones, keep, target)
        return windows.values.mean()

    losses = random.uniform(size=layout.shape)
    for target in (fastest(), on_threads()):
        of_cone = functools.partial(total, target=target)
        values, masses = jax.jit(jax.vmap(jax.value_and_grad(of_cone), (None, 0)))(losses, cones)
        np.testing.assert_allclose(masses.reshape(40, -1).sum(1), 1, rtol=1e-12)
        np.testing.assert_allclose(masses.reshape(40, -1) @ losses.ravel(), values, rtol=1e-12)


# Coefficients for which each step is a weighted mean. A plane's choices are two, and reach as far as any can.
RATES, OFFSETS = [0.02, 0.05, 0.03] * 2, [4, -4, 0, 1, 1, 0, -3, 2, 4, 0, 1, 1]
MONOTONE = {
    "line round": [0.1, 0.2],
    "line choice": [0.3, 0.1, -0.05, 0.1, 0],
    "softened line stencil": [0.3, 0.1, 0.05, 0.1],
    "plane round 2": [0.1, 1, 0.5, 0, 1, 0.3, 0.4],
    "plane choice 1": [0.1, 0.1, 0.05, 1, 0, 0.3, 1, 0, 0, 0, 0, *RATES, *OFFSETS, *[0] * 16],
}
CHAINS = {"plane choice 1": "plane stencil 1+1 0 0+18 widest"}


def raw_loop(rule, width, steps, cone):
    """A function of the initial window and the coefficients, with three periods and three snapshots."""
    dimension, grows = dimension_of(rule), "round" in rule
    kernel = Kernel(fastest(), CHAINS.get(rule, rule), steps, None)
    corners = np.full((4, dimension), -cone[1] if grows else -(width // 2))
    bounds = LoopBounds(np.array([7, steps // 2, steps]), np.array([0, steps // 3, steps]), corners, [cone] * dimension)
    initial = np.sin(0.05 * np.indices((width,) * dimension).sum(0) ** 1.1)
    return functools.partial(native_march, kernel, bounds), (initial, np.outer([1.0] * 3, MONOTONE[rule]))


@pytest.mark.parametrize("rule", MONOTONE)
def test_a_large_loop_in_tiles_equals_the_same_on_one_thread(rule):
    """Its cells move and narrow on the way. A batch with a game for each thread is not cut into tiles."""
    width, steps = (4001, 1500) if "line" in rule else (331, 120)
    cone = [0.4, width // 4, width // 2, width / 3 / steps**0.5] if "round" in rule else [0, width // 5, width // 2, 7]
    loop, inputs = raw_loop(rule, width, steps, cone)

    def everything(*inputs):
        snapshots, linear = jax.linearize(loop, *inputs)
        return snapshots, linear(*inputs), *jax.linear_transpose(linear, *inputs)(snapshots)

    games = int(os.environ.get("NPROC", os.cpu_count()))
    batch = [np.stack([part] * games) for part in inputs]
    tiled, whole = jax.jit(lambda: (everything(*inputs), jax.vmap(everything)(*batch)))()
    np.testing.assert_array_equal(tiled[0], whole[0][0])
    for ours, theirs in zip(tiled[1:], whole[1:], strict=True):
        np.testing.assert_allclose(ours, theirs[0], rtol=0, atol=1e-12 * np.abs(theirs).max())
    # Tiles add up their gradients in another order, which shows that there were some.
    assert games == 1 or not np.array_equal(tiled[3], whole[3][0])


@pytest.mark.exhaustive
def test_tiles_with_two_neighbours_and_fewer_cores_than_threads(python):
    code = "from tests.native.test_kernels import *\n"
    code += "print(len(list(map(test_a_large_loop_in_tiles_equals_the_same_on_one_thread, MONOTONE))))"
    assert python(code, NPROC="5") == "5\n"
