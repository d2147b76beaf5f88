import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift.solvers import Sampled

QUICK = Sampled(iterations=200, paths=8192)


def ball(radius=0.9, delta=0.3, d=6):
    return jd.Game(loss=jd.losses.Ball(radius), delta=delta, diffusion=np.eye(d) / d)


def covers(solution, truth, most):
    return abs(solution.value - truth) <= solution.error_estimate <= most


def test_a_half_space_agrees_with_the_closed_form():
    game = jd.Game(loss=jd.losses.HalfSpace(np.ones(4)), delta=0.5, diffusion=np.eye(4))
    assert abs(jd.value(game, Sampled(iterations=100, paths=4096)) - jd.value(game)) < 0.01


@pytest.mark.exhaustive
def test_a_ball_agrees_with_the_ray_and_one_seed_gives_one_answer():
    solution, ray = (jd.solve(ball(), solver, times=[0.5]) for solver in (QUICK, None))
    assert covers(solution, ray.value, 0.02)
    assert solution.value == jd.solve(ball(), QUICK, times=[0.5]).value
    assert float(solution.potential(np.zeros(6))) == pytest.approx(float(solution.value), abs=1e-6)
    points = np.random.default_rng(0).normal(size=(64, 6)) * 0.25
    assert abs(solution.potential(points, 0.5) - ray.potential(points, 0.5)).mean() < 0.03
    for query, share in (("weights", 0.2), ("drift", 0.2), ("diffusion", 1e-6)):
        ours, truth = (getattr(each, query)(points, 0.5) for each in (solution, ray))
        assert np.linalg.norm(ours - truth) < share * np.linalg.norm(truth)
    with pytest.raises(ValueError, match="far from where the sheep went"):
        solution.weights(np.full(6, 1.5), 0.5)
    with pytest.raises(ValueError, match="not on a grid"):
        solution.on_grid()

    with pytest.raises(ValueError, match="every sampled path met the same loss"):
        jd.solve(ball(radius=0.01), QUICK, times=[0.5])
    # Next to no sheep ends in this ball without a drift, and many do with the best one.
    rare = ball(radius=0.18, delta=2.0)
    assert covers(jd.solve(rare, QUICK, times=[0.5]), jd.value(rare), 1)


@pytest.mark.parametrize(
    ("game", "cause"),
    [
        (lambda: jd.Game(loss=jd.losses.ZeroOne(), delta=1, steps=[-1, 0, 1]), "choice of variance"),
        (lambda: jd.Game(loss=jd.losses.ZeroOne(), delta=1, stopping="adversary"), "stopping='adversary'"),
        (lambda: jd.Game(loss=jd.losses.ZeroOne(), delta=1, diffusion=lambda s, t: 1 + t), "diffusion that is a func"),
        (lambda: jd.games.experts(3), "experts"),
        (lambda: ball(d=101), "up to d=100"),
        (lambda: ball().discretize(100), "use solvers.Recursion()"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(game, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        jd.value(game(), Sampled())


def test_the_default_solver_names_it_and_does_not_take_it():
    with pytest.raises(ValueError, match=r"solvers\.Sampled\(\)"):
        jd.value(jd.Game(loss=jd.losses.Box(1), delta=1, diffusion=np.eye(5)))


class Pull(eqx.Module):
    rate: float

    def __call__(self, s, t):
        return -self.rate * s * t


@pytest.mark.exhaustive
def test_every_term_and_its_gradient_agree_with_the_grid():
    game = jd.Game(
        loss=jd.losses.PiecewiseConstant([-0.5, 1], [1, 0, 2]),
        delta=jd.Schedule([0.4], [0.5, 1.0]),
        diffusion=[[0.8]],
        start=0.6,
        drift=Pull(0.7),
        stopping=0.8,
        running_cost=lambda s, t: 0.2 * s * s,
    )
    (value, gradient), (truth, true_gradient) = (
        jax.value_and_grad(jd.value)(game, solver) for solver in (Sampled(iterations=400), None)
    )
    assert abs(value - truth) < 3e-3
    for ours, theirs in zip(*map(jax.tree.leaves, (gradient, true_gradient)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.012, rtol=0.04)


@pytest.mark.exhaustive
def test_a_box_with_the_one_norm_is_a_product_of_intervals(float32):
    def box(half_width, delta):
        game = jd.Game(loss=jd.losses.Box(half_width), delta=delta, norm=1, diffusion=np.eye(5))
        return jd.value(game, Sampled(iterations=400, paths=32768))

    def product(half_width, delta):
        return 1 - (1 - jd.value(jd.Game(loss=jd.losses.Interval(half_width), delta=delta))) ** 5

    ours, truth = (jax.value_and_grad(each, (0, 1))(1.3, 0.5) for each in (box, product))
    assert abs(ours[0] - truth[0]) < 4e-3
    np.testing.assert_allclose(ours[1], truth[1], rtol=0.04)


@pytest.mark.exhaustive
def test_many_classes_in_a_sweep_that_is_saved(tmp_path):
    game, axes = jd.games.multiclass(3, delta=0.5, norm=2), {"delta": [0.2, 0.5]}
    jd.sweep(game, axes, solver=QUICK, output=tmp_path / "sweep.nc")
    ours, truth = jd.load(tmp_path / "sweep.nc"), jd.sweep(game, axes)
    assert (abs(ours["value"] - truth["value"]) <= ours["error_estimate"]).all()
    assert (ours["error_estimate"] < 0.01).all()


@pytest.mark.exhaustive
def test_a_gradient_that_would_miss_a_jump_is_refused_or_nan():
    def game(edge, variance):
        loss = jd.losses.Custom(lambda s, edge: jnp.where(s[0] < edge, 1.0, 0.0), edge)
        return jd.Game(loss=loss, delta=0.5, diffusion=variance * jnp.eye(2))

    def value(*arguments):
        return jd.value(game(*arguments), Sampled(iterations=20, paths=256))

    assert np.isnan(jax.jit(jax.grad(value, (0, 1)))(0.2, 1.0)).all()


@pytest.mark.exhaustive
def test_a_negative_delta_is_named():
    game = jd.Game(loss=jd.losses.Interval(1), delta=lambda s, t: 1 - s * s)
    with pytest.raises(ValueError, match="delta is negative"):
        jd.solve(game, Sampled(iterations=5, paths=256))


@pytest.mark.exhaustive
def test_paths_are_sharded_over_the_devices(python):
    code = """
import numpy as np, jaxdrift as jd
game = jd.Game(loss=jd.losses.HalfSpace(np.ones(4)), delta=0.5, norm=3, diffusion=np.eye(4))
solution = jd.solve(game, jd.solvers.Sampled(iterations=100, paths=4096))
print(len(solution.value.devices()), abs(solution.value - jd.value(game)) < solution.error_estimate < 0.02)
"""
    assert python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").split() == ["2", "True"]
