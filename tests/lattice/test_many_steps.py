import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses
from tests import oracles


def looked_up(s, params):
    steps, table = params
    return table[jnp.argmin(((steps - s.reshape(1, -1)) ** 2).sum(1))]


@pytest.mark.parametrize(
    ("steps", "delta"),
    [
        pytest.param(np.linspace(-1, 1, 101)[:, None], 0.13, id="line", marks=pytest.mark.exhaustive),
        pytest.param(np.linspace(-1, 2, 13)[:, None], 0.5, id="short line"),
        pytest.param(oracles.expert_steps(3), 0, id="three experts"),
        pytest.param(oracles.expert_steps(5), 0, id="five experts", marks=pytest.mark.exhaustive),
    ],
)
def test_a_round_agrees_with_a_linear_program(steps, delta):
    for table in np.random.default_rng(0).normal(size=(6, len(steps))):
        loss = losses.Custom(looked_up, (steps, table))
        solution = jd.solve(jd.DiscreteGame(loss=loss, delta=delta, rounds=1, steps=steps), region=0)
        best, start = (
            oracles.round_value(table, steps, delta, oracles.dual_vertices(np.inf, steps.shape[1])),
            0 * steps[0],
        )
        assert solution.value == pytest.approx(best, abs=1e-9)
        weights, chances = np.ravel(solution.weights(start.squeeze())), solution.probabilities(start.squeeze())
        assert (table + steps @ weights).max() - delta * abs(weights).sum() == pytest.approx(best, abs=1e-9)
        assert chances @ table == pytest.approx(best, abs=1e-9)


@pytest.mark.exhaustive
def test_steps_between_the_extremes_are_of_no_use_against_a_convex_loss():
    def value(delta, steps):
        return jd.value(jd.DiscreteGame(loss=losses.Hinge(), delta=delta, rounds=6, steps=steps))

    many, two = (jax.value_and_grad(value)(0.2, steps) for steps in (np.linspace(-1, 1, 9), [-1, 1]))
    np.testing.assert_allclose(many, two, atol=1e-12)


def test_a_drift_with_too_many_subsets_is_refused():
    with pytest.raises(ValueError, match="169,911 subsets"):
        jd.DiscreteGame(loss=oracles.regret, delta=0.01, rounds=3, steps=oracles.expert_steps(5))


@pytest.mark.exhaustive
def test_the_gradient_in_the_size_of_the_steps():
    def game(size):
        return jd.DiscreteGame(loss=jd.losses.Logistic(), delta=0.2, rounds=5, steps=size * np.array([-1, 0, 2]))

    slope = (jax.grad(jd.value)(game(1)).steps * game(1).steps).sum()
    assert slope == pytest.approx(oracles.central_difference(lambda size: jd.value(game(size)), 1), rel=1e-6)
