"""`solvers.Sampled` with no settings, on seeded games whose value another solver knows by a symmetry.

python scripts/benchmarks/sampled.py [FIRST LAST]    the games with these numbers, by default 0 to 39
python scripts/benchmarks/sampled.py largest         d = 100
"""

import sys
from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from measuring import machine

import jaxdrift as jd
from jaxdrift import losses


def ball(random, d):
    start = random.normal(size=d) * random.uniform(0, 0.4) / d**0.5
    delta, radius = random.uniform(0.1, 0.5), random.uniform(0.95, 1.1)
    game = jd.Game(loss=losses.Ball(radius - 0.7 * delta), delta=delta, diffusion=np.eye(d) / d, start=start)
    return game, jd.value(game)


def own_function(random, d):
    """A ball that is not at the origin, and whose jump is not declared."""
    centre, delta = random.normal(size=d) * 0.3 / d**0.5, random.uniform(0.1, 0.4)
    common, radius = {"delta": delta, "diffusion": np.eye(d) / d}, 1.05 - 0.7 * delta
    loss = losses.Custom(lambda s, ball: jnp.where(jnp.linalg.norm(s - ball[0]) > ball[1], 1.0, 0.0), (centre, radius))
    return jd.Game(loss=loss, **common), jd.value(jd.Game(loss=losses.Ball(radius), start=-centre, **common))


def half_space(random, d):
    mixing = np.eye(d) + random.normal(size=(d, d)) * 0.3 / d**0.5
    loss = losses.HalfSpace((normal := random.normal(size=d)) / np.linalg.norm(normal), random.uniform(0, 1))
    norm = random.choice([1, 1.5, 2, 4])
    delta = jd.Schedule([random.uniform(0.2, 0.8)], random.uniform(0.2, 1, 2) * d ** (0.5 - 1 / norm))
    game = jd.Game(loss=loss, delta=delta, norm=float(norm), diffusion=mixing @ mixing.T)
    return game, jd.value(game)


def box(random, d):
    """With the 1-norm each coordinate plays its own game."""
    width, delta = random.uniform(0.8, 1.1) + 0.3 * np.log(d), random.uniform(0.2, 0.8)
    inside = 1 - jd.value(jd.Game(loss=losses.Interval(width), delta=delta))
    return jd.Game(loss=losses.Box(width), delta=delta, norm=1, diffusion=np.eye(d)), 1 - inside**d


def terms(random, d):
    pull, cost = random.uniform(0, 1), random.uniform(0, 0.5)
    game = jd.Game(
        loss=losses.Radial(losses.ClippedSquare(random.uniform(0.6, 1.5))),
        delta=random.uniform(0.1, 0.6),
        diffusion=np.eye(d) / d,
        stopping=random.uniform(0, 2),
        drift=lambda s, t: -pull * s,
        running_cost=lambda s, t: cost * (s * s).sum(),
    )
    return game, jd.value(game)


def plurality(random, d):
    classes, delta = int(random.integers(3, 6)), random.uniform(0.2, 1)
    steps = jd.steps.regular(classes - 1)
    truth = jd.value(jd.games.multiclass(classes, delta=delta, norm=2))
    return jd.Game(loss=losses.Plurality(steps), delta=delta, steps=steps), truth


def many_classes(random, d):
    game = jd.games.multiclass(d + 1, delta=random.uniform(1, 3) / (d + 1) ** 0.5)
    return game, jd.value(game)


KINDS = (ball, own_function, half_space, box, terms, plurality, many_classes)


def measure(number, d=None):
    random, kind = np.random.default_rng(number), KINDS[number % len(KINDS)]
    game, truth = kind(random, d or int(random.choice([2, 4, 7, 12, 20, 30, 40])))
    began = perf_counter()
    solution = jd.solve(game, jd.solvers.Sampled(seed=number))
    row = {"error": float(solution.value - truth), "estimate": float(solution.error_estimate)}
    row |= {"seconds": perf_counter() - began}
    print(
        number, kind.__name__, f"d={game.dimension} {truth:.4f}", *(f"{k} {v:.3g}" for k, v in row.items()), flush=True
    )
    jax.clear_caches()
    return row


if __name__ == "__main__":
    print(machine())
    if sys.argv[1:] == ["largest"]:
        rows = [measure(0, 100), measure(6, 100)]
    else:
        first, last = map(int, sys.argv[1:] or (0, 39))
        rows = [measure(number) for number in range(first, last + 1)]
    table = pd.DataFrame(rows).abs()
    print(f"covered in {(table.error <= table.estimate).sum()} of {len(table)}")
    print(table.describe().loc[["50%", "max"]].to_string())
