"""Inputs that invite a plausible wrong number. Each gets the right one, or a refusal whose advice works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift.solvers import ExplicitUpwind, HighOrder, ImplicitUpwind, Radial, Recursion
from tests import oracles

INTERVAL = jd.Game(loss=losses.Interval(1), delta=1)
pytestmark = pytest.mark.exhaustive


def test_a_loss_that_grows_too_fast_for_the_grid():
    def game(linear, square):
        return jd.Game(loss=losses.Custom(exponential, np.array([linear, square], float)), delta=0)

    def exponential(s, rates):
        return jnp.exp(rates[0] * s + rates[1] * s * s)

    with pytest.raises(ValueError, match="grows too fast"):
        jd.value(game(0, 1 / 2.2))
    assert np.isnan(jax.jit(jd.value)(game(9, 0)))
    assert jd.value(game(9, 0)) == pytest.approx(np.exp(9**2 / 2), rel=1e-3)


@pytest.mark.parametrize("solver", [ExplicitUpwind(), ImplicitUpwind()])
def test_a_pulse_in_delta(solver):
    def game(time):
        return jd.Game(loss=losses.ZeroOne(), delta=jd.Schedule([0.5, 0.5 + time], [0, 0.5 / time, 0]))

    with pytest.raises(ValueError, match="over a longer time"):
        jd.value(game(1e-5), solver)
    assert jd.value(game(0.1), solver) == pytest.approx(norm.cdf(-0.5), abs=5e-3)


def test_a_thin_ring():
    def game(half_width):
        ring = losses.Region(lambda s, width: width - abs(jnp.linalg.norm(s) - 1), half_width)
        return jd.Game(loss=ring, delta=0, diffusion=np.eye(2))

    with pytest.raises(ValueError, match="thinner than a cell"):
        jd.value(game(0.01))
    assert jd.value(game(0.4)) == pytest.approx(np.exp(-(0.6**2) / 2) - np.exp(-(1.4**2) / 2), abs=1e-3)


def test_kept_times_that_fall_on_one_step():
    ball = jd.Game(loss=losses.Ball(1), delta=0.5, steps=jd.steps.regular(2))
    assert jd.solve(ball, times=[1e-12]).value == pytest.approx(float(jd.solve(ball).value), abs=1e-6)
    found = jd.solve(INTERVAL, HighOrder(backend="jax"), times=[1e-17]).value
    assert found == pytest.approx(float(oracles.interval(1, 1)), abs=1e-6)


@pytest.mark.usefixtures("float32")
def test_long_sums_do_not_drift_in_float32():
    for start in (0, 5):
        solution = jd.solve(jd.Game(loss=losses.Square(), delta=0, start=start, diffusion=[[[0.25]], [[1]]]), region=0)
        assert abs(solution.value - (start**2 + 1)) <= min(solution.error_estimate, 4e-4 * (start**2 + 1))
    delta = jd.Schedule(np.linspace(0, 1, 100_001)[1:-1], np.resize([1.5, 0.5], 100_000))
    assert jd.value(jd.Game(loss=losses.ZeroOne(), delta=delta)) == pytest.approx(norm.cdf(-1), abs=5e-6)


def test_a_fine_density():
    density = jd.density(INTERVAL, HighOrder(8001, memory_limit=0.5))
    assert density.expect(losses.Square()) == pytest.approx(0.33337, abs=2e-5)


def test_the_ray_serves_gradients_and_swept_noise():
    def value(diffusion, solver=None):
        return jd.value(jd.Game(loss=losses.Ball(1), delta=0.3, diffusion=diffusion, start=[0.5, 0, 0]), solver)

    assert jax.value_and_grad(value)(np.eye(3))[0] == pytest.approx(float(value(np.eye(3), Radial())), abs=1e-12)
    ball = jd.Game(loss=losses.Ball(1), delta=0, diffusion=np.eye(2))
    swept = jd.sweep(ball, {"diffusion": [np.eye(2), 2 * np.eye(2)]}, solver=Radial())
    np.testing.assert_allclose(swept["value"], np.exp([-1 / 2, -1 / 4]), atol=1e-6)


def test_a_sum_of_hundreds_of_losses(compilations):
    widths = np.linspace(0.5, 1.5, 200)
    total = sum(losses.Interval(width) for width in widths)
    assert len(compilations) < 10
    assert float(total(1.0)) == (widths < 1).sum()


def test_advice_on_steps_and_diffusions():
    with pytest.raises(ValueError, match="add an opposing step"):
        jd.DiscreteGame(loss=losses.ZeroOne(), delta=0.5, rounds=1, steps=[0, 1])
    assert jd.value(jd.DiscreteGame(loss=losses.ZeroOne(), delta=0.5, rounds=1, steps=[0, 1, -1])) == pytest.approx(
        0.25
    )
    with pytest.raises(ValueError, match="give one diffusion"):
        jd.value(jd.Game(loss=losses.Ball(1), delta=0, diffusion=[np.eye(10), 2 * np.eye(10)]))


def test_a_sweep_says_why_a_gradient_in_a_jump_is_zero():
    with pytest.warns(UserWarning, match="ask the limit"):
        jd.sweep(INTERVAL, {"rounds": [9]}, gradients="loss.half_width")


def test_the_choice_of_kernel_is_no_part_of_a_sweep(tmp_path):
    first, second = (
        jd.sweep(INTERVAL, {"rounds": [9]}, solver=Recursion(backend=backend), output=tmp_path / "a.nc")
        for backend in ("auto", "jax")
    )
    assert first.identical(second)
