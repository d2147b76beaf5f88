"""Checks a GPU against the CPU in both precisions, then times the workloads at GPU sizes beside plain vmap.

It needs no network, and stops within 8 minutes. `--rehearse` runs small sizes on whatever device there is.
"""

import functools
import os
import sys
import threading
import time

import baselines
import jax
import numpy as np
from measuring import machine, seconds, swept, workload_game

import jaxdrift as jd
from jaxdrift.solvers import ExplicitUpwind, HighOrder, ImplicitUpwind, Recursion

LIMIT_SECONDS = 470
REHEARSAL = "--rehearse" in sys.argv


def agreement(quantity, x64):
    answers = []
    for device in (jax.devices()[0], jax.devices("cpu")[0]):
        with jax.enable_x64(x64), jax.default_device(device):
            answers.append(np.asarray(quantity(device.platform != "cpu")))
    np.testing.assert_allclose(*answers, rtol=0, atol=1e-10 if x64 else 1e-4)
    return f"agrees with the CPU to {abs(answers[0] - answers[1]).max():.1e}"


QUANTITIES = {
    "line": lambda _: swept(workload_game(1), rounds=[2001])(np.linspace(0, 2, 8)),
    "plane": lambda _: jd.value(workload_game(2).discretize(100)),
    "three steps": lambda _: jd.value(
        jd.DiscreteGame(loss=jd.losses.ZeroOne(), delta=0.2, rounds=21, steps=[-1, 0, 1])
    ),
    "ClosedForm": lambda _: jd.value(jd.Game(loss=jd.losses.Square(), delta=1)),
    "HighOrder": lambda _: jd.value(workload_game(2), HighOrder(65)),
    "ExplicitUpwind": lambda _: jd.value(workload_game(1), ExplicitUpwind(201)),
    "ImplicitUpwind": lambda _: jd.value(workload_game(1), ImplicitUpwind(101)),
    "gradient": lambda _: jax.grad(jd.value)(workload_game(1), HighOrder(161)).loss.edges,
}


def fused_line(on_card):
    return swept(workload_game(1), Recursion(fused=on_card or REHEARSAL), rounds=[2001])(np.linspace(0, 2, 2))


def lattice(dimension, games, rounds, solver, x64):
    with jax.enable_x64(x64):
        deltas = np.linspace(0, 2, 2 if REHEARSAL else games)
        ours = swept(workload_game(dimension), solver, rounds=[rounds])
        plain = baselines.plain_vmap(baselines.lattice_loss(dimension, rounds))
        np.testing.assert_allclose(ours(deltas), plain(deltas), rtol=0, atol=1e-11 if x64 else 1e-4)
        time, theirs = seconds(ours, deltas, repeats=3), seconds(plain, deltas, repeats=2)
    return f"{len(deltas):,} games in {time:.3f} s; plain vmap {theirs:.3f} s; we are {theirs / time:.1f} times as fast"


def pde(dimension, games, points):
    with jax.enable_x64(True):
        deltas, solver, game = np.linspace(0, 2, 2 if REHEARSAL else games), HighOrder(points), workload_game(dimension)
        ours = swept(game, solver)
        plain = jax.jit(
            jax.vmap(lambda delta: jd.value(jd.Game(loss=game.loss, delta=delta, steps=game.steps), solver))
        )
        np.testing.assert_allclose(ours(deltas), plain(deltas), rtol=0, atol=1e-11)
        time, theirs = seconds(ours, deltas, repeats=3), seconds(plain, deltas, repeats=3)
    return f"{len(deltas):,} games in {time:.3f} s; vmap of jd.value {theirs:.3f} s"


def jobs():
    """The fused kernel comes last, since a fault in it can leave the card unusable to this process."""
    precisions = {"float64": True, "float32": False}
    for precision, x64 in precisions.items():
        for name, quantity in QUANTITIES.items():
            yield f"{name}, {precision}", functools.partial(agreement, quantity, x64)
        yield f"lattice-1d, {precision}", functools.partial(lattice, 1, 65_536, 2001, None, x64)
        yield f"lattice-2d, {precision}", functools.partial(lattice, 2, 512, 600, None, x64)
    yield "pde-1d, float64", functools.partial(pde, 1, 65_536, 161)
    yield "pde-2d, float64", functools.partial(pde, 2, 4096, 65)
    for precision, x64 in precisions.items():
        yield f"fused line, {precision}", functools.partial(agreement, fused_line, x64)
        yield f"fused lattice-1d, {precision}", functools.partial(lattice, 1, 65_536, 2001, Recursion(fused=True), x64)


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
