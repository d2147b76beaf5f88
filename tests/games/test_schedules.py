import jax
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import Schedule, losses, solvers
from tests import oracles

HALVES = [([1, 1], 0.090417774), ([2, 0], 0.197699653), ([0, 2], 0.049561605)]
FADING = Schedule([0.313, 0.7], [1.5, 0.2, 0.8])


def interval(delta):
    return jd.Game(loss=losses.Interval(1), delta=delta)


@pytest.mark.parametrize(("values", "expected"), HALVES)
def test_late_drift_is_worth_more(values, expected):
    solution = jd.solve(interval(Schedule([0.5], values)), region=0)
    assert abs(solution.value - expected) < min(1e-6, solution.error_estimate + 1e-9)


@pytest.mark.parametrize(
    "solver", [solvers.ExplicitUpwind(), solvers.ImplicitUpwind(), solvers.HighOrder(backend="jax")]
)
def test_every_solver_follows_a_schedule(solver):
    assert jd.value(interval(Schedule([0.5], [2, 0])), solver) == pytest.approx(0.197699653, abs=3e-3)


@pytest.mark.exhaustive
def test_a_monotone_loss_feels_only_the_integral():
    game, total = jd.Game(loss=losses.Hinge(), delta=FADING), np.diff([0, 0.313, 0.7, 1]) @ FADING.values
    constant = jd.value(jd.Game(loss=losses.Hinge(), delta=total))
    assert jd.value(game) == pytest.approx(float(constant), abs=1e-12)
    solution = jd.solve(game, solvers.HighOrder(), times=[0.5, 0.7])
    assert solution.value == pytest.approx(float(constant), abs=1e-6)
    assert solution.potential(0.4, 0.5) == pytest.approx(
        float(jd.solve(game, times=[0.5]).potential(0.4, 0.5)), abs=1e-6
    )
    np.testing.assert_allclose(solution.drift(0.0, np.array([0, 0.5, 0.7])), [1.5, 0.2, 0.8])


@pytest.mark.parametrize("backend", ["auto", "jax"])
def test_each_round_gets_its_integral(backend):
    rounds, potential = 16, 1.0 * (abs(np.arange(-16, 17, 2) / 4) > 1)
    integral = np.interp(np.arange(17) / 16, [0, 0.313, 0.7, 1], np.cumsum([0, 0.313 * 1.5, 0.387 * 0.2, 0.3 * 0.8]))
    for delta in np.diff(integral)[::-1]:
        potential = (potential[1:] + potential[:-1] - 4 * delta * abs(np.diff(potential))) / 2
    value = jd.value(interval(FADING).discretize(rounds), solvers.Recursion(backend=backend))
    assert value == pytest.approx(potential[0], abs=1e-14)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rounds", [None, 16])
def test_gradients_in_the_values_and_the_times(rounds):
    def value(x):
        game = interval(Schedule(x[:2], x[2:]))
        return jd.value(game.discretize(rounds) if rounds else game)

    x = np.array([0.33, 0.7, 1.5, 0.2, 0.8])
    expected = [oracles.central_difference(lambda t, e=e: value(x + t * e), 0.0, 1e-3) for e in np.eye(5)]
    np.testing.assert_allclose(jax.grad(value)(x), expected, atol=3e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rounds", [None, 16])
def test_the_density_gives_the_value(rounds):
    game = interval(FADING).discretize(rounds) if rounds else interval(FADING)
    assert jd.density(game).expect(game.loss) == pytest.approx(float(jd.value(game)), abs=1e-5)


def test_sheep_meet_each_rounds_own_constraint():
    game = interval(Schedule([0.5], [0, 2])).discretize(16)
    result = jd.play(game, sheep=20_000, key=jax.random.key(0))
    assert result.bound - 2e-3 < result.loss <= result.bound


@pytest.mark.exhaustive
def test_a_sweep_takes_schedules_and_their_entries(tmp_path):
    game, late = interval(Schedule([0.5], [2, 0])), Schedule([0.5], [0, 2])
    result = jd.sweep(game, {"delta": {"late": late, "even": 1}, "rounds": [9, 16]}, output=tmp_path / "a.csv")
    expected = [[jd.value(interval(delta).discretize(rounds)) for rounds in (9, 16)] for delta in (late, 1)]
    np.testing.assert_allclose(result["value"], expected)
    assert jd.load(tmp_path / "a.csv").equals(result)
    entries = jd.sweep(game, {"delta.values.1": [0, -1]})
    np.testing.assert_allclose(entries["value"], [0.197699653, np.nan], atol=1e-6)
    assert jd.sweep(game, {"delta": [1]})["value"].item() == pytest.approx(0.090417774)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Schedule([0.5], [1]), "one more entry"),
        (lambda: Schedule([0.6, 0.5], [1, 1, 1]), "must ascend"),
        (lambda: Schedule([0.5], [1, -1]), "at least 0"),
        (lambda: interval(Schedule([50], [1, 0])), r"times must be in \[0, 1\]"),
        (lambda: interval(Schedule([0.5], [0, 15])).discretize(100), "at least 225 rounds"),
        (lambda: jd.DiscreteGame(loss=losses.ZeroOne(), delta=Schedule([3], [0, 2]), rounds=5), "exceeds δ₀"),
        (lambda: jd.value(interval(FADING), solvers.ClosedForm()), "no formula"),
    ],
)
def test_a_bad_schedule_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
