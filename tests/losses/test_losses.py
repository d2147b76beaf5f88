import equinox as eqx
import jax
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses


@pytest.mark.parametrize(
    ("loss", "points", "expected"),
    [
        (losses.ZeroOne(0.5, tie=0.25), [0, 0.5, 1], [1, 0.25, 0]),
        (losses.Interval(1, tie=0.5), [-2, -1, 0, 2], [1, 0.5, 0, 1]),
        (losses.PiecewiseConstant([-1, 1], [2, 0, 3]), [-2, 0, 1, 2], [2, 0, 0, 3]),
        (losses.PiecewiseLinear([0, 1, 2], [1, 0, 2]), [-1, 0.5, 3], [2, 0.5, 4]),
        (losses.Hinge(2), [0, 3], [2, 0]),
        (losses.Logistic(2), [0, 1], np.log1p(np.exp([0, -2]))),
        (losses.Pinball(0.25), [-4, 4], [3, 1]),
        (losses.Absolute(), [-2], [2]),
        (losses.Exponential([1, -1]), [[2, 1]], [np.e]),
        (losses.Square(), [[3, 4]], [25]),
        (losses.ClippedSquare(2), [[1, 0], [3, 4]], [1, 2]),
        (losses.Ball(5), [[3, 4], [4, 4]], [0, 1]),
        (losses.Box(1), [[1, -1], [0, 1.1]], [0, 1]),
        (losses.HalfSpace([1, 1], 1), [[0, 0], [1, 1]], [1, 0]),
        (losses.Plurality(np.eye(2)), [[2, 1], [1, 1]], [0, 1]),
        (losses.Custom(lambda s, params: params["a"] * s, {"a": 2}), [3], [6]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values(loss, points, expected):
    np.testing.assert_allclose(jax.jit(jax.vmap(lambda s: loss(s)))(np.array(points, float)), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.Interval(-1), "half_width"),
        (lambda: losses.PiecewiseConstant([1, 0], [0, 1, 2]), "edges must increase"),
        (lambda: losses.PiecewiseConstant([0], [1]), "one more entry"),
        (lambda: losses.Pinball(2), "quantile"),
        (lambda: losses.HalfSpace([0, 0], 1), "normal"),
        (lambda: losses.ConvexMajorant(losses.Square(), [0, 1, 2]), "target must be"),
        (lambda: losses.Lipschitz([0, 1], constant=-1), "constant"),
        (lambda: losses.Monotone([0, 1, 2], params=[1]), "params needs 2"),
    ],
)
def test_bad_parameters_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_modules_arrays_are_its_params():
    mlp = eqx.nn.MLP("scalar", "scalar", 4, 1, key=jax.random.key(0))
    loss = jd.Game(loss=mlp, delta=1).loss
    assert loss(0.3) == pytest.approx(float(mlp(np.array(0.3))))
    assert eqx.tree_equal(loss.params, eqx.filter(mlp, eqx.is_inexact_array))


@pytest.mark.parametrize("loss", [losses.Interval(0.3), lambda s: abs(s) > 0.3], ids=["built in", "function"])
def test_a_lattice_point_within_rounding_of_a_jump_is_on_it(loss):
    assert 3 * 0.1 > 0.3
    assert jd.value(jd.DiscreteGame(loss=loss, delta=0, rounds=3, steps=[-0.1, 0.1])) == 0
