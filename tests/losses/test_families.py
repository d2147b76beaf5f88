import equinox as eqx
import jax
import numpy as np
import pytest

from jaxdrift import losses

KNOTS = np.array([-2, -1.1, -0.3, 0.4, 1, 2.5])
POINTS = np.linspace(-8, 8, 1601)


def curves(loss, points):
    """The loss at the points, for parameters of every size, zero included."""
    random = np.random.default_rng(0)
    params = random.normal(size=(40, len(loss.params))) * 10.0 ** random.integers(-8, 9, (40, 1))
    params *= random.random(params.shape) < 0.6
    params[0] = 0

    def curve(params):
        return jax.vmap(lambda s: eqx.tree_at(lambda loss: loss.params, loss, params)(s))(points)

    return np.asarray(jax.jit(jax.vmap(curve))(params))


@pytest.mark.parametrize(
    "target",
    [
        losses.ZeroOne(0.13),
        losses.ZeroOne(-3.0),
        losses.Hinge(0.7),
        losses.PiecewiseConstant([-0.5, 0.2, 3], [1, -1, 2, 0]),
        losses.PiecewiseLinear([-1, 0, 0.7, 1], [2, 0, 1, 3]),
        pytest.param(losses.PiecewiseLinear([-1, 0, 1], [0, 2, 3]), marks=pytest.mark.exhaustive),
    ],
    ids=repr,
)
def test_a_majorant_is_convex_and_above_its_target(target):
    beside_jumps = np.add.outer([0.13, -3, -0.5, 0.2, 3], [-1e-12, 0, 1e-12]).ravel()
    points = np.concatenate([POINTS, beside_jumps])
    values = curves(losses.ConvexMajorant(target, KNOTS), points)
    rounding = 1e-10 * np.maximum(1, abs(values).max(1, keepdims=True))
    assert (values >= np.asarray(jax.vmap(lambda s: target(s))(points)) - rounding).all()
    assert (np.diff(values[:, : len(POINTS)], 2) >= -rounding).all()


def test_a_majorants_target_and_knots_get_no_gradient():
    gradient = jax.grad(lambda loss: loss(-0.5))(losses.ConvexMajorant(losses.ZeroOne(), KNOTS))
    assert gradient.target.threshold == 0
    assert not gradient.knots.any()
    assert gradient.params.any()


def test_a_monotone_loss_never_turns_back():
    values = curves(losses.Monotone(KNOTS, left=2, right=-1), POINTS)
    assert (np.diff(values) <= 1e-14).all()
    np.testing.assert_allclose(values[:, [0, -1]], np.broadcast_to([2, -1], (40, 2)))


def test_a_lipschitz_loss_keeps_its_constant_and_level():
    values = curves(losses.Lipschitz(KNOTS, constant=2, level=0.5), POINTS)
    assert 1.9 < abs(np.diff(values) / np.diff(POINTS)).max() <= 2 + 1e-10
    np.testing.assert_allclose(values[:, 800], 0.5)
