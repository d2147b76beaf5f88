"""A user's norm, against the built-in that it imitates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses, norms
from jaxdrift.solvers import HighOrder


class Rightward(norms.Norm):
    speed: jax.Array

    def __call__(self, w):
        return self.speed * jnp.maximum(w[0], 0)


def euclidean(w, scale):
    return scale * jnp.sqrt(w @ w)


@pytest.mark.exhaustive
def test_a_one_sided_norm_gets_no_closed_form():
    own, built_in = (
        jd.Game(loss=losses.Interval(1, 0.5), delta=1, norm=n) for n in (Rightward(1), norms.Polytope([0, 1]))
    )
    assert jd.value(own) == pytest.approx(float(jd.value(built_in)), abs=1e-12)
    assert jd.value(own.discretize(2500)) == pytest.approx(0.2171131386, abs=1e-10)


def test_a_subclass_of_a_polytope_is_its_own_function():
    class Doubled(norms.Polytope):
        def __call__(self, w):
            return 2 * super().__call__(w)

    game = jd.Game(loss=losses.Exponential(1), delta=0.5, norm=Doubled([-1, 1]))
    assert jd.value(game) == pytest.approx(np.exp(0.5 - 1))


@pytest.mark.exhaustive
def test_the_gradient_is_finite_where_the_weights_vanish():
    def game(norm):
        return jd.Game(loss=losses.Ball(0.9), delta=1, steps=jd.steps.triangle(), norm=norm).discretize(30)

    own, built_in = (jax.grad(jd.value)(game(norm)) for norm in (norms.Custom(euclidean, 1.0), 2))
    assert own.delta == pytest.approx(float(built_in.delta), rel=1e-10)
    assert own.norm.params == pytest.approx(float(built_in.delta) / 30, rel=1e-10)


@pytest.mark.exhaustive
def test_a_norm_that_can_be_negative_in_the_plane():
    vertices = np.array([[0.2, 0.1], [1, 0.1], [0.5, 1]])
    own, built_in = (
        jd.value(jd.Game(loss=losses.ClippedSquare(), delta=1, diffusion=np.eye(2), norm=norm), HighOrder(81))
        for norm in (norms.Custom(lambda w, vertices: (vertices @ w).max(), vertices), norms.Polytope(vertices))
    )
    assert own == pytest.approx(float(built_in), abs=2e-4)


@pytest.mark.parametrize(
    ("fn", "fault"),
    [
        (lambda w, _: w @ w, "scale"),
        (lambda w, _: jnp.sqrt(abs(w)).sum() ** 2, "convex"),
        (lambda w, _: jnp.sqrt(w[0] * w[1]), "finite"),
        (lambda w, _: abs(w), "scalar"),
        (lambda w, _: abs(w[2]), "one point"),
    ],
)
def test_a_function_that_is_no_norm_is_refused(fn, fault):
    with pytest.raises(ValueError, match=fault):
        jd.Game(loss=losses.Square(), delta=1, diffusion=np.eye(2), norm=norms.Custom(fn))


def test_a_norm_is_swept_and_a_bad_one_fails_alone(tmp_path):
    call = jd.Game(loss=losses.ZeroOne(), delta=1, norm=Rightward(1)), {"norm.speed": [0.5, -1]}
    result = jd.sweep(*call, output=tmp_path / "speeds.nc")
    assert result["status"].values.tolist() == [jd.Status.OK, jd.Status.BAD_INPUT]
    assert result["value"][0] == pytest.approx(0.30853754)
    assert jd.sweep(*call, output=tmp_path / "speeds.nc").equals(result)


def test_the_hamiltonian():
    diffusion, gradient, hessian = np.array([[2, 0.5], [0.5, 1]]), np.array([-3.0, 4]), np.array([[1.0, 2], [2, -5]])
    game = jd.Game(loss=losses.Square(), delta=0.7, diffusion=diffusion, norm=Rightward(2))
    assert jax.jit(jd.Game.hamiltonian)(game, 0.3, gradient, hessian) == pytest.approx(
        (diffusion * hessian).sum() / 2 - 0.7 * 6
    )
    with pytest.raises(ValueError, match="one point"):
        game.hamiltonian(0, gradient, gradient)
