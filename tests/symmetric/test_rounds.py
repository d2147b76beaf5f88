"""Many classes and experts with rounds, against recursions that know nothing of their symmetry."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxdrift as jd
from jaxdrift import games
from tests.oracles import central_difference

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def plain_classes(classes, rounds, delta, norm, loss):
    @functools.cache
    def potential(*scores):
        if sum(scores) == rounds:
            return float(loss(np.array(scores, float)))
        after = np.array([potential(*(scores + vote)) for vote in np.eye(classes, dtype=int)])
        return after.mean() - delta * (
            after.mean() - after[0] if norm == "edge" else after.std() * (classes - 1) ** 0.5
        )

    return potential


def plain_experts(count, rounds, loss, stopping=0.0):
    gains = np.array(list(itertools.product((0, 1), repeat=count)))

    @functools.cache
    def potential(played, *scores):
        final = float(loss(np.array(scores, float)))
        if played == rounds:
            return final
        after = np.array([potential(played + 1, *(scores + gain)) for gain in gains]) - gains[:, 0]
        fair = np.vstack([np.ones(len(gains)), (gains[:, 1:] - gains[:, :1]).T])
        return stopping * final - (1 - stopping) * linprog(-after, A_eq=fair, b_eq=np.eye(count)[0]).fun

    return potential


class SoftLead(eqx.Module):
    sharpness: jax.Array

    def __call__(self, scores):
        return jnp.tanh(jnp.exp(self.sharpness * (scores[1:] - scores[0])).sum() / 4)


class SoftBest(eqx.Module):
    sharpness: jax.Array

    def __call__(self, scores):
        return jax.nn.logsumexp(self.sharpness * scores) / self.sharpness


@pytest.mark.parametrize(
    ("game", "value"),
    [
        (games.multiclass(26, delta=0.1, rounds=10), 0.79044675553289),
        exhaustive(games.multiclass(6, delta=0.1, rounds=50), 0.38842734217561),
        exhaustive(games.multiclass(10, delta=0.1, rounds=40, norm=2), 0.36398733363488),
        exhaustive(games.experts(5, rounds=10), 2.24133366927),
        (games.experts(6, rounds=5), 125 / 72),
        exhaustive(games.experts(8, rounds=4), 1.72129629630),
        # Cover's two experts have half the mean distance of a random walk.
        exhaustive(games.experts(2, rounds=10), 630 / 512),
    ],
)
def test_exact_values(game, value):
    assert jd.value(game) == pytest.approx(value, abs=1e-11)


@pytest.mark.exhaustive
def test_three_experts_with_a_geometric_horizon():
    """The value is Gravin, Peres and Sivan's."""
    assert jd.value(games.experts(3, rounds=200, stopping=0.1)) == pytest.approx(1.3764944, abs=1e-7)


@pytest.mark.parametrize("norm", [2, exhaustive("edge")])
def test_classes_are_asked_in_the_users_order(norm):
    loss = SoftLead(jnp.asarray(0.7))
    solution = jd.solve(games.multiclass(4, delta=0.2, rounds=6, loss=loss, norm=norm), times="all")
    potential = plain_classes(4, 6, 0.2, norm, lambda s: np.tanh(np.exp(0.7 * (s[1:] - s[0])).sum() / 4))
    scores = np.array([[1, 0, 2, 0], [0, 1, 0, 2], [1, 1, 1, 0], [3, 0, 0, 0]])
    after = np.array([[potential(*(each + vote)) for vote in np.eye(4, dtype=int)] for each in scores])
    expected = [potential(*each) for each in scores]
    np.testing.assert_allclose(solution.potential(scores + 5, 3), expected, atol=1e-14)
    np.testing.assert_allclose(solution.weights(scores, 3), after.mean(1, keepdims=True) - after, atol=1e-14)
    np.testing.assert_allclose((np.asarray(solution.probabilities(scores, 3)) * after).sum(1), expected, atol=1e-14)
    with pytest.raises(ValueError, match="no sheep has the scores"):
        solution.potential([2, 0, 0, 0], 3)


@pytest.mark.parametrize("is_own", [False, exhaustive(True)])
def test_the_weights_and_the_law_of_experts_certify_the_potential(is_own):
    game = games.experts(3, rounds=5, loss=SoftBest(jnp.asarray(1.3)) if is_own else None, stopping=0.1)
    solution = jd.solve(game, times="all")
    potential = plain_experts(3, 5, (lambda s: np.log(np.exp(1.3 * s).sum()) / 1.3) if is_own else max, 0.1)
    for played, scores in [(0, (0, 0, 0)), (2, (1, 2, 0)), (3, (0, 3, 3)), (4, (4, 0, 3))]:
        assert solution.potential(scores, played) == pytest.approx(potential(played, *scores), abs=1e-12)
        after = np.array([potential(played + 1, *(scores + gain)) for gain in game.steps.astype(int)])
        weights, law = (np.asarray(ask(scores, played)) for ask in (solution.weights, solution.probabilities))
        assert np.ptp(law @ game.steps) < 1e-12
        assert (after + game.steps @ weights).max() == pytest.approx(law @ (after + game.steps @ weights), abs=1e-12)
        assert weights.sum() == pytest.approx(-1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "make",
    [
        lambda x: games.multiclass(4, delta=x[0], rounds=9, loss=SoftLead(x[1]), norm=2),
        lambda x: games.experts(3, rounds=7, stopping=x[0], loss=SoftBest(x[1])),
        lambda x: games.experts(3, stopping=20 * x[0], loss=SoftBest(x[1])),
    ],
)
def test_gradients_agree_with_differences_in_a_batch(make):
    x, direction = np.array([0.2, 0.8]), np.array([0.3, -1.1])
    points = x[None] + np.array([[0], [1e-5], [-1e-5]]) * direction
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda x: jd.value(make(x)))))(points)
    assert gradients[0] @ direction == pytest.approx(float(values[1] - values[2]) / 2e-5, rel=1e-4)


