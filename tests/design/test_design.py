import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift.solvers import HighOrder

KNOTS = np.linspace(-4, 4, 81)
MAJORANT = losses.ConvexMajorant(losses.ZeroOne(), KNOTS)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("delta", "optimizer", "expected"), [(1, None, 0.381086), (1.3, optax.lbfgs(), 0.238092)])
def test_the_best_convex_majorant(delta, optimizer, expected):
    result = jd.design(lambda loss: jd.value(jd.Game(loss=loss, delta=delta)), MAJORANT, optimizer=optimizer)
    assert result.converged
    assert result.objective == pytest.approx(expected, abs=1e-4)
    assert result.objective == result.history.min()
    assert result.objective == pytest.approx(float(jd.value(jd.Game(loss=result.params, delta=delta))))


@pytest.mark.exhaustive
def test_the_best_majorant_for_an_unknown_delta_matches_a_linear_program():
    deltas, ups = np.linspace(0.5, 2, 7), np.arange(101)
    hinges = np.maximum(1 - (2 * ups[:, None] - 100) / 10 / KNOTS[41:], 0)
    values = stats.binom.pmf(ups, 100, (1 + deltas[:, None] / 10) / 2) @ hinges
    least, count = values.min(1), hinges.shape[1]
    program = optimize.linprog(
        np.eye(count + 1)[-1],
        A_ub=np.column_stack([values / least[:, None], -np.ones(7)]),
        b_ub=np.zeros(7),
        A_eq=[1 - np.eye(count + 1)[-1]],
        b_eq=[1],
    )

    def worst_ratio(loss):
        return (jax.vmap(lambda delta: jd.value(jd.Game(loss=loss, delta=delta).discretize(100)))(deltas) / least).max()

    assert jd.design(worst_ratio, MAJORANT).objective == pytest.approx(program.fun, abs=1e-4)


class AboveZeroOne(eqx.Module):
    """An MLP that reshapes the logistic loss, which stays a majorant."""

    mlp: eqx.nn.MLP

    def __call__(self, s):
        return jax.nn.softplus(-s * jax.nn.softplus(self.mlp(s) + 1)) / np.log(2)


@pytest.mark.exhaustive
def test_an_mlps_gain_holds_on_a_finer_grid():
    def value(loss, points):
        return jd.value(jd.Game(loss=loss, delta=1), HighOrder(points))

    def objective(loss):
        return value(loss, 97) + 0.01 * sum((leaf**2).sum() for leaf in jax.tree.leaves(eqx.filter(loss, eqx.is_array)))

    initial = AboveZeroOne(eqx.nn.MLP("scalar", "scalar", 8, 1, activation=jnp.tanh, key=jax.random.key(0)))
    trained = jd.design(objective, initial, iterations=60).params
    assert value(trained, 385) == pytest.approx(float(value(trained, 97)), abs=1e-3)
    assert value(trained, 385) < value(initial, 385) - 0.05


@pytest.mark.exhaustive
def test_a_design_in_the_plane_holds_on_a_finer_grid():
    def value(stretch, points):
        def outside_an_ellipse(s, stretch):
            return 1 - jnp.exp(-(s[0] ** 2 * jnp.exp(stretch) + s[1] ** 2 * jnp.exp(-stretch)))

        game = jd.Game(loss=losses.Custom(outside_an_ellipse, stretch), delta=0.5, diffusion=np.diag([1, 0.25]))
        return jd.value(game, HighOrder(points))

    best = jd.design(lambda stretch: value(stretch, 49), 0.0, iterations=15).params
    below, at, above = jax.vmap(lambda stretch: value(stretch, 129))(best + np.array([-0.2, 0, 0.2]))
    assert best < -1
    assert at < min(below, above)


def test_numbers_are_trained_and_fixed_parts_are_held():
    def objective(tree):
        return (tree["x"] - 3) ** 2 + ((tree["held"][0] - tree["y"]) ** 2).sum() + tree["held"][1]

    initial = {"x": 0, "y": np.zeros(2), "held": (np.array([1.0, 2]), 5.0), "name": "kept"}
    result = jd.design(objective, initial, fixed="held", optimizer=optax.sgd(0.2))
    np.testing.assert_allclose([result.params["x"], *result.params["y"], result.objective], [3, 1, 2, 5], atol=1e-4)
    assert result.converged
    assert result.params["name"] == "kept"


def test_weight_decay_leaves_a_familys_knots_alone():
    initial = losses.Lipschitz(KNOTS[::20])
    result = jd.design(lambda loss: loss(1.0), initial, optimizer=optax.adamw(0.1, weight_decay=0.1), iterations=50)
    np.testing.assert_array_equal(result.params.knots, initial.knots)
    assert result.objective == pytest.approx(-1, abs=0.01)
    assert len(result.history) == 50
    assert not result.converged


def test_the_default_optimiser_leaves_a_kink_and_steps_back_from_nan():
    kinked = jd.design(
        lambda x: 1 + jnp.max(jnp.array([3 * x[0] - x[1], -3 * x[0] - x[1], x[1] - 2]) + 1), jnp.array([1e-17, 0])
    )
    assert kinked.objective == pytest.approx(1, abs=1e-5)
    assert jd.design(lambda x: 100 * x - jnp.log(x), 0.05).params == pytest.approx(0.01, abs=1e-5)


def test_a_non_finite_objective_is_reported():
    with pytest.warns(RuntimeWarning, match="not finite at iteration 3"):
        result = jd.design(jnp.log, 1.0, optimizer=optax.sgd(0.6))
    assert result.params == pytest.approx(0.4)
    assert not result.converged
    with pytest.raises(ValueError, match="not finite at the initial point"):
        jd.design(jnp.log, -1.0)
    with pytest.raises(ValueError, match="delta must be at least 0"):
        jd.design(lambda delta: jd.value(jd.Game(loss=losses.ZeroOne(), delta=delta)), -1.0)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.sgd(0.25), 32),
        optax.sgd(optax.join_schedules([lambda _: 0.0, lambda _: 0.25], [50])),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
        optax.contrib.sophia(0.05, weight_decay=0),
    ],
)
def test_optimisers_that_pause_or_want_more_arguments(optimizer):
    result = jd.design(lambda x: 1 + ((x - 2) ** 2).sum(), np.zeros(2), optimizer=optimizer, iterations=3000)
    assert result.objective == pytest.approx(1, abs=1e-3)


def test_every_evaluation_is_kept():
    result = jd.design(lambda x: 1 + 50 * abs(x - 0.01), 0.0, iterations=10)
    assert result.objectives.max() > result.objectives[0]
    np.testing.assert_array_equal(np.minimum.accumulate(result.objectives), result.history)
