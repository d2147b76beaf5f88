import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import stats

import jaxdrift as jd
from jaxdrift import losses, solvers
from tests import oracles


def ball(d, **changes):
    return jd.Game(**{"loss": losses.Ball(1), "delta": 0.3, "steps": jd.steps.regular(d)} | changes)


@pytest.mark.parametrize(
    ("d", "expected", "tolerance"),
    [
        (2, 0.23391158, 1e-6),
        pytest.param(4, 0.21313668, 1e-6, marks=pytest.mark.exhaustive),
        pytest.param(10, 0.14969696, 1e-6, marks=pytest.mark.exhaustive),
        pytest.param(50, 0.01978, 1e-5, marks=pytest.mark.exhaustive),
    ],
)
def test_known_values(d, expected, tolerance):
    assert jd.solve(ball(d), region=0).value == pytest.approx(expected, abs=tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize("d", [5, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_with_no_drift_the_square_of_the_distance_is_chi_squared(d):
    def exact(distance, theta):
        return stats.ncx2.sf(d / theta, d, d * distance**2 / theta)

    solution, direction = jd.solve(ball(d, delta=0), times=[0.5], region=1), np.ones(d) / d**0.5
    assert abs(solution.value - stats.chi2.sf(d, d)) < min(solution.error_estimate, 1e-5)
    assert solution.potential(0.7 * direction, 0.5) == pytest.approx(exact(0.7, 0.5), abs=1e-5)
    slope = oracles.central_difference(lambda r: exact(r, 0.5), 0.7)
    np.testing.assert_allclose(solution.weights(0.7 * direction, 0.5), -slope * direction, atol=1e-4)
    np.testing.assert_allclose(solution.diffusion(0 * direction), np.eye(d) / d, atol=1e-12)
    assert solution.on_grid()[0].shape == (601, d)


def test_a_profile_and_a_schedule_on_a_line():
    game = jd.Game(loss=losses.Radial(-losses.ZeroOne(1) + 1), delta=jd.Schedule([0.5], [2, 0]))
    assert jd.value(game, solvers.Radial()) == pytest.approx(0.197699653, abs=1e-6)


@pytest.mark.exhaustive
def test_a_profile_agrees_with_the_full_grid():
    game = ball(2, loss=losses.Radial(losses.PiecewiseLinear([0, 0.7, 1.5], [1, 0, 2])), start=[0.3, 0.1])
    assert jd.value(game) == pytest.approx(float(jd.value(game, solvers.HighOrder())), abs=2e-3)
    assert game.loss(np.array([0.9, 1.2])) == pytest.approx(2)


@pytest.mark.exhaustive
def test_gradients_match_finite_differences():
    def value(x):
        return jd.value(
            jd.Game(loss=losses.Ball(x[0]), delta=x[1], diffusion=x[2] * np.eye(4), start=x[3] * np.ones(4))
        )

    x = np.array([1, 0.3, 0.25, 0.1])
    expected = [oracles.central_difference(lambda t, e=e: value(x + t * e), 0.0) for e in np.eye(4)]
    np.testing.assert_allclose(jax.grad(value)(x), expected, atol=1e-6)


@pytest.mark.exhaustive
def test_traced_noise_takes_the_ray_only_where_that_is_right():
    def value(diffusion, start=(0, 0), solver=None):
        return jd.value(jd.Game(loss=losses.Ball(1), delta=0.3, diffusion=diffusion, start=start), solver)

    matrices = np.array([np.eye(2) / 2, np.diag([0.3, 0.8])])
    np.testing.assert_allclose(jax.vmap(value)(matrices), [value(matrix) for matrix in matrices], atol=1e-12)
    # Away from the origin, anisotropy has an effect of first order, which the ray follows in an equation of its own.
    gradients = [jax.grad(value)(matrices[0], (0.8, 0), solver) for solver in (None, solvers.HighOrder())]
    np.testing.assert_allclose(*gradients, atol=2e-5)


@pytest.mark.exhaustive
def test_what_is_not_radial_is_refused():
    with pytest.raises(ValueError, match="must be isotropic"):
        jd.value(ball(4, steps=None, diffusion=np.diag([1, 1, 1, 1.01])))
    with pytest.raises(ValueError, match="2-norm"):
        jd.value(ball(4, norm=1))
    with pytest.raises(ValueError, match=r"Radial\(points="):
        jd.value(eqx.tree_at(lambda game: game.delta, ball(4), 4000.0))


@pytest.mark.exhaustive
def test_a_sweep_meets_a_tolerance_and_is_saved(tmp_path):
    result = jd.sweep(ball(4), {"delta": [0.3]}, solver=solvers.Radial(), atol=1e-6, output=tmp_path / "a.nc")
    assert result["value"].item() == pytest.approx(0.21313668, abs=1e-6)
    assert jd.load(tmp_path / "a.nc").equals(result)
