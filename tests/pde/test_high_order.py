import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift._core import running
from jaxdrift.solvers import HighOrder
from jaxdrift.solvers._grid.euler import softened_slope
from tests import oracles, random_games, reference


@pytest.mark.parametrize(
    "case", reference.each_of((case for case in reference.CONTINUOUS if not reference.has_formula(case)), quick=1)
)
def test_reference_cases_with_a_tuned_solver(case, monkeypatch):
    # The tuned solver repeats the last solve of `tune`, which in three dimensions takes half a minute.
    run, solved = running._compiled_run, {}
    monkeypatch.setattr(
        running, "_compiled_run", lambda game, plan: solved.get(plan) or solved.setdefault(plan, run(game, plan))
    )
    assert reference.error_of(case, reference.tuned(case)) < reference.tolerance_of(case)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("loss", "least"),
    [(losses.Logistic(), 5), (losses.Interval(1), 3)],
    ids=["weights of one sign", "weights that change sign"],
)
def test_the_order_as_a_fitted_slope(loss, least):
    sizes, game = np.array([49, 97, 193]), jd.Game(loss=loss, delta=1)
    errors = [abs(jd.value(game, HighOrder(points)) - jd.value(game)) for points in sizes.tolist()]
    assert least < -np.polyfit(np.log(sizes - 1), np.log(errors), 1)[0] < 6.5


@pytest.mark.exhaustive
def test_three_dimensions():
    game = jd.Game(loss=losses.HalfSpace([1, -0.5, 0.3], 0.2), delta=0.5, steps=jd.steps.regular(3), norm=np.inf)
    assert jd.value(game, HighOrder(41)) == pytest.approx(float(jd.value(game)), abs=1e-3)


@pytest.mark.exhaustive
def test_the_error_estimate_on_random_games():
    deltas, errors, estimates = random_games.errors_and_estimates(seed=0)
    assert len(errors) == 300
    assert np.mean(errors <= estimates) >= 0.95
    assert (errors <= 3 * estimates).all()
    assert np.median(estimates / errors) <= 20
    assert errors[deltas <= 3].max() <= 3e-7


@pytest.mark.exhaustive
def test_the_hessian_sees_the_moving_kink():
    def value(edge):
        return jd.value(jd.Game(loss=losses.PiecewiseConstant([-0.5, edge], [1, 0, 3]), delta=1))

    assert jax.jacfwd(jax.jacfwd(value))(1.0) == pytest.approx(0.523, rel=0.02)


@pytest.mark.exhaustive
def test_gradients_in_every_kind_of_parameter_match_the_closed_form():
    game = jd.Game(loss=losses.ClippedSquare(1.3), delta=0.8, diffusion=1.2, start=0.3)
    on_grid, exact = (jax.tree.leaves(jax.grad(jd.value)(game, solver)) for solver in (HighOrder(), None))
    np.testing.assert_allclose(
        np.hstack(list(map(np.ravel, on_grid))), np.hstack(list(map(np.ravel, exact))), atol=1e-5
    )


@pytest.mark.exhaustive
def test_a_gradient_keeps_its_mass_where_the_norm_has_ties():
    def shifted(constant):
        loss = losses.Custom(lambda s, constant: jnp.minimum(s @ s, 1) + constant, constant)
        return jd.value(jd.Game(loss=loss, delta=1, diffusion=[[1, 0.5], [0.5, 1]], norm=1), HighOrder(41))

    assert jax.jit(jax.grad(shifted))(0.0) == pytest.approx(1, abs=1e-9)


def test_one_sided_drift():
    game = jd.Game(loss=losses.Interval(1, tie=0.5), delta=1, norm=jd.norms.Polytope([0, 1]))
    # The game of T rounds is within about 0.25/T of its limit.
    assert jd.value(game) == pytest.approx(0.2171131386, abs=2e-4)


def test_one_sided_drift_pushes_the_right_way():
    game = jd.Game(loss=losses.ZeroOne(), delta=1, norm=jd.norms.Polytope([0, 1]))
    assert jd.value(game, HighOrder(97)) == pytest.approx(oracles.ndtr(-1), abs=1e-5)


def test_the_softened_slope_is_the_mean_that_the_numerics_page_derives():
    peclet, nodes, offsets = 0.01, np.linspace(-1.5, 1.5, 31)[:, None], np.linspace(-1, 1, 2001)[None]
    below, at, above = (x**2 / 2 + peclet * abs(x) ** 3 / 3 for x in (nodes - 1, nodes, nodes + 1))
    distances = abs(nodes + offsets)
    mean = np.trapezoid((distances + peclet * distances**2) * (1 - abs(offsets)), offsets)
    found = softened_slope((above - below) / 2, above + below - 2 * at, np.array(peclet))
    np.testing.assert_allclose(found[:, 0] - peclet / 6, mean, atol=peclet**2)


def test_any_time_can_be_queried():
    s, times = np.linspace(-3, 3, 13), np.array([[0.123], [0.777]])
    solution = jd.solve(jd.Game(loss=losses.Interval(1), delta=1), HighOrder(), times="all")
    np.testing.assert_allclose(solution.potential(s, times), oracles.interval(1, 1, s, 1 - times), atol=1e-5)
    slopes = oracles.central_difference(lambda s: oracles.interval(1, 1, s, 1 - times), s)
    np.testing.assert_allclose(solution.weights(s, times), -slopes, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("game", "rounds", "order"),
    [
        (jd.Game(loss=losses.Logistic(), delta=1), 1024, 1),
        (jd.Game(loss=losses.Interval(1), delta=1), 1024, 0.5),
        (jd.Game(loss=losses.Exponential([0, 1]), delta=1, steps=jd.steps.triangle()), 324, 0.56),
    ],
    ids=["smooth", "node on the jump", "plane"],
)
def test_the_discrete_game_approaches_the_pde(game, rounds, order):
    coarse, fine = (jd.value(game.discretize(count)) - jd.value(game) for count in (rounds, 4 * rounds))
    assert np.log(coarse / fine) / np.log(4) == pytest.approx(order, abs=0.05)
