"""Draws docs/images/solvers.png: the error of each solver against its time."""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from matplotlib.figure import Figure
from measuring import machine, seconds

import jaxdrift as jd
from jaxdrift.solvers import ClosedForm, ExplicitUpwind, HighOrder, ImplicitUpwind

jax.config.update("jax_enable_x64", True)
GAME, DELTAS = jd.Game(loss=jd.losses.Interval(1, tie=0.5), delta=1), np.linspace(0, 2, 8)


def values(solve):
    return jax.jit(jax.vmap(lambda delta: solve(eqx.tree_at(lambda game: game.delta, GAME, delta))))


def on_grids(scheme, sizes):
    return [values(lambda game, points=points: jd.value(game, scheme(points))) for points in sizes]


exact = values(lambda game: jd.value(game, ClosedForm()))
curves = {
    "HighOrder": on_grids(HighOrder, (33, 65, 129, 257, 513, 1025)),
    "ExplicitUpwind": on_grids(ExplicitUpwind, (101, 201, 401, 801, 1601, 3201)),
    "ImplicitUpwind": on_grids(ImplicitUpwind, (101, 201, 401, 801, 1601, 3201)),
    "Recursion": [values(lambda game, n=n: jd.value(game.discretize(n * n))) for n in (8, 16, 32, 64, 128, 256)],
}
figure = Figure(figsize=(6.5, 4.2), layout="constrained")
ax = figure.subplots()
for name, runs in curves.items():
    errors = [abs(run(DELTAS) - exact(DELTAS)).max() for run in runs]
    ax.loglog([seconds(run, DELTAS) / len(DELTAS) for run in runs], errors, "o-", label=name)
ax.axvline(seconds(exact, DELTAS) / len(DELTAS), color="grey", linestyle="dashed", label="ClosedForm (exact)")
ax.set(xlabel="seconds per game", ylabel="largest error against the PDE's value")
ax.set_title(machine(), fontsize="small")
ax.legend()
figure.savefig(Path(__file__).parents[2] / "docs" / "images" / "solvers.png", dpi=110)
