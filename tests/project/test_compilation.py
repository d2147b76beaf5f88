"""What a user changes from one call to the next must not compile again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd

TWO_SIDED = jd.Game(loss=jd.losses.PiecewiseConstant([-0.7, 1.1], [1.0, 0.0, 2.0]), delta=1)


def own(delta):
    return jd.Game(loss=lambda s: jnp.sin(3 * s) + 0.2 * s**2, delta=delta)


@pytest.mark.parametrize(
    ("call", "first", "second"),
    [
        pytest.param(lambda delta: jd.value(own(delta)), 1.0, 2.0, id="a new lambda"),
        pytest.param(lambda t: jd.solve(TWO_SIDED, times=[t]).weights(0.3, t), 0.5, 0.6, id="kept times"),
        pytest.param(
            lambda t: jd.solve(TWO_SIDED.discretize(100), times=[t]).weights(0.0, t), 50, 60, id="kept rounds"
        ),
        pytest.param(lambda rounds: jd.value(TWO_SIDED.discretize(rounds)), 100, 101, id="rounds"),
        pytest.param(lambda rounds: jax.grad(jd.value)(TWO_SIDED.discretize(rounds)), 100, 37, id="rounds, gradient"),
        pytest.param(lambda count: jd.sweep(TWO_SIDED, {"delta": np.linspace(0, 3, count)}), 200, 20, id="an axis"),
    ],
)
def test_nothing_compiles_again(call, first, second, compilations, on_cpu):
    call(first)
    compilations.clear()
    call(second)
    assert not compilations


def test_an_edited_loss_compiles_one_program(compilations):
    jd.value(own(1.0))
    compilations.clear()
    jd.value(jd.Game(loss=lambda s: jnp.cos(s) + abs(s - 0.3), delta=1))
    assert len(compilations) == 1
