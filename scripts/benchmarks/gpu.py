"""Checks whole solves on a GPU against the CPU in both precisions, then times the workloads beside plain vmap.

`jaxdrift check` does the like for each kernel alone.

It runs from a clone, installed or not. It needs no network, and
stops within 8 minutes. Without xarray it leaves out the sweep. `--rehearse` runs small sizes on any device.
"""

import functools
import importlib.util
import os
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

import baselines  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
from measuring import machine, seconds, workload_game  # noqa: E402

import jaxdrift as jd  # noqa: E402
from jaxdrift.solvers import ExplicitUpwind, HighOrder, ImplicitUpwind, Radial, Recursion  # noqa: E402

LIMIT_SECONDS = 470
REHEARSAL = "--rehearse" in sys.argv
PRECISIONS = {"float64": True, "float32": False}


def values(dimension, solver, rounds=None):
    """A function from an array of δ to the workload's values."""
    template = workload_game(dimension)

    def value(delta):
        game = jd.Game(loss=template.loss, delta=delta, steps=template.steps)
        return jd.value(game.discretize(rounds) if rounds else game, solver)

    return jax.jit(jax.vmap(value))


def with_gradient(dimension, solver, rounds=None, games=8):
    result, pull_back = jax.vjp(values(dimension, solver, rounds), np.linspace(0.1, 2, games))
    return np.append(result, pull_back(jax.numpy.ones(games)))


def kept_times(solver):
    """Reverse mode would serve a `jvp` of `value`, so this goes through `solve`."""

    def potentials(delta):
        solution = jd.solve(jd.Game(loss=workload_game(1).loss, delta=delta), solver, times=[0.3, 0.8])
        return solution.potential(np.array([0.5, -0.5]), np.array([0.3, 0.8]))

    return np.ravel(jax.jvp(potentials, (1.0,), (1.0,)))


def swept(backend):
    axes = {"delta": np.linspace(0, 2, 50), "rounds": [100, 101]}
    return jd.sweep(workload_game(1), axes, solver=Recursion(backend=backend), progress=False)["value"].values


KERNELS = {
    "line": lambda backend: with_gradient(1, Recursion(backend=backend), 501),
    "plane": lambda backend: with_gradient(2, Recursion(backend=backend), 60),
    "HighOrder, d=1": lambda backend: with_gradient(1, HighOrder(161, backend=backend)),
    "HighOrder, d=2": lambda backend: with_gradient(2, HighOrder(65, backend=backend)),
    "ExplicitUpwind": lambda backend: with_gradient(1, ExplicitUpwind(201, backend=backend)),
    "one large plane": lambda backend: with_gradient(2, Recursion(backend=backend), 100 if REHEARSAL else 1000, 1),
    "kept times and jvp": lambda backend: kept_times(HighOrder(161, backend=backend)),
} | ({"sweep": swept} if importlib.util.find_spec("xarray") else {})
OTHERS = {
    "three steps": lambda _: jd.value(
        jd.DiscreteGame(loss=jd.losses.ZeroOne(), delta=0.2, rounds=21, steps=[-1, 0, 1])
    ),
    "ClosedForm": lambda _: jd.value(jd.Game(loss=jd.losses.Square(), delta=1)),
    "ImplicitUpwind": lambda _: jd.value(workload_game(1), ImplicitUpwind(101)),
    "Radial": lambda _: jd.value(jd.Game(loss=jd.losses.Ball(1), delta=0.3, steps=jd.steps.regular(5)), Radial()),
    "line in JAX": lambda _: values(1, Recursion(backend="jax"), 501)(np.ones(2)),
}


def agreement(quantity, x64):
    answers = []
    for device, backend in ((jax.devices()[0], "native"), (jax.devices("cpu")[0], "jax")):
        with jax.enable_x64(x64), jax.default_device(device):
            answers.append(np.asarray(quantity(backend)))
    np.testing.assert_allclose(*answers, rtol=0, atol=1e-10 if x64 else 2e-4, equal_nan=False)
    return f"agrees with JAX on the CPU to {abs(answers[0] - answers[1]).max():.1e}"


def race(ours, plain, games, tolerance):
    deltas = np.linspace(0, 2, 2 if REHEARSAL else games)
    np.testing.assert_allclose(ours(deltas), plain(deltas), rtol=0, atol=tolerance, equal_nan=False)
    time, theirs = seconds(ours, deltas, repeats=3), seconds(plain, deltas, repeats=2)
    return f"{len(deltas):,} games in {time:.3f} s; plain vmap {theirs:.3f} s; we are {theirs / time:.1f} times as fast"


def lattice(dimension, games, rounds, band, x64):
    with jax.enable_x64(x64):
        ours = values(dimension, Recursion(band, backend="native"), rounds)
        return race(
            ours, baselines.plain_vmap(baselines.lattice_loss(dimension, rounds)), games, 1e-11 if x64 else 1e-4
        )


def pde(dimension, games, points):
    with jax.enable_x64(True):
        return race(*(values(dimension, HighOrder(points, backend=each)) for each in ("native", "jax")), games, 1e-11)


def jobs():
    """What needs no kernel comes first, since a fault in one can leave the card unusable."""
    for name, quantity in OTHERS.items():
        for precision, x64 in PRECISIONS.items():
            yield f"{name}, {precision}", functools.partial(agreement, quantity, x64)
    for precision, x64 in PRECISIONS.items():
        for name, quantity in KERNELS.items():
            yield f"{name}, {precision}", functools.partial(agreement, quantity, x64)
        yield f"lattice-1d, {precision}", functools.partial(lattice, 1, 65_536, 2001, 5, x64)
        yield f"lattice-2d, {precision}", functools.partial(lattice, 2, 512, 600, 5.25, x64)
    yield "16 planes, float64", functools.partial(lattice, 2, 16, 600, 5.25, True)
    yield "pde-1d, float64", functools.partial(pde, 1, 65_536, 161)
    yield "pde-2d, float64", functools.partial(pde, 2, 4096, 65)


def give_up():
    time.sleep(LIMIT_SECONDS)
    print("Out of time; the rest was not run.", flush=True)
    os._exit(1)


if __name__ == "__main__":
    if jax.default_backend() == "cpu" and not REHEARSAL:
        sys.exit("JAX sees no GPU; install the cuda extra, or pass --rehearse to try this script on the CPU")
    threading.Thread(target=give_up, daemon=True).start()
    print(machine())
    failures = 0
    for label, job in jobs():
        try:
            outcome = job()
        except Exception as error:
            outcome, failures = f"FAILED: {type(error).__name__}: {str(error)[:600]}", failures + 1
        print(f"{label:28}{outcome}", flush=True)
    sys.exit(failures > 0)
