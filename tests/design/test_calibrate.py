import jax
import numpy as np
import pytest

import jaxdrift as jd
from tests import oracles

GAME = jd.Game(loss=jd.losses.Interval(1), delta=1)


def half_width(delta, target=0.05):
    return jd.calibrate(jd.Game(loss=GAME.loss, delta=delta), "loss.half_width", target=target, bracket=(0.1, 3))


def test_the_interval_that_has_a_value_of_five_percent():
    assert half_width(1.0) == pytest.approx(1.214331, abs=1e-6)
    assert jax.grad(half_width)(1.0) == pytest.approx(-0.626218, abs=1e-6)
    assert jd.calibrate(GAME, "delta", target=0.05, bracket=(3, 0)) == pytest.approx(1.376002, abs=1e-6)


def test_second_derivatives():
    assert jax.hessian(half_width)(1.0) == pytest.approx(
        oracles.central_difference(jax.grad(half_width), 1.0), rel=1e-6
    )


def test_a_batch_with_a_target_out_of_reach():
    roots = jax.jit(jax.vmap(half_width, (None, 0)))
    targets = np.array([0.05, 0.2, 2])
    np.testing.assert_allclose(oracles.interval(1, np.asarray(roots(1.0, targets))), [0.05, 0.2, np.nan])
    assert np.isfinite(jax.grad(lambda delta: jax.numpy.nanmean(roots(delta, targets)))(1.0))


def test_rounds_leave_delta_unscaled():
    delta = jd.calibrate(GAME, "delta", target=0.05, bracket=(0, 3), rounds=99)
    assert oracles.line_recursion(lambda s: 1.0 * (abs(s) > 1), float(delta), 99) == pytest.approx(0.05, abs=1e-13)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": 0.5}, r"0.3173105 at delta = 0.*0.002454031 at delta = 3"),
        ({"bracket": (-1, 3)}, "delta must be at least 0"),
        ({"bracket": (1, 2, 3)}, "two numbers"),
        ({"path": "loss.halfwidth"}, "did you mean 'half_width'"),
        ({"path": "loss.half_width", "rounds": 100}, "jumps over the target"),
    ],
)
def test_a_failure_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.calibrate(GAME, **{"path": "delta", "target": 0.05, "bracket": (0, 3)} | arguments)
