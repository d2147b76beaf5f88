"""Times jaxdrift beside its baselines, in float64 on every core. Name workloads as arguments to run only those.

Each workload has a process to itself, so that its memory and its first call are its own.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import baselines
import jax
import numpy as np
from measuring import machine, peak_gigabytes, seconds, swept, workload_game

import jaxdrift as jd

TRUE_VALUES = json.loads(Path(__file__).with_name("true_values.json").read_text())


def lattice(dimension, games, rounds):
    deltas, ours = np.linspace(0, 2, games), swept(workload_game(dimension), rounds=[rounds])
    answers = ours(deltas)
    memory, loss = peak_gigabytes(), baselines.lattice_loss(dimension, rounds)
    peers = {"C": (baselines.compiled_c(loss), 9), "plain vmap": (baselines.plain_vmap(loss), 1)}
    for peer, _ in peers.values():
        np.testing.assert_allclose(answers, peer(deltas), rtol=0, atol=1e-11)
    time = seconds(ours, deltas, repeats=9)
    yield f"{time:.3f} s, {memory:.2f} GB"
    for name, (peer, repeats) in peers.items():
        theirs = seconds(peer, deltas, repeats=repeats)
        yield f"{name}: {theirs:.3f} s; we are {theirs / time:.1f} times as fast"


def pde(dimension, tolerance):
    truth = np.array(TRUE_VALUES[f"pde-{dimension}d"])
    deltas = np.linspace(0, 2, len(truth))

    def coarsest(solver_at, resolutions):
        for resolution in resolutions:
            if (error := abs((solver := solver_at(resolution))(deltas) - truth).max()) <= tolerance:
                return seconds(solver, deltas), resolution, error
        raise AssertionError(f"no resolution meets {tolerance}")

    grids = range(129, 400, 16) if dimension == 1 else range(49, 200, 8)
    time, size, error = coarsest(lambda points: swept(workload_game(dimension), jd.solvers.HighOrder(points)), grids)
    yield f"{time:.3f} s, {size} points, error {error:.1e}, {peak_gigabytes():.2f} GB"
    size, step = (32, 8) if dimension == 1 else (16, 4)
    # Both peers run the same scheme, so the slower begins its search where the faster ended.
    for name, peer in {"diffrax": baselines.by_diffrax, "hj_reachability": baselines.by_hj_reachability}.items():
        theirs, size, error = coarsest(
            functools.partial(baselines.extrapolated, peer, dimension), range(size, 129, step)
        )
        yield f"{name}: {theirs:.3f} s, n = {size}, error {error:.1e}; we are {theirs / time:.1f} times as fast"


def gradient():
    knots = np.linspace(-4, 4, 64)

    @jax.jit
    def value(x):
        return jd.value(jd.Game(loss=jd.losses.PiecewiseLinear(knots, x[1:]), delta=x[0]).discretize(20_001))

    x, direction = np.append(1, np.minimum(knots**2, 2) + 0.1 * knots), np.random.default_rng(0).normal(size=65)
    slopes = jax.jit(jax.grad(value)).lower(x).compile()
    difference = (value(x + 1e-7 * direction) - value(x - 1e-7 * direction)) / 2e-7
    np.testing.assert_allclose(slopes(x) @ direction, difference, rtol=1e-5)
    forward, backward = seconds(value, x, repeats=20), seconds(slopes, x, repeats=20)
    yield f"{backward:.3f} s, {backward / forward:.1f} times the value's {forward:.4f} s"
    yield f"{slopes.memory_analysis().temp_size_in_bytes / 1e6:.1f} MB of compiled temporaries"


def first_call():
    import diffrax  # noqa: F401  Neither side's import is timed.

    ours = seconds(lambda: jd.solve(workload_game(1)).value, repeats=1)
    peer = baselines.extrapolated(baselines.by_diffrax, 1, 64)
    theirs = seconds(peer, np.ones(1), repeats=1)
    np.testing.assert_allclose(jd.solve(workload_game(1)).value, peer(np.ones(1)), atol=2e-6)
    yield f"{ours:.2f} s; diffrax: {theirs:.2f} s"


def million_rounds():
    game = jd.Game(loss=jd.losses.Interval(1, tie=0.5), delta=1)
    time = seconds(lambda: jd.value(game.discretize(10**6)), repeats=1)
    np.testing.assert_allclose(jd.value(game.discretize(10**6)), jd.value(game), atol=1e-6)
    yield f"{time:.1f} s with compilation"


def million_games():
    ours, peer = swept(workload_game(1), rounds=[100]), baselines.compiled_c(baselines.lattice_loss(1, 100))
    for games in (10**5, 10**6):
        deltas = np.linspace(0, 2, games)
        np.testing.assert_allclose(ours(deltas), peer(deltas), rtol=0, atol=1e-12)
        yield f"{games:,} games: {seconds(ours, deltas, repeats=2):.2f} s, {peak_gigabytes():.2f} GB"


def million_sheep():
    game = jd.Game(loss=jd.losses.Interval(1), delta=1).discretize(100)
    results = []
    time = seconds(
        lambda: results.append(jax.block_until_ready(jd.play(game, sheep=10**6, key=jax.random.key(0)))), repeats=1
    )
    assert 0 <= results[0].bound - results[0].loss < 1e-3
    yield f"{time:.1f} s with compilation, {peak_gigabytes():.2f} GB"


WORKLOADS = {
    "lattice-1d": lambda: lattice(1, games=1024, rounds=2001),
    "lattice-2d": lambda: lattice(2, games=16, rounds=600),
    "pde-1d": lambda: pde(1, tolerance=1e-6),
    "pde-2d": lambda: pde(2, tolerance=1e-5),
    "gradient": gradient,
    "first-call": first_call,
    "million-rounds": million_rounds,
    "million-games": million_games,
    "million-sheep": million_sheep,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        for number, line in enumerate(WORKLOADS[sys.argv[2]]()):
            print(f"{'' if number else sys.argv[2]:16}{line}", flush=True)
    elif unknown := set(sys.argv[1:]) - WORKLOADS.keys():
        sys.exit(f"unknown workload {unknown.pop()!r}; the choices are {', '.join(WORKLOADS)}")
    else:
        print(machine(), flush=True)
        settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
        for name in sys.argv[1:] or WORKLOADS:
            subprocess.run([sys.executable, __file__, "--here", name], env=os.environ | settings, check=True)