def test_a_loss_without_the_symmetry_and_a_game_too_large_are_refused():
    with pytest.raises(ValueError, match="treat the rivals alike"):
        games.multiclass(3, delta=0.1, loss=lambda s: s[1] - s[0])
    with pytest.raises(ValueError, match="treat the rivals alike"):
        games.multiclass(3, delta=0.1, rounds=1000, loss=lambda s: jnp.where(s[0] - s[1] < 100, 1.0, 0.0))
    with pytest.raises(ValueError, match="ignore a constant"):
        games.multiclass(3, delta=0.1, loss=lambda s: jnp.tanh(s[0]))
    with pytest.raises(ValueError, match="rise by c"):
        games.experts(3, loss=lambda s: 2 * s.max())
    with pytest.raises(ValueError, match="exceeds δ₀ = 0.5"):
        games.multiclass(3, delta=0.6, rounds=5, norm=2)
    with pytest.raises(ValueError, match=r"needs at least [\d,]+ GB.*1.02e\+10 states"):
        jd.value(games.multiclass(10, delta=0.1, rounds=200))


@pytest.mark.parametrize(
    "game", [games.multiclass(4, delta=0.1, rounds=12, norm=2), exhaustive(games.experts(3, rounds=9, stopping=0.1))]
)
def test_real_sheep_meet_the_potential(game):
    played = jd.play(game, sheep=4000, key=jax.random.key(0))
    assert played.bound - 0.003 < played.loss <= played.bound + 1e-12
    assert played.positions.shape == (4000, game.dimension)


@pytest.mark.exhaustive
def test_following_the_leader_has_more_regret():
    def leader(scores, t):
        return -jax.nn.one_hot(scores.argmax(1), 2)

    def against_the_leader(scores, weights, t, key):
        return 1 + weights

    game = games.experts(2, rounds=10)
    assert jd.play(game, sheep=3, key=jax.random.key(0), shepherd=leader, adversary=against_the_leader).loss == 5


@pytest.mark.exhaustive
def test_sweeps_and_commands(tmp_path):
    import json

    from typer.testing import CliRunner

    from jaxdrift._cli.app import app

    def run(*arguments):
        done = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    axes = {"classes": [2, 3], "delta": [0, 0.4], "rounds": [4, np.inf]}
    result = jd.sweep(games.multiclass(5, delta=1), axes, gradients="delta", output=tmp_path / "classes.nc")
    np.testing.assert_allclose(result["value"].sel(delta=0, rounds=np.inf), [1 / 2, 2 / 3], atol=1e-12)

    def lost(scores):
        return scores[0] <= max(scores[1:])

    def four_rounds(delta):
        return plain_classes(3, 4, delta / 2, "edge", lost)(0, 0, 0)

    assert result["value"][1, 1, 0] == pytest.approx(four_rounds(0.4), abs=1e-14)
    assert result["d_delta"][1, 1, 0] == pytest.approx(central_difference(four_rounds, 0.4), abs=1e-8)
    np.testing.assert_array_equal(run("sweep", str(tmp_path / "classes.nc"))["value"], result["value"])
    regrets = np.ravel(run("sweep", "--experts", "2,3", "--rounds", "2", "--unscaled")["value"])
    np.testing.assert_allclose(regrets, [plain_experts(n, 2, max)(0, *[0] * n) for n in (2, 3)], atol=1e-12)
    assert run("solve", "--experts", "2", "--rounds", "4")["value"] == pytest.approx(3 / 8)
    assert run("play", "--classes", "3", "--delta", "0.4", "--rounds", "4")["bound"] == pytest.approx(four_rounds(0.4))
    with pytest.raises(ValueError, match="has none"):
        jd.sweep(games.experts(3), {"delta": [1]})


def test_discretized_experts_put_a_rounded_score_on_its_threshold():
    def loss(s, gap):
        return s.mean() + jnp.where(s.max() - s.min() > gap, 1.0, 0.0)

    scaled, whole = (jd.losses.Custom(loss, gap) for gap in (0.3, 3.0))
    expected = jd.value(games.experts(2, rounds=100, loss=whole))
    assert jd.value(games.experts(2, loss=scaled).discretize(100)) == pytest.approx(float(expected), abs=1e-12)


@pytest.mark.parametrize("solver", [jd.solvers.HighOrder(), jd.solvers.Sampled()])
def test_a_solver_of_limits_refuses_rounds_when_it_is_called_itself(solver):
    with pytest.raises(ValueError, match="leave the solver out"):
        solver.potential(games.multiclass(3, delta=0.1, rounds=100))
