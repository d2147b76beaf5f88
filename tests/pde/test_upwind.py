import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift._core.problem import lower
from jaxdrift.solvers import ExplicitUpwind, ImplicitUpwind
from jaxdrift.solvers._grid.euler import plain_hamiltonian, upwind_stencil
from tests import oracles

SKEW = np.array([[1, 0.6], [0.6, 0.5]])
TWO_SIDED = losses.PiecewiseConstant([-0.5, 1], [1, 0, 3])
both = pytest.mark.parametrize("scheme", [ExplicitUpwind, ImplicitUpwind])


@pytest.mark.exhaustive
@both
def test_first_order_in_one_dimension(scheme):
    game = jd.Game(loss=losses.Interval(1), delta=1)
    coarse, fine = (jd.value(game, scheme(points)) - oracles.interval(1, 1) for points in (401, 801))
    assert np.log2(coarse / fine) == pytest.approx(1, abs=0.1)


@pytest.mark.exhaustive
@both
@pytest.mark.parametrize("norm", [1, 2, np.inf])
def test_first_order_with_a_skew_diffusion(scheme, norm):
    rate = np.array([0.5, -0.3])
    game = jd.Game(loss=losses.Exponential(rate), delta=0.5, diffusion=SKEW, norm=norm)
    exact = np.exp(rate @ SKEW @ rate / 2 - 0.5 * np.linalg.norm(rate, norm))
    coarse, fine = (jd.value(game, scheme(points)) - exact for points in (41, 81))
    assert np.log2(coarse / fine) == pytest.approx(1, abs=0.2)


def test_a_step_is_monotone_however_strong_the_drift():
    game = jd.Game(loss=TWO_SIDED, delta=50)
    stencil = upwind_stencil(plain_hamiltonian(lower(game), jnp.ones(1), game.delta), 0.01)
    slopes = jax.jacfwd(lambda potential: potential[1:-1] + stencil.change(potential))(np.cos(np.arange(12.0)))
    assert slopes.min() == 0
    np.testing.assert_allclose(slopes.sum(1), 1)


def test_a_skew_diffusion_stays_monotone():
    game = jd.Game(loss=losses.Box(1), delta=3, diffusion=SKEW)
    snapshots = jd.solve(game, ExplicitUpwind(41), times=[0.9])._solved.snapshots
    assert -1e-15 <= snapshots.min() <= snapshots.max() <= 1 + 1e-15


def test_four_implicit_steps_stay_in_the_range_of_the_loss():
    field = jd.solve(jd.Game(loss=TWO_SIDED, delta=5), ImplicitUpwind(2001, 4))._solved
    potential = field.loss.baseline.restore(field.snapshots)
    assert 0 <= potential.min() <= potential.max() <= 3 + 1e-10


@pytest.mark.exhaustive
def test_a_failure_to_converge_is_reported():
    with pytest.raises(ValueError, match="did not converge"):
        jd.value(jd.Game(loss=TWO_SIDED, delta=5), ImplicitUpwind(201, 2, iterations=1))


@pytest.mark.exhaustive
@both
def test_gradients_match_finite_differences(scheme):
    def value(x):
        loss = losses.PiecewiseConstant([-0.5, x[0]], [1, 0, 3])
        return jd.value(jd.Game(loss=loss, delta=x[1], diffusion=x[2], start=x[3]), scheme(101))

    x = np.array([1.02, 0.8, 1.3, 0.1])
    expected = [oracles.central_difference(lambda t, unit=unit: value(x + t * unit), 0, 1e-6) for unit in np.eye(4)]
    np.testing.assert_allclose(jax.grad(value)(x), expected, rtol=1e-4)
