"""A default solver's number is within 1% of the truth, or it is not returned."""

import errno
import json
import math

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import ncx2
from scipy.stats import norm as normal

import jaxdrift as jd
from jaxdrift import losses, solvers
from jaxdrift._cli.notation import read_loss
from jaxdrift._numerics import functions
from jaxdrift.games import experts, multiclass

NO_LOSS = 0 * losses.ZeroOne()


def game(loss=NO_LOSS, **terms):
    return jd.Game(**{"loss": loss, "delta": 0} | terms)


def call(volatility):
    return game(lambda s: jnp.maximum(s - 100, 0), start=100, diffusion=lambda s, t: (volatility * s) ** 2)


def of_lead(payoff, **terms):
    return experts(2, loss=lambda s: s.mean() + payoff(abs(s[0] - s[1])), **terms)


def barrier():
    loss = losses.ZeroOne(math.log(95))
    return game(loss, start=math.log(100), drift=0.015, diffusion=0.03125, stopping="adversary")


ORDINARY = {
    "call at 0.8": (lambda: call(0.8), 31.0843),
    "call at 1": (lambda: call(1.0), 38.2925),
    "Wright and Fisher": (
        lambda: game(lambda s: s * (1 - s), start=0.3, diffusion=lambda s, t: 4 * jnp.maximum(s * (1 - s), 0)),
        0.21 * math.exp(-4),
    ),
    "square root": (
        lambda: game(
            losses.Hinge(0.05),
            start=0.05,
            drift=lambda s, t: (0.1 - s) / 2,
            diffusion=lambda s, t: 1.25 * jnp.maximum(s, 0),
        ),
        0.037739,
    ),
    "monthly table": (lambda: game(running_cost=lambda s, t: s * s * (1 + jnp.floor(12 * t) % 2)), 37 / 48),
    "late and far": (lambda: game(running_cost=lambda s, t: jnp.where(t > 0.9, jnp.maximum(s - 1.2, 0), 0)), 0.00513),
    "early cost in a ball": (
        lambda: game(losses.Ball(1), diffusion=np.eye(2), running_cost=lambda s, t: jnp.where(t < 0.03, 10.0, 0)),
        math.exp(-0.5) + 0.3,
    ),
    "steep multiple": (lambda: game(1 * losses.Exponential(12.0)), math.exp(72)),
    "steep lead": (lambda: of_lead(lambda lead: jnp.cosh(4 * lead), stopping=10), 5 - 4 * math.exp(-2)),
    "coupled axes": (
        lambda: game(
            lambda s: jnp.maximum(s[1], 0), drift=lambda s, t: jnp.array([0, s[0]]), diffusion=np.diag([1, 0.1])
        ),
        math.sqrt((1 / 3 + 0.1) / (2 * math.pi)),
    ),
    "strong shear": (
        lambda: game(
            lambda s: jnp.maximum(s[1], 0), drift=lambda s, t: jnp.array([0, 3 * s[0]]), diffusion=np.diag([1, 0.02])
        ),
        math.sqrt((3 + 0.02) / (2 * math.pi)),
    ),
    "logarithm of a lognormal": (lambda: game(jnp.log, start=1, diffusion=lambda s, t: (0.6 * s) ** 2), -0.18),
    "noise that only touches 0": (
        lambda: game(lambda s: jnp.exp(-2 * s), start=0.5, diffusion=lambda s, t: (0.5 + t) * abs(s)),
        math.exp(-0.5),
    ),
    "payoff where the noise ends": (
        lambda: game(lambda s: jnp.where(s >= 1, 1.0, 0), diffusion=lambda s, t: jnp.where(s < 1, 1.0, 0)),
        2 * normal.cdf(-1),
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_game_is_solved(name):
    make, truth = ORDINARY[name]
    assert jd.value(make()) == pytest.approx(truth, rel=1e-3 if make().dimension == 1 else 1e-2)


def test_a_query_beside_a_barrier_does_not_cross_it():
    def touches(s):
        gap, drift, variance = s - math.log(95), 0.015, 0.03125
        direct, mirrored = (jax.scipy.special.ndtr((side * drift - gap) / variance**0.5) for side in (-1, 1))
        return direct + jnp.exp(-2 * drift * gap / variance) * mirrored

    solution, near = jd.solve(barrier()), math.log(95.005)
    assert solution.potential(near) == pytest.approx(float(touches(near)), abs=2e-5)
    assert solution.weights(near) == pytest.approx(-float(jax.grad(touches)(near)), rel=3e-3)
    assert solution.potential(math.log(94.9)) == pytest.approx(1, abs=1e-9)
    assert solution.weights(math.log(94.9)) == pytest.approx(0, abs=1e-6)


HARD = {
    "skew": (lambda: game(losses.ZeroOne(0.5), diffusion=lambda s, t: jnp.where(s < 0.5, 1, 1e-4)), 0.389035),
    "daily cycle": (lambda: game(losses.Square(), running_cost=lambda s, t: 1 + jnp.cos(2 * np.pi * 365 * t)), 2),
    "narrow cost": (lambda: game(running_cost=lambda s, t: jnp.exp(-((s - 0.3) ** 2) / 1.8e-5) / 0.003), 1.337),
    "singular cost": (
        lambda: game(losses.Absolute(), stopping="adversary", running_cost=lambda s, t: -0.5 / jnp.sqrt(t)),
        0.0502,
    ),
    "thin strip": (lambda: game(lambda s: jnp.where(abs(s[0] - 0.3) < 0.02, 1.0, 0), diffusion=np.eye(2)), 0.01525),
    "jump in the lead": (lambda: of_lead(lambda lead: jnp.where(lead > 1, 1.0, 0)), 0.6292),
    "pole": (lambda: game(lambda s: abs(s - 0.3) ** -0.9), 7.72266),
    "singular start": (lambda: game(running_cost=lambda s, t: t**-0.5), 2),
    "no mean": (lambda: game(lambda s: jnp.exp(-1.1 * s[0] * s[1]), diffusion=np.eye(2)), np.nan),
}


@pytest.mark.parametrize("name", HARD)
def test_a_hard_game_is_right_or_fails_on_its_first_grid(name):
    make, truth = HARD[name]
    solution = jax.jit(lambda game: jd.solve(game, region=0))(make())
    assert np.isnan(solution.value) if solution.status else solution.value == pytest.approx(truth, rel=0.01)


def test_an_eager_call_and_a_sweep_refine_where_a_traced_call_fails():
    make, truth = HARD["narrow cost"]
    assert np.isnan(jax.jit(jd.value)(make()))
    assert jd.value(make()) == pytest.approx(truth, rel=0.01)
    assert jd.sweep(make(), {"start": [0.0]})["value"].item() == pytest.approx(truth, rel=0.01)


def test_a_refusal_names_a_grid_that_answers_under_jit(monkeypatch):
    monkeypatch.setattr("jaxdrift._core.plan._MOST_UPDATES_UNASKED", 0)
    make, truth = HARD["jump in the lead"]
    with pytest.raises(ValueError, match=r"may be off by .*HighOrder\(points=\d+\)") as refusal:
        jd.value(make())
    points = int(str(refusal.value).split("points=")[1].split(")")[0])
    solution = jax.jit(lambda game: jd.solve(game, solvers.HighOrder(points), region=0))(make())
    assert abs(solution.value - truth) < solution.error_estimate


def test_the_estimate_covers_a_loss_that_bends_beyond_the_grid():
    solution = jd.solve(of_lead(lambda lead: jnp.maximum(lead - 0.6, 0), stopping=100), region=0)
    assert abs(solution.value - 1.46e-5) < solution.error_estimate + 5e-8


def test_a_query_just_before_the_deadline_is_refined_or_fails():
    solution = jd.solve(game(losses.PiecewiseConstant([-0.5, 1], [1, 0, 3])), times=[0.9999])
    assert np.isnan(jax.jit(lambda s: solution.potential(s, 0.9999))(0.99))
    assert solution.potential(0.99, 0.9999) == pytest.approx(3 * normal.cdf(-1), rel=0.01)


def test_a_mean_that_the_density_cannot_hold_is_refused():
    density = jd.density(game(losses.Interval(1)))
    assert density.expect(losses.Exponential(2.0)) == pytest.approx(math.exp(2), rel=1e-4)
    with pytest.raises(ValueError, match="f grows too fast"):
        density.expect(losses.Exponential(8.0))


def test_a_density_that_cannot_see_a_pulse_is_refused():
    with pytest.raises(ValueError, match="too fast in time"):
        jd.density(game(losses.Interval(1), running_cost=lambda s, t: jnp.exp(-(((t - 0.4) / 0.0007) ** 2))))


def test_sampled_is_held_to_its_own_tolerance():
    stiff = game(lambda s: s @ s, diffusion=np.eye(4), running_cost=lambda s, t: s @ s, drift=lambda s, t: -30 * s)
    with pytest.raises(ValueError, match="may be off by"):
        jd.value(stiff, solvers.Sampled(iterations=20, paths=4096))


def test_votes_that_cannot_drift_so_far_are_no_game():
    with pytest.raises(ValueError, match="exceeds δ₀"):
        multiclass(3, delta=0.515, rounds=20, norm=2)
    swept = jd.sweep(multiclass(3, delta=0.1, rounds=20, norm=2), {"delta": [0.5, 0.515]})
    assert swept["status"].values.tolist() == [jd.Status.OK, jd.Status.TOO_FEW_ROUNDS]


def test_too_many_rounds_for_float32_are_refused(float32):
    with pytest.raises(ValueError, match="float32 would lose too much"):
        jd.value(game(losses.ZeroOne(), running_cost=0.01).discretize(1000001))


def test_a_solver_gets_only_the_terms_that_it_declares():
    class Plain(solvers.Solver):
        def potential(self, game):
            return lambda s, t: game.running_cost * (1 - t)

    class Paying(Plain):
        terms = ("running_cost",)

    with pytest.raises(ValueError, match="Plain cannot take running_cost"):
        jd.value(game(running_cost=1), Plain())
    assert jd.value(game(running_cost=1), Paying()) == 1


@pytest.mark.parametrize(
    ("function", "jumps", "kinks"),
    [
        (lambda s: jnp.where(jnp.maximum(s, 0.3) == 0.3, 0.2, 1.5), True, True),
        (lambda s: jnp.sort(jnp.stack([s, -s]))[0], False, True),
        (lambda s: jnp.nextafter(s, 2.0), True, True),
        (lambda s: jnp.tanh(s) ** 2, False, False),
    ],
)
def test_an_operation_is_smooth_only_if_it_is_known_to_be(function, jumps, kinks):
    traced = functions.Function.of(function, s=np.ones(()))
    assert ("s" in traced.jumps, "s" in traced.kinks) == (jumps, kinks)


def test_a_barrier_has_a_first_derivative_and_no_second():
    def touches(gap):
        return jd.value(game(losses.ZeroOne(-gap), delta=1, stopping="adversary"))

    exact = jax.grad(lambda gap: jax.scipy.special.ndtr(-gap - 1) + jnp.exp(-2 * gap) * jax.scipy.special.ndtr(1 - gap))
    assert jax.grad(touches)(0.5) == pytest.approx(float(exact(0.5)), rel=2e-3)
    assert np.isnan(jax.jacfwd(jax.grad(touches))(0.5))


def test_a_distant_barrier_has_its_derivative_wherever_it_falls_in_a_cell():
    def touches(gap):
        return jd.value(game(losses.ZeroOne(-gap), delta=0.0, stopping="adversary"))

    gaps = np.linspace(2.35, 2.365, 11)
    np.testing.assert_allclose(jax.vmap(jax.grad(touches))(gaps), -2 * normal.pdf(gaps), rtol=0.01)


def second_derivative(function, x):
    return jax.jit(lambda x: jax.jvp(lambda x: jax.jvp(function, (x,), (1.0,))[1], (x,), (1.0,))[1])(x)


def test_a_loss_of_ones_own_has_its_second_derivative_in_the_start_and_the_noise():
    # Along this path the value is x·φ(1) − x·Φ(−1) + x², from the kink and from the square.
    def value(x):
        return jd.value(game(lambda s: jnp.maximum(s, 0) + s * s / 2, start=-x, diffusion=x * x))

    assert second_derivative(value, 0.7) == pytest.approx(2, rel=1e-4)


@pytest.mark.exhaustive
def test_a_declared_jump_has_its_second_derivative():
    class Gap(losses.Loss):
        level: jax.Array

        def __call__(self, s):
            return jnp.where(s > self.level, s, 0)

        def breakpoints(self):
            return [self.level]

    found = second_derivative(lambda level: jd.value(game(Gap(level))), 0.6)
    assert found == pytest.approx((0.6**2 - 1) * normal.pdf(0.6), rel=1e-3)


@pytest.mark.exhaustive
def test_lognormal_noise_has_its_second_derivative_in_the_start():
    def value(start):
        return jd.value(game(lambda s: s * s, start=start, diffusion=lambda s, t: (0.4 * s) ** 2))

    assert second_derivative(value, 1.0) == pytest.approx(2 * math.exp(0.16), rel=1e-3)


def test_a_plane_that_is_flat_in_places_has_a_hessian():
    def value(delta):
        return jd.value(game(losses.Box(1), delta=delta, diffusion=np.eye(2), start=[0.3, 0.1]), solvers.HighOrder(33))

    expected = (value(0.51) - 2 * value(0.5) + value(0.49)) / 0.01**2
    assert jax.jit(jax.hessian(value))(0.5) == pytest.approx(float(expected), rel=0.01)


def test_square_root_noise_has_its_derivative_in_the_start():
    def truth(start):
        scale = 0.6 * -math.expm1(-0.7) / 2.8
        return quad(lambda s: ncx2.cdf(s / scale, 0.56 / 0.6, start * math.exp(-0.7) / scale), 0, 0.3)[0]

    def value(start):
        terms = {"drift": lambda s, t: 0.7 * (0.2 - s), "diffusion": lambda s, t: 0.6 * jnp.maximum(s, 0)}
        return jd.value(game(losses.Hinge(0.3), start=start, **terms))

    assert jax.grad(value)(0.3) == pytest.approx((truth(0.301) - truth(0.299)) / 0.002, rel=1e-3)


def test_a_derivative_that_changes_too_fast_in_time_is_nan():
    def value(amplitude, frequency):
        return jd.value(game(running_cost=lambda s, t: 1 + amplitude * jnp.cos(frequency * t)))

    slope = jax.jit(jax.grad(value))
    assert slope(0.0, 20.0) == pytest.approx(math.sin(20) / 20, rel=1e-3)
    assert np.isnan(slope(0.0, 2 * math.pi * 365))


def test_the_derivative_in_the_time_of_a_kink_is_right():
    slope = jax.grad(lambda b: jd.value(game(running_cost=lambda s, t: jnp.maximum(t - b, 0))))
    assert slope(0.813) == pytest.approx(-0.187, rel=1e-3)


@pytest.mark.parametrize(
    "value",
    [
        lambda margin: jd.value(of_lead(lambda lead: jnp.maximum(lead - margin, 0)), solvers.HighOrder(17)),
        lambda b: jd.value(game(running_cost=lambda s, t: jnp.maximum(t - b, 0)), solvers.HighOrder(33)),
        lambda top: jd.value(game(losses.PiecewiseConstant([-1, 1], [1, 0, top]), delta=1), solvers.ExplicitUpwind(33)),
        lambda when: jd.value(game(losses.Interval(1), delta=jd.Schedule([when], [1, 0])), solvers.HighOrder(33)),
        lambda low: jd.value(game(losses.Interval(1), diffusion=[[[low]], [[1]]]), solvers.HighOrder(129)),
    ],
)
def test_a_second_derivative_that_samples_would_miss_is_nan(value):
    first, second = jax.jit(lambda x: jax.jvp(lambda x: jax.jvp(value, (x,), (1.0,))[1], (x,), (1.0,)))(0.51)
    assert np.isfinite(first)
    assert np.isnan(second)


def test_ever_new_code_keeps_a_bounded_number_of_programs(monkeypatch, compilations):
    def value(power):
        return jd.value(jd.DiscreteGame(loss=lambda s: s**power, delta=0, rounds=2))

    monkeypatch.setattr(functions, "_codes", set())
    assert value(2) == 2
    compilations.clear()
    assert value(2) == 2
    assert not compilations
    monkeypatch.setattr(functions, "_MOST_CODES", 1)
    assert value(4) == 8
    assert max(function._cache_size() for function in functions._compiled) == 1


def test_a_mean_reads_what_its_function_closes_over_afresh():
    density, scale = jd.density(jd.DiscreteGame(loss=losses.Square(), delta=0, rounds=2)), [1.0]

    def scaled(s):
        return scale[0] * s * s

    assert density.expect(scaled) == 2
    scale[0] = 3.0
    assert density.expect(scaled) == 6


def test_a_wrong_number_from_an_unchecked_release_is_not_passed_off(tmp_path):
    steep, path = game(1 * losses.Exponential(12.0)), tmp_path / "old.nc"
    old = jd.sweep(steep, {"delta": [0.0]})
    old["value"] = old["value"] / 2
    del old.attrs["checksum"]
    jd.save(old.assign_attrs(release="0.1.0"), path)
    with pytest.raises(FileExistsError, match="1 of them fail"):
        jd.sweep(steep, {"delta": [0.0]}, output=path)
    assert jd.load(path)["value"] == old["value"]


def test_a_sweep_runs_on_a_file_system_with_no_locks(tmp_path, monkeypatch):
    def acquire(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
    swept = jd.sweep(game(losses.ZeroOne()), {"delta": [0.0]}, output=tmp_path / "result.nc")
    assert swept["value"].item() == pytest.approx(0.5)


def test_a_loss_file_with_no_type_is_named(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"format": "jaxdrift.loss", "format_version": 1, "loss": {"margin": 1}}))
    with pytest.raises(ValueError, match=r'mine\.json needs .* "type"'):
        jd.load(path)


def test_a_game_with_far_too_many_states_is_refused_without_counting_them():
    with pytest.raises(ValueError, match="far over the limit"):
        jd.value(multiclass(1000, delta=0.1, rounds=10**6))


def test_the_command_line_can_call_a_class_of_your_own():
    _, loss = read_loss("tests.storage.release_3:Ramp(width=2)")
    assert loss(1.0) == 0.5
