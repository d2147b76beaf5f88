"""A first or second derivative is right, or it is NaN."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import ncx2
from scipy.stats import norm as normal

import jaxdrift as jd
from jaxdrift import losses, solvers
from jaxdrift._numerics import functions
from tests.solving.games import game, of_lead


@pytest.mark.parametrize(
    ("function", "jumps", "kinks"),
    [
        (lambda s: jnp.where(jnp.maximum(s, 0.3) == 0.3, 0.2, 1.5), True, True),
        (lambda s: jnp.sort(jnp.stack([s, -s]))[0], False, True),
        (lambda s: jnp.nextafter(s, 2.0), True, True),
        (lambda s: jnp.tanh(s) ** 2, False, False),
    ],
)
def test_an_operation_is_smooth_only_if_it_is_known_to_be(function, jumps, kinks):
    traced = functions.Function.of(function, s=np.ones(()))
    assert ("s" in traced.jumps, "s" in traced.kinks) == (jumps, kinks)


def test_a_barrier_has_a_first_derivative_and_no_second():
    def touches(gap):
        return jd.value(game(losses.ZeroOne(-gap), delta=1, stopping="adversary"))

    exact = jax.grad(lambda gap: jax.scipy.special.ndtr(-gap - 1) + jnp.exp(-2 * gap) * jax.scipy.special.ndtr(1 - gap))
    assert jax.grad(touches)(0.5) == pytest.approx(float(exact(0.5)), rel=2e-3)
    assert np.isnan(jax.jacfwd(jax.grad(touches))(0.5))


def test_a_distant_barrier_has_its_derivative_wherever_it_falls_in_a_cell():
    def touches(gap):
        return jd.value(game(losses.ZeroOne(-gap), delta=0.0, stopping="adversary"))

    gaps = np.linspace(2.35, 2.365, 11)
    np.testing.assert_allclose(jax.vmap(jax.grad(touches))(gaps), -2 * normal.pdf(gaps), rtol=0.01)


def second_derivative(function, x):
    return jax.jit(lambda x: jax.jvp(lambda x: jax.jvp(function, (x,), (1.0,))[1], (x,), (1.0,))[1])(x)


def test_a_loss_of_ones_own_has_its_second_derivative_in_the_start_and_the_noise():
    # Along this path the value is x·φ(1) − x·Φ(−1) + x², from the kink and from the square.
    def value(x):
        return jd.value(game(lambda s: jnp.maximum(s, 0) + s * s / 2, start=-x, diffusion=x * x))

    assert second_derivative(value, 0.7) == pytest.approx(2, rel=1e-4)


@pytest.mark.exhaustive
def test_a_declared_jump_has_its_second_derivative():
    class Gap(losses.Loss):
        level: jax.Array

        def __call__(self, s):
            return jnp.where(s > self.level, s, 0)

        def breakpoints(self):
            return [self.level]

    found = second_derivative(lambda level: jd.value(game(Gap(level))), 0.6)
    assert found == pytest.approx((0.6**2 - 1) * normal.pdf(0.6), rel=1e-3)


@pytest.mark.exhaustive
def test_lognormal_noise_has_its_second_derivative_in_the_start():
    def value(start):
        return jd.value(game(lambda s: s * s, start=start, diffusion=lambda s, t: (0.4 * s) ** 2))

    assert second_derivative(value, 1.0) == pytest.approx(2 * math.exp(0.16), rel=1e-3)


def test_a_plane_that_is_flat_in_places_has_a_hessian():
    def value(delta):
        return jd.value(game(losses.Box(1), delta=delta, diffusion=np.eye(2), start=[0.3, 0.1]), solvers.HighOrder(33))

    expected = (value(0.51) - 2 * value(0.5) + value(0.49)) / 0.01**2
    assert jax.jit(jax.hessian(value))(0.5) == pytest.approx(float(expected), rel=0.01)


def test_square_root_noise_has_its_derivative_in_the_start():
    def truth(start):
        scale = 0.6 * -math.expm1(-0.7) / 2.8
        return quad(lambda s: ncx2.cdf(s / scale, 0.56 / 0.6, start * math.exp(-0.7) / scale), 0, 0.3)[0]

    def value(start):
        terms = {"drift": lambda s, t: 0.7 * (0.2 - s), "diffusion": lambda s, t: 0.6 * jnp.maximum(s, 0)}
        return jd.value(game(losses.Hinge(0.3), start=start, **terms))

    assert jax.grad(value)(0.3) == pytest.approx((truth(0.301) - truth(0.299)) / 0.002, rel=1e-3)


def test_a_derivative_that_changes_too_fast_in_time_is_nan():
    def value(amplitude, frequency):
        return jd.value(game(running_cost=lambda s, t: 1 + amplitude * jnp.cos(frequency * t)))

    slope = jax.jit(jax.grad(value))
    assert slope(0.0, 20.0) == pytest.approx(math.sin(20) / 20, rel=1e-3)
    assert np.isnan(slope(0.0, 2 * math.pi * 365))


def test_the_derivative_in_the_time_of_a_kink_is_right():
    slope = jax.grad(lambda b: jd.value(game(running_cost=lambda s, t: jnp.maximum(t - b, 0))))
    assert slope(0.813) == pytest.approx(-0.187, rel=1e-3)


@pytest.mark.parametrize(
    "value",
    [
        lambda margin: jd.value(of_lead(lambda lead: jnp.maximum(lead - margin, 0)), solvers.HighOrder(17)),
        lambda b: jd.value(game(running_cost=lambda s, t: jnp.maximum(t - b, 0)), solvers.HighOrder(33)),
        lambda top: jd.value(game(losses.PiecewiseConstant([-1, 1], [1, 0, top]), delta=1), solvers.ExplicitUpwind(33)),
        lambda when: jd.value(game(losses.Interval(1), delta=jd.Schedule([when], [1, 0])), solvers.HighOrder(33)),
        lambda low: jd.value(game(losses.Interval(1), diffusion=[[[low]], [[1]]]), solvers.HighOrder(129)),
    ],
)
def test_a_second_derivative_that_samples_would_miss_is_nan(value):
    first, second = jax.jit(lambda x: jax.jvp(lambda x: jax.jvp(value, (x,), (1.0,))[1], (x,), (1.0,)))(0.51)
    assert np.isfinite(first)
    assert np.isnan(second)
