"""Small inputs on which solvers of this kind return plausible wrong numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift.solvers import HighOrder
from tests import oracles

both = pytest.mark.parametrize("solver", [None, HighOrder()], ids=["default", "HighOrder"])


def interval(delta=1.0, half_width=1.0):
    return jd.Game(loss=losses.Interval(half_width), delta=delta)


@both
@pytest.mark.parametrize(("half_width", "expected"), [(1, -0.24331722), (1.013, -0.23569591)])
def test_the_gradient_in_the_position_of_a_jump(solver, half_width, expected):
    assert jax.grad(jd.value)(interval(1, half_width), solver).loss.half_width == pytest.approx(
        expected, abs=2e-5 if solver else 1e-8
    )


@both
@pytest.mark.parametrize(("delta", "half_width"), [(8, 1), (1, 6), (1, 0.01)])
def test_extreme_games_are_within_the_estimate(solver, delta, half_width):
    solution = jd.solve(interval(delta, half_width), solver, region=0)
    exact = oracles.interval(delta, half_width)
    assert solution.value > 0
    assert abs(solution.value - exact) <= (1e-12 * exact if solver is None else solution.error_estimate)
    assert solver is None or solution.error_estimate < 0.1 * exact + 1e-10


def test_a_huge_drift_is_exact_or_refused():
    assert jd.value(interval(40)) == pytest.approx(oracles.interval(40, 1), rel=1e-10, abs=0)
    with pytest.raises(ValueError, match="delta is too large for a grid"):
        jd.solve(interval(40), HighOrder(401), region=0)
    assert jd.value(interval(40), HighOrder()) == pytest.approx(0, abs=1e-4)


def test_a_growing_loss_on_a_grid():
    solution = jd.solve(jd.Game(loss=losses.Exponential(3), delta=0.3), HighOrder(), region=0)
    assert abs(solution.value - np.exp(4.5 - 0.9)) <= solution.error_estimate < 1e-3


def outside(s, half_width):
    """The squares keep its program from showing where it jumps."""
    return jnp.where(s * s > half_width * half_width, 1.0, 0.0)


@pytest.mark.exhaustive
def test_an_undeclared_jump_has_an_honest_estimate_and_no_gradient():
    game = jd.Game(loss=losses.Custom(outside, 1.013), delta=1)
    solution = jd.solve(game, region=0)
    assert abs(solution.value - oracles.interval(1, 1.013)) <= solution.error_estimate < 1e-4
    with pytest.raises(ValueError, match="declare the jump"):
        jax.grad(jd.value)(game)


def test_the_gradient_in_an_undeclared_jump_is_nan_where_it_is_traced():
    def value(half_width):
        return jd.value(jd.Game(loss=lambda s: outside(s, half_width), delta=1), HighOrder(41))

    assert np.isnan(jax.jit(jax.jacfwd(value))(1.013))


@pytest.mark.exhaustive
def test_a_declared_jump_has_its_gradient():
    def value(half_width):
        return jd.value(jd.Game(loss=losses.Custom(outside, half_width, lambda a: [-a, a]), delta=1))

    assert jax.jacfwd(value)(1.013) == pytest.approx(-0.23569591, abs=1e-5)


@pytest.mark.exhaustive
def test_flat_parts_of_a_potential_in_the_plane_have_finite_gradients():
    gradient = jax.grad(jd.value)
    ball, constant = (gradient(jd.Game(loss=losses.Ball(r), delta=1, diffusion=np.eye(2) / 2)) for r in (1, 1e3))
    assert ball.delta == pytest.approx(-0.13458, abs=2e-5)
    assert constant.delta == 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((ball, constant)))


@both
def test_a_nan_in_a_batch_spoils_only_its_own_game(solver):
    batch = jax.vmap(lambda delta: jd.solve(interval(delta), solver, region=0))(np.array([0, 1, np.nan]))
    singles = [jd.solve(interval(delta), solver, region=0).value for delta in (0, 1)]
    np.testing.assert_allclose(batch.value, [*singles, np.nan], rtol=1e-13)
    assert batch.status.tolist() == [0, 0, jd.Status.BAD_INPUT]


@pytest.mark.usefixtures("float32")
@pytest.mark.filterwarnings("ignore:10,000 rounds in float32")
@pytest.mark.parametrize("rounds", [None, 10_000])
def test_a_large_constant_in_float32(rounds):
    games = [jd.Game(loss=losses.PiecewiseConstant([-1, 1], np.array([1, 0, 1]) + c), delta=1) for c in (0, 1000)]
    plain, raised = (jd.value(game.discretize(rounds) if rounds else game) for game in games)
    assert raised.dtype == np.float32
    assert float(plain) == pytest.approx(0.0904178, abs=3e-3 if rounds else 2e-5)
    assert float(raised) - 1000 == pytest.approx(float(plain), abs=1.3e-4)


@pytest.mark.usefixtures("float32")
@both
def test_a_tolerance_below_float32_says_how_to_get_float64(solver):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jd.tune(interval(), solver, atol=1e-9)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rounds", [50, None])
def test_every_mode_of_differentiation_works_on_a_whole_game(rounds):
    game = interval().discretize(rounds) if rounds else interval()
    backward, forward, second = jax.grad(jd.value), jax.jacfwd(jd.value)(game), jax.hessian(jd.value)(game)

    def slope(delta):
        return backward(jax.tree.map(lambda leaf: delta if leaf is game.delta else leaf, game)).delta

    assert forward.delta == pytest.approx(float(slope(game.delta)), rel=1e-12)
    assert second.delta.delta == pytest.approx(oracles.central_difference(slope, game.delta, 1e-6), rel=1e-6)


@pytest.mark.parametrize("solver", [None, HighOrder(41)], ids=["default", "HighOrder"])
def test_new_values_never_compile_again(solver, compilations):
    jd.solve(interval(), solver, region=0)
    compilations.clear()
    for delta, half_width in np.random.default_rng(0).uniform(0.2, 2, (200, 2)):
        jd.solve(interval(delta, half_width), solver, region=0)
    assert not compilations
    jax.jit(lambda x: x + 1)(0.0)
    assert compilations


@pytest.mark.exhaustive
def test_two_devices_equal_one(python):
    code = """
