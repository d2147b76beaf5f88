"""Seeded games with known values, on which to judge the error estimates."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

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


def _judged(make, truth, draws, solver=None):
    """The errors and their estimates, for the game and the true value that each row of `draws` gives."""

    def judge(row):
        solution = jd.solve(make(*row), solver, region=0)
        return abs(solution.value - truth(*row)), solution.error_estimate

    return np.array(jax.jit(lambda rows: jax.lax.map(judge, rows))(draws))


def _digital(lead, low, high):
    """The chance of losing a `lead`, where the adversary picks a deviation between `low` and `high`."""
    stuck = 1 - 2 * low / (low + high) * ndtr(lead / jnp.maximum(low, 1e-12))
    return jnp.where(lead >= 0, 2 * high / (low + high) * ndtr(-lead / high), stuck)


def variance_games(seed, count, solver=None):
    """On a line, with a least deviation of 0 in a quarter of them. A convex loss takes the greatest variance, and a
    concave one the least."""
    draws = np.random.default_rng(seed).uniform([-1, 0, -0.3], [1.5, 2.5, 0.9], (count, 3)).clip([-1, 0, 0])

    def either(loss):
        return lambda at, delta, low: jd.Game(loss=loss(at), delta=delta, diffusion=[[[low**2]], [[1]]])

    def one(loss, variance):
        return lambda at, delta, low: jd.value(jd.Game(loss=loss(at), delta=delta, diffusion=variance(low)))

    def concave(at):
        return -losses.Hinge(at)

    kinds = [
        (either(losses.ZeroOne), lambda at, delta, low: _digital(delta - at, low, 1)),
        (either(losses.Hinge), one(losses.Hinge, lambda low: 1)),
        (either(concave), one(concave, lambda low: low**2 + 1e-20)),
    ]
    parts = np.split(draws, [count * 3 // 5, count * 4 // 5])
    return np.hstack([_judged(*kind, part, solver) for kind, part in zip(kinds, parts, strict=True)])


def plane_variance_games(seed, count, solver=None):
    """A half-plane, where only the variances across its edge matter."""
    draws = np.random.default_rng(seed).uniform([0, -1, 0, 0.2, -0.7], [6.3, 1, 1.5, 1.5, 0.7], (count, 5))

    def make(angle, offset, delta, variance, correlation):
        loss, cross = losses.HalfSpace([jnp.cos(angle), jnp.sin(angle)], offset), correlation * variance**0.5
        return jd.Game(loss=loss, delta=delta, diffusion=[[[variance, cross], [cross, 1]], [[0.5, 0], [0, 0.3]]])

    def truth(*row):
        game = make(*row)
        deviations = jnp.sqrt(jnp.einsum("i,kij,j->k", game.loss.normal, game.diffusion, game.loss.normal))
        return _digital(game.delta - game.loss.offset, deviations.min(), deviations.max())

    return _judged(make, truth, draws, solver)


def scheduled_games(seed, count):
    """With three switches. The truth is a closed form, or that of another scheme on a much finer grid."""
    draws = np.random.default_rng(seed).uniform([0.3, -1, *[0] * 7], [2, 1, *[1] * 3, *[3] * 4], (count, 9))

    def make(loss):
        def game(size, start, *rest):
            return jd.Game(loss=loss(size), delta=jd.Schedule(jnp.sort(jnp.stack(rest[:3])), rest[3:]), start=start)

        return game

    fine = jd.solvers.Radial(1601)
    kinds = [
        (make(losses.ZeroOne), lambda *row: jd.value(make(losses.ZeroOne)(*row))),
        (make(losses.Interval), lambda *row: jd.value(make(losses.Ball)(*row), fine)),
        (make(losses.ClippedSquare), lambda *row: jd.value(make(_radial_square)(*row), fine)),
    ]
    parts = np.array_split(draws, 3)
    return np.hstack([_judged(*kind, part, jd.solvers.HighOrder()) for kind, part in zip(kinds, parts, strict=True)])


def _radial_square(size):
    return losses.Radial(losses.ClippedSquare(size))


def _shell(size):
    return losses.Radial(losses.PiecewiseConstant([size / 2, size], [0.7, 0, 1]))


def radial_games(seed, count):
    """The truth is that of a grid four times as fine."""
    draws = np.random.default_rng(seed).uniform([0.4, 0, 0], [1.8, 1.5, 1], (count, 3))

    def judged(d, loss, part):
        def make(size, delta, distance):
            return jd.Game(loss=loss(size), delta=delta, diffusion=np.eye(d) / d, start=distance * np.eye(d)[0])

        return _judged(make, lambda *row: jd.value(make(*row), jd.solvers.Radial(2401)), part)

    kinds = [(2, losses.Ball), (30, losses.Ball), (3, _radial_square), (6, _shell)]
    return np.hstack([judged(*kind, part) for kind, part in zip(kinds, np.array_split(draws, 4), strict=True)])


def _with_terms(kind, size, start, delta, a, b, c):
    """a, b and c lie in [0, 1]."""
    return jd.Game(
        start=start,
        **[
            lambda: {"loss": losses.Interval(size), "delta": delta, "stopping": 8 * a * a, "running_cost": b - c},
            lambda: {
                "loss": losses.ClippedSquare(size),
                "delta": lambda s, t: 2 * delta / (1 + (2 * a * s) ** 2),
                "running_cost": lambda s, t: b * abs(s - c) * jnp.cos(4 * a * t),
            },
            lambda: {
                "loss": losses.ZeroOne(1 - size),
                "delta": lambda s, t: delta * (b + t),
                "drift": lambda s, t: (1 - 3 * a) * s + c,
                "stopping": 2 * b,
            },
            lambda: {
                "loss": losses.Hinge(size),
                "delta": delta,
                "diffusion": lambda s, t: (1 + 0.6 * a * jnp.sin(2 * b * s + t)) ** 2,
                "running_cost": lambda s, t: jnp.where(s < c, b, 0),
            },
            lambda: {
                "loss": losses.Interval(size) * a + losses.ClippedSquare(1 + b),
                "delta": delta,
                "stopping": "adversary",
                "running_cost": -c * c,
            },
        ][kind](),
    )


def games_with_terms(seed, count):
    """Five kinds on a line. The truth is that of a grid about three times as fine, or twice if the adversary stops."""
    draws = np.random.default_rng(seed).uniform([0.3, -1, 0, 0, 0, 0], [2, 1, 2, 1, 1, 1], (count, 6))

    def judged(kind, part):
        make, fine = functools.partial(_with_terms, kind), jd.solvers.HighOrder(5001 if kind == 4 else 2401)
        return _judged(make, lambda *row: jd.value(make(*row), fine), part)

    return np.hstack([judged(*each) for each in enumerate(np.array_split(draws, 5))])
