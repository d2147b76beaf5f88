"""Rounding far from the origin and after many rounds, oversized input, and JAX's own switches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses, solvers
from jaxdrift.games import multiclass

FAR = 1e6


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("loss", [losses.ZeroOne(FAR, tie=1), lambda s: s <= FAR])
def test_whole_steps_far_away(loss):
    game = jd.DiscreteGame(loss=loss, delta=0.2, rounds=21, start=FAR)
    assert jd.value(game) == pytest.approx(0.174378, abs=1e-6)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    "loss_at", [lambda c: losses.PiecewiseLinear(c + np.array([-1, 0, 2]), [1, 0, 3]), lambda c: losses.Hinge(c + 1)]
)
def test_moving_a_game_changes_nothing(loss_at):
    here, there = (jd.value(jd.Game(loss=loss_at(centre), delta=1, start=centre)) for centre in (0, FAR))
    assert here == there


@pytest.mark.exhaustive
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("rounds", [None, 50])
def test_a_loss_that_cannot_be_moved_is_refused(rounds):
    game = jd.Game(loss=losses.Interval(FAR), delta=1, start=FAR, norm=jd.norms.Polytope([-1, 1]))
    with pytest.raises(ValueError, match="float64"):
        jd.value(game if rounds is None else game.discretize(rounds))


@pytest.mark.usefixtures("float32")
def test_many_rounds_in_float32_warn():
    with pytest.warns(RuntimeWarning, match="float64"):
        jd.value(jd.Game(loss=losses.Square(), delta=0).discretize(10_001))


@pytest.mark.parametrize(
    "call",
    [
        lambda game: jd.steps.regular(100_000),
        lambda game: jd.value(game.discretize(10**11)),
        lambda game: jd.value(game.discretize(10**9)),
        lambda game: jd.value(game, solvers.HighOrder(10**6)),
        lambda game: jd.value(game, solvers.ImplicitUpwind(time_steps=10**9)),
        lambda game: jd.solve(game.discretize(10), times=range(10**10)),
        lambda game: jd.sweep(game, {"rounds": range(1, 10**10)}),
    ],
)
def test_oversized_input_is_refused_before_anything_compiles(call, compilations):
    with pytest.raises(ValueError, match="limit"):
        call(jd.Game(loss=losses.Interval(1), delta=1))
    assert not compilations


@pytest.mark.exhaustive
def test_jaxs_own_switches():
    def value(delta):
        return jd.value(jd.Game(loss=lambda s: jnp.cos(delta * s), delta=delta).discretize(7))

    game = jd.Game(loss=losses.Interval(1), delta=1)
    with jax.debug_nans(True), jax.checking_leaks():
        assert jax.grad(value)(1.0) == pytest.approx(float(value(1.00001) - value(0.99999)) / 2e-5, rel=1e-6)
        assert jd.calibrate(game, "delta", target=0.090417774, bracket=(0, 3)) == pytest.approx(1, abs=1e-7)
        assert jd.design(lambda x: 1 + (x - 2) ** 2, 0.0).objective == pytest.approx(1)


def test_a_game_with_far_too_many_states_is_refused_without_counting_them():
    with pytest.raises(ValueError, match="far over the limit"):
        jd.value(multiclass(1000, delta=0.1, rounds=10**6))
