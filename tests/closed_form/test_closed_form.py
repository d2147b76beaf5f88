import jax
import numpy as np
import pytest
from scipy.special import ndtr

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift.solvers import ClosedForm
from tests import oracles, reference


@pytest.mark.parametrize("case", reference.each_of(filter(reference.has_formula, reference.CONTINUOUS), quick=5))
def test_reference_cases(case):
    assert reference.error_of(case, ClosedForm()) < 1e-9


def test_the_interval_everywhere():
    s, times = np.linspace(-4, 4, 33), np.array([[0], [0.5], [0.99]])
    solution = jd.solve(jd.Game(loss=losses.Interval(0.8), delta=1.3, diffusion=2.25), times="all")
    np.testing.assert_allclose(solution.potential(s, times), oracles.interval(1.3, 0.8, s, 1 - times, 1.5), rtol=1e-12)


def test_a_monotone_loss_has_a_gaussian_mean():
    game = jd.Game(loss=losses.Hinge(0.7), delta=1.2)
    assert jd.value(game) == pytest.approx(oracles.gaussian_mean(lambda s: max(0.7 - s, 0), 1.2, [0.7]), abs=1e-10)


@pytest.mark.exhaustive
def test_the_hessian_matches_finite_differences():
    def value(cap):
        return jd.value(jd.Game(loss=losses.ClippedSquare(cap), delta=1))

    assert jax.hessian(value)(1.2) == pytest.approx(oracles.central_difference(jax.grad(value), 1.2), rel=1e-6)


def test_a_game_with_no_formula_is_refused():
    with pytest.raises(ValueError, match="no formula"):
        jd.value(jd.Game(loss=losses.Pinball(0.3), delta=1), ClosedForm())


@pytest.mark.parametrize(("rate", "drift"), [(-1, 1), (1, 0)])
def test_a_one_sided_drift_helps_only_against_a_falling_exponential(rate, drift):
    game = jd.Game(loss=losses.Exponential(rate), delta=1, norm=jd.norms.Polytope([0, 1]))
    assert jd.value(game, ClosedForm()) == pytest.approx(np.exp(0.5 - drift))


@pytest.mark.parametrize("levels", [(1, 0), (-1, 2)])
def test_a_ramp_meets_quadrature_with_gaps_of_any_width(levels):
    loss = losses.Monotone([-1, 0, 1e-9, 0.3, 2], *levels, params=[1, 2, 0.5, 1])
    s, drift = np.array([-1e6, -3, 0, 0.4, 7, 1e6]), 0.35 * np.sign(levels[0] - levels[1])
    knots, heights = np.asarray(loss.knots), np.array([loss(knot) for knot in loss.knots])
    shares = np.linspace(0, 1, 20_001)[1::2]
    within = knots[:-1, None] + np.diff(knots)[:, None] * shares
    beyond = ndtr((s[:, None, None] + drift - within) / 0.5**0.5).mean(-1)
    found = jd.solve(jd.Game(loss=loss, delta=0.7), times=[0.5], region=np.inf).potential(s, 0.5)
    np.testing.assert_allclose(found, heights[0] + beyond @ np.diff(heights), atol=1e-8)
