"""A user's loss, against the built-in that it imitates."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift.solvers import ClosedForm, HighOrder
from tests import oracles

PLANE = {"delta": 1, "diffusion": np.eye(2) / 2}


class Outside(losses.Loss):
    half_width: jax.Array

    def __call__(self, s):
        return jnp.where(abs(s) > self.half_width, 1.0, 0.0)

    def breakpoints(self):
        return [-self.half_width, self.half_width]


class Disc(losses.Loss):
    radius: jax.Array

    def __call__(self, s):
        return s @ s > self.radius**2


class Shifted(losses.ZeroOne):
    def __call__(self, s):
        return 2 * super().__call__(s - 0.01)


def circle(s, radius):
    return jnp.sum(s * s) - radius**2


@pytest.mark.exhaustive
def test_a_subclass_has_the_value_and_the_gradient_of_the_built_in():
    value, gradient = jax.value_and_grad(jd.value)(jd.Game(loss=Outside(1), delta=1))
    assert value == pytest.approx(oracles.interval(1, 1), abs=1e-6)
    assert gradient.loss.half_width == pytest.approx(-0.24331722, abs=1e-5)


@pytest.mark.exhaustive
def test_a_subclass_plays_and_has_a_density():
    game = jd.Game(loss=Outside(1), delta=1).discretize(100)
    assert jd.density(game).expect(game.loss) == pytest.approx(0.0683816, abs=1e-7)
    assert jd.play(game, sheep=20_000, key=jax.random.key(0)).loss == pytest.approx(0.0683816, abs=2e-3)


@pytest.mark.exhaustive
def test_a_subclass_that_changes_the_function_loses_every_shortcut():
    game = jd.Game(loss=Shifted(), delta=1)
    assert jd.value(game) == pytest.approx(2 * oracles.ndtr(0.01 - 1), abs=1e-6)
    with pytest.raises(ValueError, match="no formula"):
        jd.value(game, ClosedForm())
    with pytest.raises(ValueError, match="piecewise"):
        losses.ConvexMajorant(Shifted(), [-1, 0, 1])
    # The breakpoint that it inherits is a fraction of a cell from the jump.
    with pytest.raises(ValueError, match="does not declare"):
        jax.jvp(jd.value, (game,), (game,))


@pytest.mark.exhaustive
def test_a_disc_with_no_level_owns_up():
    game = jd.Game(loss=Disc(1), **PLANE)
    solution = jd.solve(game, region=0)
    assert abs(solution.value - 0.0539) <= 2e-3
    assert abs(solution.value - jd.value(jd.Game(loss=losses.Ball(1), **PLANE))) <= solution.error_estimate
    with pytest.raises(ValueError, match="Region"):
        jax.grad(jd.value)(game, HighOrder(33))


@pytest.mark.exhaustive
def test_a_region_is_as_accurate_as_a_ball_whatever_its_level():
    def steep(s, radius):
        return (s @ s) ** 5 - radius**10

    value, gradient = jax.value_and_grad(jd.value)(jd.Game(loss=losses.Region(steep, 1.0), **PLANE))
    exact, slope = jax.value_and_grad(jd.value)(jd.Game(loss=losses.Ball(1), **PLANE))
    assert value == pytest.approx(float(exact), abs=1e-5)
    assert gradient.loss.params == pytest.approx(float(slope.loss.radius), abs=1e-4)


@pytest.mark.exhaustive
def test_a_region_on_a_line_and_on_its_lattice():
    game = jd.Game(loss=losses.Region(circle, 1), delta=1)
    assert jd.value(game) == pytest.approx(oracles.interval(1, 1), abs=1e-6)
    assert jd.value(game.discretize(100)) == pytest.approx(0.0683816, abs=1e-7)


@pytest.mark.exhaustive
def test_jumps_at_one_place_keep_their_own_gradients_in_a_sum():
    def value(numbers):
        scale, first, second = numbers
        loss = scale * losses.ZeroOne(first) + (losses.ZeroOne(second) + losses.Hinge(0.3)) / 2 - 1
        return jd.value(jd.Game(loss=loss, delta=1))

    # Every term falls, so the drift is constant and the value is the sum of theirs.
    chance, density = oracles.ndtr(-0.8), np.exp(-0.32) / np.sqrt(2 * np.pi)
    hinge = oracles.gaussian_mean(lambda s: max(0.3 - s, 0), 1, [0.3])
    found, gradient = jax.value_and_grad(value)(np.array([3, 0.2, 0.2]))
    assert found == pytest.approx(3.5 * chance + hinge / 2 - 1, abs=1e-6)
    np.testing.assert_allclose(gradient, [chance, 3 * density, density / 2], atol=1e-5)


def test_a_negative_multiple_reverses_the_drift():
    assert jd.value(jd.Game(loss=1 - np.float64(2) * losses.ZeroOne(), delta=1)) == pytest.approx(
        1 - 2 * oracles.ndtr(1)
    )


def test_sums_and_subclasses_are_saved(tmp_path):
    jd.save(2 * Outside(1.5) + losses.Hinge() - 1, tmp_path / "loss.json")
    loaded = jd.load(tmp_path / "loss.json", like=Outside(0) + losses.Hinge())
    assert [loaded(s) for s in (-2, 1.4)] == [4, -1]
    with pytest.raises(ValueError, match="Outside"):
        jd.load(tmp_path / "loss.json")


def test_fields_become_arrays_and_are_checked():
    class Network(losses.Loss):
        layers: eqx.nn.MLP

        def __call__(self, s):
            return self.layers(s)

    class Power(losses.Loss):
        degree: int

        def __call__(self, s):
            return s**self.degree

    network = Network(eqx.nn.MLP("scalar", "scalar", 2, 1, key=jax.random.key(0)))
    assert all(map(eqx.is_inexact_array, jax.tree.leaves((network, Outside(1)))))
    assert jax.jit(lambda loss: loss(jnp.ones(())))(network) == pytest.approx(float(network(jnp.ones(()))))
    with pytest.raises(ValueError, match="static=True"):
        Power(2)
    with pytest.raises(ValueError, match="half_width must be finite"):
        Outside(np.nan)
    with pytest.raises(ValueError, match="different dimensions"):
        losses.Hinge() + losses.Exponential([1, 1])
