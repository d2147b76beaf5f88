"""Draws docs/images/solvers.png: the error of each solver and of its peers against time, on the pde-1d workload."""

from pathlib import Path

import baselines
import jax
import numpy as np
from cpu import TRUE_VALUES
from matplotlib.figure import Figure
from measuring import machine, seconds, swept, workload_game

from jaxdrift.solvers import ExplicitUpwind, HighOrder, ImplicitUpwind

jax.config.update("jax_enable_x64", True)
GAME, TRUTH = workload_game(1), np.array(TRUE_VALUES["pde-1d"])
DELTAS = np.linspace(0, 2, len(TRUTH))

curves = {
    "HighOrder": [swept(GAME, HighOrder(points)) for points in (65, 97, 161, 257, 513)],
    "ExplicitUpwind": [swept(GAME, ExplicitUpwind(points)) for points in (101, 401, 1601)],
    "ImplicitUpwind": [swept(GAME, ImplicitUpwind(points)) for points in (101, 201, 401)],
    "Recursion": [swept(GAME, rounds=[rounds]) for rounds in (100, 1000, 10_000, 100_000)],
    "diffrax": [baselines.extrapolated(baselines.by_diffrax, 1, n) for n in (8, 16, 32, 64, 96)],
    "hj_reachability": [baselines.extrapolated(baselines.by_hj_reachability, 1, n) for n in (8, 16, 32, 64, 96)],
}
figure = Figure(figsize=(6.5, 4.2), layout="constrained")
ax = figure.subplots()
for name, runs in curves.items():
    errors, style = [abs(run(DELTAS) - TRUTH).max() for run in runs], "o-" if name[0].isupper() else "s--"
    ax.loglog([seconds(run, DELTAS, repeats=3) / len(DELTAS) for run in runs], errors, style, label=name)
ax.set(xlabel="seconds per game", ylabel="largest error against the PDE's value")
ax.set_title(machine(), fontsize="small")
ax.legend()
figure.savefig(Path(__file__).parents[2] / "docs" / "images" / "solvers.png", dpi=110)
