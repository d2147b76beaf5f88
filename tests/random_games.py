"""Seeded games with a closed form, on which to judge `HighOrder`'s error estimate."""

import jax
import numpy as np

import jaxdrift as jd
from jaxdrift import losses

FAMILIES = [
    (losses.ZeroOne, -1.5, 2.5),
    (losses.Interval, 0.2, 2.5),
    (losses.ClippedSquare, 0.3, 2),
    (losses.Hinge, -1, 2),
]
SHARES = [100, 100, 50, 50]


def errors_and_estimates(seed):
    """δ, the error and its estimate, for 300 games."""
    random, rows = np.random.default_rng(seed), []
    for (family, low, high), count in zip(FAMILIES, SHARES, strict=True):

        def judge(parameter, delta, start, family=family):
            game = jd.Game(loss=family(parameter), delta=delta, start=start)
            solution = jd.solve(game, jd.solvers.HighOrder(), region=0)
            return delta, abs(solution.value - jd.value(game, jd.solvers.ClosedForm())), solution.error_estimate

        draws = random.uniform([low, 0, -1], [high, 6, 1], (count, 3))
        rows.append(jax.jit(jax.vmap(judge))(*draws.T))
    return np.concatenate(rows, axis=1)
