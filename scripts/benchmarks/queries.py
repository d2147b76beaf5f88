"""Times a solution's queries beside a cubic table written by hand, under `jit` and at one traced time."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from measuring import machine, seconds

import jaxdrift as jd

GAMES = {
    "grid": jd.Game(loss=jd.losses.PiecewiseConstant([-0.6, 1.2], [1, 0, 3]), delta=1),
    "formula": jd.Game(loss=jd.losses.ZeroOne(), delta=1),
    "hinge": jd.Game(loss=jd.losses.Hinge(), delta=1),
    "knots": jd.Game(loss=jd.losses.Monotone(np.linspace(0, 4, 33)), delta=1),
    "quadrature": jd.Game(loss=jd.losses.Logistic(), delta=1),
}


def cubic_table(table, s, t):
    """Catmull and Rom's cubic in the position, between two rows for the time."""
    late, along = t * (len(table) - 1), (s + 3) / 6 * (table.shape[1] - 1)
    row, cell = jnp.minimum(late.astype(int), len(table) - 2), jnp.clip(along.astype(int), 1, table.shape[1] - 3)
    values, u = table[row] + (late - row) * (table[row + 1] - table[row]), along - cell
    a, b, c, d = (values[cell + offset] for offset in (-1, 0, 1, 2))
    return b + u / 2 * (c - a + u * (2 * a - 5 * b + 4 * c - d + u * (3 * (b - c) + d - a)))


def with_gradient(query):
    return jax.value_and_grad(lambda held, s, t: query(held, s, t).sum(), 1)


def weights_of(table, s, t):
    return -with_gradient(cubic_table)(table, s, t)[1]


QUERIES = {"potential": (jd.Solution.potential, cubic_table), "weights": (jd.Solution.weights, weights_of)}
QUERIES |= {f"{name}, gradient": tuple(map(with_gradient, pair)) for name, pair in QUERIES.items()}

if __name__ == "__main__":
    print(machine())
    for kind in sys.argv[1:] or GAMES:
        solution = jd.solve(GAMES[kind], times="all")
        table = solution.potential(np.linspace(-3, 3, 1025)[None], np.linspace(0, 1, 65)[:, None])
        for name, pair in QUERIES.items():
            ratios = []
            for count in (256, 1100, 17_000, 10**6):
                query = jnp.asarray(np.random.default_rng(0).uniform(-2.9, 2.9, count)), jnp.asarray(0.4)
                ours, theirs = (
                    jax.jit(jax.tree_util.Partial(function, held)).lower(*query).compile()
                    for function, held in zip(pair, (solution, table), strict=True)
                )
                times = [
                    [seconds(each, *query, repeats=3) for each in (ours, theirs)] for _ in range(3 + 30_000 // count)
                ]
                ratios.append(f"{count:,}: {np.divide(*np.min(times, 0)):.1f}")
            print(f"{kind:12}{name:22}" + "   ".join(ratios), flush=True)
