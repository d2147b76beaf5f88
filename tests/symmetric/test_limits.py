"""The limits of many classes and experts, against closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxdrift as jd
from jaxdrift import games, solvers

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def plurality(scores, delta, theta=1.0):
    leads = (scores[0] - np.asarray(scores[1:]) + delta * theta) * np.sqrt(len(scores) / theta)
    return 1 - integrate.quad(lambda z: stats.norm.pdf(z) * stats.norm.cdf(z + leads).prod(), -9, 9, epsabs=1e-13)[0]


@pytest.mark.parametrize(
    ("game", "truth", "tolerance"),
    [
        (games.experts(3), np.sqrt(8 / 9 / np.pi), 1e-6),
        exhaustive(games.experts(4), np.sqrt(np.pi / 8), 1e-5),
        exhaustive(games.experts(3, stopping=49), np.sqrt(2) / 3 / 7, 2e-6),
        # The mean score plus the lead of the best of two, which is the best score again.
        exhaustive(games.experts(2, loss=lambda s: s.mean() + abs(s[0] - s[1]) / 2), np.sqrt(1 / 2 / np.pi), 1e-6),
        exhaustive(games.multiclass(2, delta=0.5, norm=2), stats.norm.cdf(-0.5), 1e-6),
        exhaustive(games.multiclass(4, delta=0.5), plurality([0] * 4, 0.5), 1e-5),
        exhaustive(
            games.multiclass(3, delta=0.5, loss=lambda s: jnp.where(s[0] <= s[1:].max() + 0.31, 1.0, 0)),
            plurality([-0.31, 0, 0], 0.5),
            2e-3,
        ),
    ],
)
def test_the_grids_meet_closed_forms_within_their_estimates(game, truth, tolerance):
    solution = jd.solve(game, solvers.HighOrder(), region=0)
    print(f"error {solution.value - truth:.1e}, estimate {solution.error_estimate:.1e}")
    assert abs(solution.value - truth) <= min(tolerance, solution.error_estimate)


def test_the_plurality_has_a_formula_with_weights():
    scores = np.random.default_rng(0).normal(size=1000) / 30
    solution = jd.solve(games.multiclass(1000, delta=0.1), times="all")
    assert solution.potential(scores, 0.4) == pytest.approx(plurality(scores, 0.1, 0.6), abs=1e-10)
    nudge = 1e-5 * np.eye(1000)[0]
    slope = (plurality(scores + nudge, 0.1) - plurality(scores - nudge, 0.1)) / 2e-5
    assert solution.weights(scores)[0] == pytest.approx(-slope, rel=1e-6)


@pytest.mark.exhaustive
def test_the_grids_answer_anywhere_in_the_region():
    scores = np.array([0.3, -0.41, 0.17])
    solution = jd.solve(games.multiclass(3, delta=0.5), solvers.HighOrder(65), times=[0.5], region=1)
    assert solution.potential(scores, 0.5) == pytest.approx(plurality(scores, 0.5, 0.5), abs=1e-4)
    with pytest.raises(ValueError, match="outside the region"):
        solution.potential([2, 0, 0], 0.5)

    # Two experts: the leader is followed with the chance that he stays ahead.
    solution = jd.solve(games.experts(2), times="all")
    np.testing.assert_allclose(
        solution.weights([0.2, 0.7], 0.3), -stats.norm.cdf(np.array([-0.5, 0.5]) / 0.7**0.5), atol=2e-3
    )
    np.testing.assert_allclose(solution.diffusion([0.2, 0.7], 0.3), [[0.25, -0.25], [-0.25, 0.25]])
    bend = jax.hessian(solution.potential)(np.array([0.2, 0.7]), 0.3)[0, 0]
    assert bend == pytest.approx(stats.norm.pdf(0.5, scale=0.7**0.5), rel=2e-3)


@pytest.mark.exhaustive
def test_tune_refines_the_sorted_grids():
    game = games.experts(3)
    assert jd.value(game, jd.tune(game, solvers.HighOrder(13), atol=2e-5)) == pytest.approx(
        np.sqrt(8 / 9 / np.pi), abs=2e-5
    )


@pytest.mark.exhaustive
def test_a_jump_in_the_loss_of_experts_is_within_the_estimate_and_has_no_false_gradient():
    def game(gap):
        return games.experts(2, loss=jd.losses.Custom(lambda s, c: s.mean() + jnp.where(jnp.ptp(s) > c, 1.0, 0.0), gap))

    # The adversary stops the gap as soon as it reaches c, so the value is the chance that it ever does.
    solution, odd = jd.solve(game(1.03)), 2 * np.arange(20) + 1
    truth = 1 - 4 / np.pi * ((-1.0) ** (odd // 2) / odd * np.exp(-((np.pi * odd / 1.03) ** 2) / 8)).sum()
    assert abs(solution.value - truth) <= solution.error_estimate < 0.1
    assert jnp.isnan(jax.jit(jax.grad(lambda gap: jd.value(game(gap))))(1.03))


@pytest.mark.exhaustive
def test_a_soft_maximum_is_not_taken_for_a_jump():
    def solved(temperature):
        loss = jd.losses.Custom(lambda s, scale: scale * jax.nn.logsumexp(s / scale), temperature)
        return (solution := jd.solve(games.experts(2, loss=loss))).value, solution.error_estimate

    # The loss is convex in the gap, which so ends as a standard normal.
    def truth(scale):
        return stats.norm.expect(lambda gap: scale * np.logaddexp(gap / 2 / scale, -gap / 2 / scale))

    (value, estimate), slope = jax.jit(jax.value_and_grad(solved, has_aux=True))(0.7)
    assert abs(value - truth(0.7)) <= estimate < 1e-4
    assert slope == pytest.approx((truth(0.701) - truth(0.699)) / 0.002, abs=1e-4)
