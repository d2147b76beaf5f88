import jax
import numpy as np
import pytest
from scipy.special import ndtr

import jaxdrift as jd
from jaxdrift import losses, solvers
from tests import oracles

COARSE = solvers.HighOrder(897)


def between(loss, least, delta=1):
    return jd.Game(loss=loss, delta=delta, diffusion=[[[least]], [[1]]])


@pytest.mark.parametrize(
    ("loss", "least", "delta", "expected", "tolerance"),
    [
        (losses.ZeroOne(), 0, 1, 0.31731051, 2e-4),
        (losses.ZeroOne(), 0.25, 1, 0.21154034, 1e-5),
        pytest.param(losses.Interval(1), 0, 1, 0.1808117, 2e-4, marks=pytest.mark.exhaustive),
        pytest.param(losses.Interval(1), 0.25, 1, 0.120550, 1e-5, marks=pytest.mark.exhaustive),
        pytest.param(losses.ClippedSquare(1), 0.25, 0.7, 0.3516906, 1e-5, marks=pytest.mark.exhaustive),
    ],
)
def test_known_values_on_a_line(loss, least, delta, expected, tolerance):
    solution = jd.solve(between(loss, least, delta), region=0)
    assert abs(solution.value - expected) < min(tolerance, solution.error_estimate + 3e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("experts", "limit", "tolerance"),
    [
        (2, 1 / (2 * np.pi), 1e-4),
        (3, 8 / (9 * np.pi), 1e-3),
        (4, np.pi / 8, 3e-3),
    ],
)
def test_the_regret_of_experts_is_the_published_one(experts, limit, tolerance):
    game = jd.Game(loss=oracles.regret, delta=0, steps=oracles.expert_steps(experts))
    assert jd.value(game) == pytest.approx(limit**0.5, abs=tolerance)


@pytest.mark.exhaustive
def test_weights_and_the_adversarys_choice():
    solution = jd.solve(between(losses.ZeroOne(), 0.25), COARSE, times=[0.5])
    assert solution.weights(0.0) == pytest.approx(4 / 3 * np.exp(-0.5) / np.sqrt(2 * np.pi), abs=1e-3)
    # A sheep that is losing is kept still, and one that is winning is shaken.
    np.testing.assert_allclose(solution.diffusion(np.array([-1, 0.0]), 0.5), [[[0.25]], [[1]]])


@pytest.mark.exhaustive
def test_gradients_match_the_closed_form():
    def exact(delta, least):
        return 2 * ndtr(-delta) / (1 + least**0.5)

    gradient = jax.grad(jd.value)(between(losses.ZeroOne(), 0.25), COARSE)
    assert gradient.delta == pytest.approx(oracles.central_difference(lambda x: exact(x, 0.25), 1), abs=2e-3)
    assert gradient.loss.threshold == pytest.approx(-float(gradient.delta), abs=2e-3)
    assert gradient.diffusion[0, 0, 0] == pytest.approx(
        oracles.central_difference(lambda x: exact(1, x), 0.25), abs=2e-3
    )


@pytest.mark.exhaustive
def test_singular_matrices_in_any_three_directions():
    directions = np.array([[np.cos(angle), np.sin(angle)] for angle in (0.3, 1.1, 2.5)]) * [[1], [0.8], [1.3]]
    rate = np.array([0.5, 0.4])
    game = jd.Game(loss=losses.Exponential(rate), delta=0, diffusion=directions[:, None] * directions[..., None])
    assert jd.value(game) == pytest.approx(np.exp(((directions @ rate) ** 2).max() / 2), abs=1e-3)


@pytest.mark.parametrize(
    "noise",
    [{"diffusion": [[[0.25]], [[1]]]}, pytest.param({"steps": [-1, -0.5, 0.5, 1]}, marks=pytest.mark.exhaustive)],
)
def test_discretize_tends_to_the_game(noise):
    game = jd.Game(loss=losses.ZeroOne(tie=0.5), delta=1, **noise)
    coarse, fine = (abs(jd.value(game.discretize(rounds)) - 0.21154034) for rounds in (100, 1600))
    assert fine < coarse / 2.5
    assert fine < 0.01


def test_the_hamiltonian_takes_the_best_variance():
    game = jd.Game(loss=losses.ZeroOne(), delta=jd.Schedule([0.5], [1, 2]), steps=[-1, 0, 2])
    assert game.hamiltonian(0.2, -3, 5) == pytest.approx(2 * 5 / 2 - 3)
    assert game.hamiltonian(0.7, -3, -5) == pytest.approx(-6)


def test_steps_that_do_not_sum_to_zero():
    assert jd.value(jd.Game(loss=losses.Square(), delta=0, steps=[-1, 3])) == pytest.approx(3)
    game = jd.Game(loss=losses.Exponential([1, 0]), delta=0, steps=[[2, 0], [0, 1], [-1, -1]])
    assert jd.value(game) == pytest.approx(np.exp((4 * 0.2 + 0.4) / 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.Game(loss=losses.ZeroOne(), delta=0, steps=[0, 1, 2]), "surround the origin"),
        (lambda: jd.Game(loss=losses.Box(1), delta=0, steps=[[0, 0], [1, 0], [0, 1], [1, 1]]), "surround the origin"),
        (lambda: jd.Game(loss=losses.Box(1), delta=0, diffusion=[[[1, 0], [0, 0]]] * 2), "positive definite sum"),
        (lambda: between(losses.ZeroOne(), -0.1), "no negative eigenvalue"),
        (lambda: jd.Game(loss=losses.Ball(1), delta=0, diffusion=[0.25, 1]), "list of them"),
        (
            lambda: jd.Game(loss=losses.Box(1), delta=0, diffusion=[np.eye(2), 2 * np.eye(2)]).discretize(9),
            "only in d=1",
        ),
        (lambda: jd.density(between(losses.ZeroOne(), 0)), "picks the variance"),
        (lambda: jd.value(between(losses.ZeroOne(), 0), solvers.ImplicitUpwind()), "pick the variance"),
        (lambda: jd.value(between(losses.ZeroOne(), 0), solvers.ClosedForm()), "no formula"),
    ],
)
def test_what_cannot_be_solved_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.exhaustive
def test_directions_that_fit_no_grid_are_refused():
    directions = np.array([[np.cos(angle), np.sin(angle)] for angle in (0.3, 1.1, 1.7, 2.5)])
    game = jd.Game(loss=losses.Box(1), delta=0, diffusion=directions[:, None] * directions[..., None])
    with pytest.raises(ValueError, match="no common grid"):
        jd.value(game, solvers.ExplicitUpwind(17))


@pytest.mark.exhaustive
def test_a_sweep_over_delta_and_the_rounds():
    game = jd.Game(loss=losses.ZeroOne(), delta=1, steps=[-1, 0, 1])
    result = jd.sweep(game, {"delta": [0.5, 1], "rounds": [400, np.inf]}, solver=solvers.HighOrder(897))
    assert result["value"].sel(delta=1, rounds=400) == pytest.approx(0.2481, abs=0.02)
    np.testing.assert_allclose(result["value"].sel(rounds=np.inf), 2 * ndtr([-0.5, -1]), atol=6e-3)
