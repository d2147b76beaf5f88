"""Discrete games that stop, pay as they go and vary, against a plain recursion over every reachable point."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses, solvers
from tests.oracles import central_difference, dual_vertices, round_value

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def recursion(loss, steps, rounds, delta, running_cost=0.0, stopping=0.0, norm=2):
    """φ(t, s). A round is a closed form for d + 1 steps in the 2-norm, and otherwise linear programs."""
    steps = np.array(steps, float).reshape(len(steps), -1)
    d = steps.shape[1]

    def at(coefficient, s, t):
        return float(coefficient(s[0] if d == 1 else s, t)) if callable(coefficient) else coefficient

    @functools.cache
    def potential(t, point):
        s = np.array(point)
        final = float(loss(s[0] if d == 1 else s))
        if t == rounds:
            return final
        following = np.array([potential(t + 1, tuple((s + step).round(13))) for step in steps])
        if len(steps) == d + 1 and norm == 2:
            height, *slopes = np.linalg.solve(np.column_stack([np.ones(d + 1), steps]), following)
            going_on = height - at(delta, s, t) * np.linalg.norm(slopes)
        else:
            going_on = round_value(following, steps, at(delta, s, t), dual_vertices(1, d))
        going_on += at(running_cost, s, t)
        return max(final, going_on) if stopping == "adversary" else stopping * final + (1 - stopping) * going_on

    return potential


def wavy(s):
    return s / (1 + s * s) + jnp.where(s > 2.5, 1.0, 0)


def bowl(s):
    return (s * s).sum() / (3 + (s * s).sum())


def falling(s, t):
    return 0.3 / (1 + 0.1 * np.sum(s * s))


def growing(s, t):
    return 0.01 * t * np.sum(s) + 0.02 * np.sum(s * s)


TRIANGLE = [[1, 0], [0, 1], [-1, -1]]
GAMES = {
    "rate": (wavy, [-1, 1], 30, {"delta": 0.2, "running_cost": 0.03, "stopping": 0.1}),
    "everything": (wavy, [-1, 2], 25, {"delta": falling, "running_cost": growing, "stopping": "adversary"}),
    "plane": (bowl, TRIANGLE, 9, {"delta": falling, "running_cost": -0.01, "stopping": "adversary"}),
    "plane in time": (bowl, TRIANGLE, 8, {"delta": 0.1, "running_cost": growing, "stopping": 0.2}),
    "abstaining": (wavy, [-1, 0, 1], 7, {"delta": falling, "running_cost": growing, "stopping": 0.1, "norm": 1}),
    "many steps": (wavy, list(range(-4, 5)), 3, {"delta": falling, "stopping": "adversary", "norm": 1}),
    "space": (bowl, [*np.eye(3), [-1, -1, -1]], 4, {"delta": 0.1, "running_cost": growing, "stopping": 0.3}),
}


def game_named(name):
    loss, steps, rounds, terms = GAMES[name]
    return jd.DiscreteGame(loss=loss, steps=steps, rounds=rounds, **terms), recursion(loss, steps, rounds, **terms)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("rate", "auto"),
        ("everything", "auto"),
        ("plane", "native"),
        exhaustive("everything", "native"),
        exhaustive("plane in time", "native"),
        exhaustive("plane", "jax"),
        *(exhaustive(name, "auto") for name in ("abstaining", "many steps", "space")),
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_the_value_is_that_of_the_plain_recursion(name, backend):
    game, potential = game_named(name)
    expected = potential(0, (0.0,) * game.dimension)
    assert jd.value(game, solvers.Recursion(backend=backend)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.exhaustive
def test_the_solution_says_where_the_adversary_stops():
    game, potential = game_named("everything")
    solution, points = jd.solve(game, times="all", region=0), np.arange(-6, 13, 3.0)
    expected = np.array([potential(6, (s,)) for s in points])
    np.testing.assert_allclose(solution.potential(points, 6), expected, atol=1e-12)
    game = jd.DiscreteGame(loss=losses.ZeroOne(-2.5), delta=0.2, rounds=9, stopping="adversary", running_cost=-0.01)
    np.testing.assert_array_equal(jd.solve(game, times=[3]).stops([-3, -1, 1], 3)[:2], [1, 0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["rate", "everything", "plane", "abstaining"])
def test_the_density_and_real_sheep_meet_the_potential(name):
    game, _ = game_named(name)
    sheep, value = jd.density(game), float(jd.value(game))
    assert sheep.expect(game.loss) + sheep.cost() == pytest.approx(value, abs=1e-12)
    assert sheep.on_grid()[1].sum() + sheep.stopped() == pytest.approx(1, abs=1e-12)
    played = jd.play(game, sheep=20_000, key=jax.random.key(0))
    assert value - 0.01 < played.loss <= value + 1e-12
    final = jax.vmap(game.loss)(played.positions).mean()
    assert final == pytest.approx(float(sheep.expect(game.loss)), abs=0.02)


class Bump(eqx.Module):
    height: float
    centre: float

    def __call__(self, s, t):
        return self.height / (1 + (s - self.centre) ** 2)


@pytest.mark.parametrize("backend", ["native", exhaustive("jax")])
@pytest.mark.usefixtures("on_cpu")
def test_gradients_reach_the_rate_and_every_array(backend):
    def value(x):
        terms = {"delta": Bump(x[0], x[1]), "running_cost": Bump(x[2], x[3]), "stopping": x[4]}
        game = jd.Game(loss=losses.ClippedSquare(x[5]), **terms).discretize(40)
        return jd.value(game, solvers.Recursion(backend=backend))

    x, direction = np.array([1.5, 0.2, 0.7, -0.3, 2, 1.03]), np.random.default_rng(0).normal(size=6)
    value = jax.jit(jax.value_and_grad(value))
    expected = central_difference(lambda step: value(x + step * direction)[0], 0.0, 1e-6)
    assert value(x)[1] @ direction == pytest.approx(expected, rel=1e-6)


def test_discretize_gives_each_round_its_share():
    game = jd.Game(loss=wavy, delta=lambda s, t: 1 + t, running_cost=lambda s, t: t * s * s, stopping=2).discretize(16)
    shares = {"delta": lambda s, t: (1 + t / 16) / 16, "running_cost": lambda s, t: t * s * s / 256}
    expected = recursion(wavy, [-0.25, 0.25], 16, stopping=1 - np.exp(-1 / 8), **shares)(0, (0.0,))
    assert jd.value(game) == pytest.approx(expected, abs=1e-12)
    with pytest.raises(ValueError, match="cannot take a drift"):
        jd.Game(loss=wavy, delta=1, drift=0.5).discretize(16)
    with pytest.raises(ValueError, match="cannot take a diffusion that is a function"):
        jd.Game(loss=wavy, delta=1, diffusion=lambda s, t: 1 + t).discretize(16)


@pytest.mark.exhaustive
def test_a_long_game_in_a_band_is_the_same_on_every_back_end():
    game = jd.Game(loss=losses.Interval(1), delta=Bump(2.0, 0.3), running_cost=Bump(0.3, -1.0), stopping=1.5)
    values = [jd.value(game.discretize(3001), solvers.Recursion(**settings)) for settings in ({}, {"backend": "jax"})]
    whole = jd.value(game.discretize(3001), solvers.Recursion(np.inf, backend="jax"))
    np.testing.assert_allclose(values, whole, atol=1e-12)


class Beyond(eqx.Module):
    outside: float

    def __call__(self, s, t):
        return jnp.where(abs(s) > 4.5, self.outside, 0.1)


@pytest.mark.exhaustive
def test_a_bad_coefficient_fails_only_where_sheep_can_go():
    def value(rounds, **terms):
        return jd.value(jd.DiscreteGame(loss=losses.Interval(1), rounds=rounds, **terms))

    assert value(5, delta=Beyond(-1.0)) == pytest.approx(float(value(5, delta=0.1)), abs=1e-15)
    with pytest.raises(ValueError, match="delta is negative"):
        value(6, delta=Beyond(-1.0))
    with pytest.raises(ValueError, match="exceeds δ₀"):
        value(6, delta=Beyond(1.5))
    with pytest.raises(ValueError, match="running_cost is NaN"):
        value(6, delta=0.1, running_cost=lambda s, t: jnp.sqrt(4.5 - s))
    with pytest.raises(ValueError, match="a chance, at most 1"):
        value(6, delta=0.1, stopping=2)
