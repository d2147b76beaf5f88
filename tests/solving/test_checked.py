"""A default solver's number is within 1% of the truth, or it is not returned."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm as normal

import jaxdrift as jd
from jaxdrift import losses, solvers
from jaxdrift.games import multiclass
from tests.solving.games import game, of_lead


def call(volatility):
    return game(lambda s: jnp.maximum(s - 100, 0), start=100, diffusion=lambda s, t: (volatility * s) ** 2)


def barrier():
    loss = losses.ZeroOne(math.log(95))
    return game(loss, start=math.log(100), drift=0.015, diffusion=0.03125, stopping="adversary")


ORDINARY = {
    "call at 0.8": (lambda: call(0.8), 31.0843),
    "call at 1": (lambda: call(1.0), 38.2925),
    "Wright and Fisher": (
        lambda: game(lambda s: s * (1 - s), start=0.3, diffusion=lambda s, t: 4 * jnp.maximum(s * (1 - s), 0)),
        0.21 * math.exp(-4),
    ),
    "square root": (
        lambda: game(
            losses.Hinge(0.05),
            start=0.05,
            drift=lambda s, t: (0.1 - s) / 2,
            diffusion=lambda s, t: 1.25 * jnp.maximum(s, 0),
        ),
        0.037739,
    ),
    "monthly table": (lambda: game(running_cost=lambda s, t: s * s * (1 + jnp.floor(12 * t) % 2)), 37 / 48),
    "late and far": (lambda: game(running_cost=lambda s, t: jnp.where(t > 0.9, jnp.maximum(s - 1.2, 0), 0)), 0.00513),
    "early cost in a ball": (
        lambda: game(losses.Ball(1), diffusion=np.eye(2), running_cost=lambda s, t: jnp.where(t < 0.03, 10.0, 0)),
        math.exp(-0.5) + 0.3,
    ),
    "steep multiple": (lambda: game(1 * losses.Exponential(12.0)), math.exp(72)),
    "steep lead": (lambda: of_lead(lambda lead: jnp.cosh(4 * lead), stopping=10), 5 - 4 * math.exp(-2)),
    "coupled axes": (
        lambda: game(
            lambda s: jnp.maximum(s[1], 0), drift=lambda s, t: jnp.array([0, s[0]]), diffusion=np.diag([1, 0.1])
        ),
        math.sqrt((1 / 3 + 0.1) / (2 * math.pi)),
    ),
    "strong shear": (
        lambda: game(
            lambda s: jnp.maximum(s[1], 0), drift=lambda s, t: jnp.array([0, 3 * s[0]]), diffusion=np.diag([1, 0.02])
        ),
        math.sqrt((3 + 0.02) / (2 * math.pi)),
    ),
    "logarithm of a lognormal": (lambda: game(jnp.log, start=1, diffusion=lambda s, t: (0.6 * s) ** 2), -0.18),
    "noise that only touches 0": (
        lambda: game(lambda s: jnp.exp(-2 * s), start=0.5, diffusion=lambda s, t: (0.5 + t) * abs(s)),
        math.exp(-0.5),
    ),
    "payoff where the noise ends": (
        lambda: game(lambda s: jnp.where(s >= 1, 1.0, 0), diffusion=lambda s, t: jnp.where(s < 1, 1.0, 0)),
        2 * normal.cdf(-1),
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_game_is_solved(name):
    make, truth = ORDINARY[name]
    assert jd.value(make()) == pytest.approx(truth, rel=1e-3 if make().dimension == 1 else 1e-2)


def test_a_query_beside_a_barrier_does_not_cross_it():
    def touches(s):
        gap, drift, variance = s - math.log(95), 0.015, 0.03125
        direct, mirrored = (jax.scipy.special.ndtr((side * drift - gap) / variance**0.5) for side in (-1, 1))
        return direct + jnp.exp(-2 * drift * gap / variance) * mirrored

    solution, near = jd.solve(barrier()), math.log(95.005)
    assert solution.potential(near) == pytest.approx(float(touches(near)), abs=2e-5)
    assert solution.weights(near) == pytest.approx(-float(jax.grad(touches)(near)), rel=3e-3)
    assert solution.potential(math.log(94.9)) == pytest.approx(1, abs=1e-9)
    assert solution.weights(math.log(94.9)) == pytest.approx(0, abs=1e-6)


HARD = {
    "skew": (lambda: game(losses.ZeroOne(0.5), diffusion=lambda s, t: jnp.where(s < 0.5, 1, 1e-4)), 0.389035),
    "daily cycle": (lambda: game(losses.Square(), running_cost=lambda s, t: 1 + jnp.cos(2 * np.pi * 365 * t)), 2),
    "narrow cost": (lambda: game(running_cost=lambda s, t: jnp.exp(-((s - 0.3) ** 2) / 1.8e-5) / 0.003), 1.337),
    "singular cost": (
        lambda: game(losses.Absolute(), stopping="adversary", running_cost=lambda s, t: -0.5 / jnp.sqrt(t)),
        0.0502,
    ),
    "thin strip": (lambda: game(lambda s: jnp.where(abs(s[0] - 0.3) < 0.02, 1.0, 0), diffusion=np.eye(2)), 0.01525),
    "jump in the lead": (lambda: of_lead(lambda lead: jnp.where(lead > 1, 1.0, 0)), 0.6292),
    "pole": (lambda: game(lambda s: abs(s - 0.3) ** -0.9), 7.72266),
    "singular start": (lambda: game(running_cost=lambda s, t: t**-0.5), 2),
    "no mean": (lambda: game(lambda s: jnp.exp(-1.1 * s[0] * s[1]), diffusion=np.eye(2)), np.nan),
}


@pytest.mark.parametrize("name", HARD)
def test_a_hard_game_is_right_or_fails_on_its_first_grid(name):
    make, truth = HARD[name]
    solution = jax.jit(lambda game: jd.solve(game, region=0))(make())
    assert np.isnan(solution.value) if solution.status else solution.value == pytest.approx(truth, rel=0.01)


def test_an_eager_call_and_a_sweep_refine_where_a_traced_call_fails():
    make, truth = HARD["narrow cost"]
    assert np.isnan(jax.jit(jd.value)(make()))
    assert jd.value(make()) == pytest.approx(truth, rel=0.01)
    assert jd.sweep(make(), {"start": [0.0]})["value"].item() == pytest.approx(truth, rel=0.01)


def test_a_refusal_names_a_grid_that_answers_under_jit(monkeypatch):
    monkeypatch.setattr("jaxdrift._core.plan._MOST_UPDATES_UNASKED", 0)
    make, truth = HARD["jump in the lead"]
    with pytest.raises(ValueError, match=r"may be off by .*HighOrder\(points=\d+\)") as refusal:
        jd.value(make())
    points = int(str(refusal.value).split("points=")[1].split(")")[0])
    solution = jax.jit(lambda game: jd.solve(game, solvers.HighOrder(points), region=0))(make())
    assert abs(solution.value - truth) < solution.error_estimate


def test_the_estimate_covers_a_loss_that_bends_beyond_the_grid():
    solution = jd.solve(of_lead(lambda lead: jnp.maximum(lead - 0.6, 0), stopping=100), region=0)
    assert abs(solution.value - 1.46e-5) < solution.error_estimate + 5e-8


def test_a_query_just_before_the_deadline_is_refined_or_fails():
    solution = jd.solve(game(losses.PiecewiseConstant([-0.5, 1], [1, 0, 3])), times=[0.9999])
    assert np.isnan(jax.jit(lambda s: solution.potential(s, 0.9999))(0.99))
    assert solution.potential(0.99, 0.9999) == pytest.approx(3 * normal.cdf(-1), rel=0.01)


def test_a_mean_that_the_density_cannot_hold_is_refused():
    density = jd.density(game(losses.Interval(1)))
    assert density.expect(losses.Exponential(2.0)) == pytest.approx(math.exp(2), rel=1e-4)
    with pytest.raises(ValueError, match="f grows too fast"):
        density.expect(losses.Exponential(8.0))


def test_a_density_that_cannot_see_a_pulse_is_refused():
    with pytest.raises(ValueError, match="too fast in time"):
        jd.density(game(losses.Interval(1), running_cost=lambda s, t: jnp.exp(-(((t - 0.4) / 0.0007) ** 2))))


def test_sampled_is_held_to_its_own_tolerance():
    stiff = game(lambda s: s @ s, diffusion=np.eye(4), running_cost=lambda s, t: s @ s, drift=lambda s, t: -30 * s)
    with pytest.raises(ValueError, match="may be off by"):
        jd.value(stiff, solvers.Sampled(iterations=20, paths=4096))


def test_votes_that_cannot_drift_so_far_are_no_game():
    with pytest.raises(ValueError, match="exceeds δ₀"):
        multiclass(3, delta=0.515, rounds=20, norm=2)
    swept = jd.sweep(multiclass(3, delta=0.1, rounds=20, norm=2), {"delta": [0.5, 0.515]})
    assert swept["status"].values.tolist() == [jd.Status.OK, jd.Status.TOO_FEW_ROUNDS]


def test_too_many_rounds_for_float32_are_refused(float32):
    with pytest.raises(ValueError, match="float32 would lose too much"):
        jd.value(game(losses.ZeroOne(), running_cost=0.01).discretize(1000001))


def test_a_solver_gets_only_the_terms_that_it_declares():
    class Plain(solvers.Solver):
        def potential(self, game):
            return lambda s, t: game.running_cost * (1 - t)

    class Paying(Plain):
        terms = ("running_cost",)

    with pytest.raises(ValueError, match="Plain cannot take running_cost"):
        jd.value(game(running_cost=1), Plain())
    assert jd.value(game(running_cost=1), Paying()) == 1