import jax, numpy as np, jaxdrift as jd
from jax.sharding import PartitionSpec
def values(delta):
    game = jd.Game(loss=jd.losses.Interval(1), delta=delta)
    return jd.value(game, jd.solvers.HighOrder(41)) + jd.value(game.discretize(30))
deltas, spread = np.linspace(0, 1, 4), PartitionSpec("x")
mesh = jax.sharding.Mesh(jax.devices(), "x")
sharded = jax.jit(jax.shard_map(jax.vmap(values), mesh=mesh, in_specs=spread, out_specs=spread))(deltas)
swept = jd.sweep(jd.Game(loss=jd.losses.Interval(1), delta=1), {"delta": deltas[:3], "rounds": [30]})["value"]
np.testing.assert_allclose(sharded, jax.jit(jax.vmap(values))(deltas), rtol=1e-13)
print(mesh.size, *swept.values.ravel())
"""
    devices, *swept = map(float, python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").split())
    assert devices == 2
    np.testing.assert_allclose(
        swept, [oracles.line_recursion(lambda s: 1.0 * (abs(s) > 1), d / 3, 30) for d in range(3)]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("rounds", [None, 20])
def test_a_loss_that_returns_nan_is_named(rounds):
    game = jd.Game(loss=jnp.sqrt, delta=1)
    with pytest.raises(ValueError, match="loss is NaN"):
        jd.value(game.discretize(rounds)) if rounds else jd.value(game, HighOrder(41))


@pytest.mark.parametrize(("start", "expected"), [(1e6, 0), (-1e6, 1)])
def test_a_ramp_of_ones_own_far_from_the_origin_in_float32(start, expected, float32):
    ramp = losses.Custom(lambda s, width: jnp.clip(1 - s / width, 0, 1), 1.0, lambda width: [0, width])
    assert jd.value(jd.Game(loss=ramp, delta=1, start=start)) == pytest.approx(expected, abs=1e-6)
