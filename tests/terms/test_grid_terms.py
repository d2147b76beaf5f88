"""Continuous games that stop, pay as they go and vary, against values that owe nothing to jaxdrift."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate
from scipy.special import ndtr

import jaxdrift as jd
from jaxdrift import losses, solvers
from tests.oracles import central_difference, interval

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
CLIPPED = losses.ClippedSquare(1)


def butterfly(s):
    return 2 * jnp.maximum(s - 100, 0) - jnp.maximum(s - 90, 0) - jnp.maximum(s - 110, 0)


def uncertain_volatility(s, t):
    return 0.25 * (jnp.array([0.15, 0.25]) * s).reshape(2, 1, 1) ** 2


def time_below(start):
    return integrate.quad(lambda t: ndtr(-start / np.sqrt(t)), 0, 1)[0]


def first_passage(level, drift, variance=1.0):
    """The chance of ever being `level` below the start."""
    deviation = np.sqrt(variance)
    return ndtr((-level - drift) / deviation) + np.exp(-2 * level * drift / variance) * ndtr(
        (drift - level) / deviation
    )


# The first three are from centred differences, extrapolated, and the butterfly is Pooley, Forsyth and Vetzal's.
KNOWN = {
    "cost": ({"loss": CLIPPED, "delta": 1, "running_cost": lambda s, t: s * s}, 0.4632737, 1e-6),
    "rate": ({"loss": CLIPPED, "delta": 1, "stopping": 2}, 0.1568887, 1e-6),
    "delta": ({"loss": CLIPPED, "delta": lambda s, t: 2 / (1 + s * s)}, 0.1620184, 1e-6),
    "mixture": ({"loss": losses.Absolute(), "delta": 0, "stopping": 2}, 0.47724987, 1e-5),
    "drift": ({"loss": losses.ZeroOne(), "delta": 1, "drift": lambda s, t: -s}, 0.16818282, 1e-6),
    "adversary": ({"loss": losses.ZeroOne(-0.5), "delta": 1, "stopping": "adversary"}, first_passage(0.5, 1), 5e-5),
    "butterfly": (
        {"loss": butterfly, "delta": 0, "diffusion": uncertain_volatility, "start": 100 * np.exp(0.025)},
        -2.29769 * np.exp(0.025),
        2e-5,
    ),
    "in time": (
        {
            "loss": losses.ZeroOne(),
            "delta": lambda s, t: 2 * t,
            "running_cost": lambda s, t: jnp.where(t < 0.3, jnp.sin(5 * t), 0),
        },
        ndtr(-1) + (1 - np.cos(1.5)) / 5,
        1e-5,
    ),
    "jump in the cost": (
        {"loss": 0 * CLIPPED, "delta": 0, "start": 0.3, "running_cost": lambda s, t: jnp.where(s < 0, 1.0, 0)},
        time_below(0.3),
        1e-5,
    ),
    "lognormal": (
        {"loss": losses.ZeroOne(1.2), "delta": 0, "start": 1, "diffusion": lambda s, t: (0.4 * s) ** 2},
        ndtr(np.log(1.2) / 0.4 + 0.2),
        1e-5,
    ),
    # A Brownian motion whose deviation is 1 on the right and 2 on the left spends 1/3 of its time on the left.
    "jump in the noise": (
        {"loss": losses.ZeroOne(-0.5), "delta": 0, "diffusion": lambda s, t: jnp.where(s < 0, 4.0, 1.0)},
        2 / 3 * ndtr(-0.25),
        1e-4,
    ),
    "constant terms with a schedule": (
        {"loss": losses.ZeroOne(), "delta": jd.Schedule([0.4], [2, 0.5]), "drift": -0.6, "running_cost": 0.25},
        ndtr(-0.5) + 0.25,
        1e-5,
    ),
    "plane drift": (
        {"loss": losses.HalfSpace([1, 0], 0), "delta": 1, "diffusion": np.eye(2), "drift": lambda s, t: -s},
        0.16818282,
        1e-4,
    ),
    "plane noise": (
        {
            "loss": losses.HalfSpace([0.6, 0.8], 0.3),
            "delta": 1,
            "diffusion": lambda s, t: jnp.array([[1, t - 0.2], [t - 0.2, 1]]),
        },
        ndtr(-0.7 / np.sqrt(1 + 0.96 * 0.3)),
        2e-4,
    ),
    "plane adversary": (
        {"loss": losses.HalfSpace([0.6, 0.8], -0.5), "delta": 1, "diffusion": np.eye(2), "stopping": "adversary"},
        first_passage(0.5, 1),
        1e-3,
    ),
    "plane choice": (
        {
            "loss": losses.HalfSpace([1, 0], 0),
            "delta": lambda s, t: 2 * t,
            "diffusion": lambda s, t: jnp.array([0.25, 1]).reshape(2, 1, 1) * jnp.eye(2)[None],
            "running_cost": 0.5,
        },
        4 / 3 * ndtr(-1) + 0.5,
        3e-3,
    ),
    "choice and adversary": (
        {"loss": losses.ZeroOne(-0.5), "delta": 1, "diffusion": [[[0.25]], [[1]]], "stopping": "adversary"},
        first_passage(0.5, 1),
        1e-4,
    ),
    "space": (
        {"loss": losses.HalfSpace([1, 0, 0], 0), "delta": 1, "diffusion": np.eye(3), "drift": [-0.5, 0, 0.2]},
        ndtr(-0.5),
        2e-3,
    ),
    # The mean of ‖s‖² is d·t until the game stops, and each coordinate's variance tends to 1/2 under the drift −s.
    "ray rate": (
        {"loss": losses.Radial(losses.Square()), "delta": 0, "diffusion": np.eye(6), "stopping": 2, "running_cost": 1},
        7 * (1 - np.exp(-2)) / 2,
        1e-5,
    ),
    "ray functions": (
        {
            "loss": losses.Radial(losses.Square()),
            "delta": 0,
            "diffusion": np.eye(5),
            "drift": lambda s, t: -s,
            "running_cost": lambda s, t: 2 * s @ s,
        },
        5,
        1e-5,
    ),
    # In three dimensions the chance of leaving the unit ball within a time of 0.3 is a theta series.
    "ray adversary": (
        {"loss": losses.Ball(1), "delta": 0, "diffusion": 0.3 * np.eye(3), "stopping": "adversary"},
        1 + 2 * sum((-1) ** n * np.exp(-0.15 * (n * np.pi) ** 2) for n in range(1, 9)),
        1e-4,
    ),
}
QUICK = ("cost", "rate", "drift", "adversary", "ray rate")


@pytest.mark.parametrize("name", [name if name in QUICK else exhaustive(name) for name in KNOWN])
def test_known_values_with_no_settings(name):
    fields, truth, tolerance = KNOWN[name]
    solution = jd.solve(jd.Game(**fields), region=0)
    print(f"error {solution.value - truth:.1e}, estimate {solution.error_estimate:.1e}")
    assert solution.value == pytest.approx(truth, abs=tolerance)
    digits = 1e-5 if name == "butterfly" else 1e-7
    assert abs(solution.value - truth) <= solution.error_estimate + digits


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fields", "truth"),
    [
        ({"loss": losses.Interval(0.6), "delta": 0.4, "steps": [-1, 0, 1]}, 0.797342),
        ({"loss": losses.ZeroOne(0.13), "delta": 0.3, "diffusion": [[[0]], [[1]]]}, 2 * ndtr(-0.17)),
        ({"loss": losses.ZeroOne(-0.77), "delta": 0, "steps": [-1, 0, 1]}, 2 * ndtr(-0.77)),
    ],
)
def test_a_variance_of_zero(fields, truth):
    solution = jd.solve(jd.Game(**fields), region=0)
    print(f"error {solution.value - truth:.1e}, estimate {solution.error_estimate:.1e}")
    assert abs(solution.value - truth) <= min(2e-4, solution.error_estimate)
    assert solution.error_estimate < 1e-3


class Wave(eqx.Module):
    height: float
    rate: float

    def __call__(self, s, t):
        return self.height * (1.5 + jnp.sin(self.rate * jnp.sum(s) + t))


def every_term(x):
    functions = {"delta": Wave(x[0], x[1]), "running_cost": Wave(x[2], x[3]), "drift": Wave(x[4], x[5])}
    return jd.Game(loss=losses.ClippedSquare(x[6]), stopping=x[7], start=x[8], **functions)


def varying_noise(x):
    return jd.Game(loss=losses.Interval(x[6]), delta=x[0], diffusion=Wave(x[2], x[3]), start=x[8], running_cost=x[7])


def stopped(x):
    return jd.Game(loss=losses.Interval(x[6]), delta=x[0], stopping="adversary", running_cost=-x[2], start=x[8])


def stopped_in_the_plane(x):
    loss = losses.Ball(2 * x[6])
    return jd.Game(loss=loss, delta=x[0], diffusion=np.eye(2), stopping="adversary", running_cost=Wave(-x[2] / 9, x[3]))


PARAMETERS = np.array([0.5, 1.2, 0.4, -0.7, 0.2, 0.9, 1.03, 1.5, 0.21])


@pytest.mark.parametrize(
    ("make", "points", "tolerance"),
    [
        (stopped, 161, 1e-5),
        exhaustive(every_term, 161, 1e-6),
        exhaustive(varying_noise, 321, 2e-3),
        exhaustive(stopped_in_the_plane, 97, 2e-2),
    ],
)
def test_gradients_agree_with_differences(make, points, tolerance):
    value = jax.jit(jax.value_and_grad(lambda x: jd.value(make(x), solvers.HighOrder(points))))
    direction, step = np.random.default_rng(0).normal(size=len(PARAMETERS)), 1e-6 if tolerance < 1e-4 else 1e-2
    expected = central_difference(lambda by: value(PARAMETERS + by * direction)[0], 0.0, step)
    assert value(PARAMETERS)[1] @ direction == pytest.approx(expected, rel=tolerance)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("on_cpu")
def test_forward_mode_and_the_loop_in_jax_agree_with_the_kernels():
    def slope(backend):
        value = lambda x: jd.value(every_term(x), solvers.HighOrder(65, backend=backend))  # noqa: E731
        return jax.jit(lambda x: jax.jvp(value, (x,), (np.ones(9),)))(PARAMETERS)

    np.testing.assert_allclose(slope("jax"), slope("native"), rtol=1e-10)


@pytest.mark.exhaustive
def test_the_position_of_a_jump_in_a_coefficient_has_no_silent_gradient():
    class Step(eqx.Module):
        height: float
        position: float

        def __call__(self, s, t):
            return jnp.where(s < self.position, self.height, 0)

    game = jd.Game(loss=0 * losses.Interval(1), delta=0, start=0.3, running_cost=Step(2.0, 0.0))
    gradient = jax.grad(jd.value)(game, solvers.HighOrder(321)).running_cost
    assert gradient.height == pytest.approx(time_below(0.3), abs=1e-4)
    assert np.isnan(gradient.position)


@pytest.mark.exhaustive
@pytest.mark.parametrize("make", [every_term, varying_noise, stopped])
def test_the_density_meets_the_potential(make):
    sheep = jd.density(game := make(PARAMETERS), solvers.HighOrder(321))
    value = jd.value(game, solvers.HighOrder(321))
    assert sheep.expect(game.loss) + sheep.cost() == pytest.approx(float(value), abs=1e-3)
    nodes, density = sheep.on_grid()
    assert np.trapezoid(density, nodes) + sheep.stopped() == pytest.approx(1, abs=1e-2)


@pytest.mark.exhaustive
def test_the_solution_says_where_the_adversary_stops():
    from jaxdrift import plot

    solution = jd.solve(jd.Game(**KNOWN["adversary"][0]), solvers.HighOrder(321), times="all")
    np.testing.assert_array_equal(solution.stops([-2, -0.51, -0.49, 0, 2.5], 0.5), [1, 1, 0, 0, 0])
    assert solution.potential(0.4, 0.5) == pytest.approx(first_passage(0.9, 0.5, 0.5), abs=1e-3)
    assert 0.35 < plot.stopping(solution).collections[0].get_array().mean() < 0.5


def test_the_hamiltonian_has_every_term():
    game = jd.Game(loss=losses.Square(), delta=lambda s, t: s, drift=lambda s, t: t * s, running_cost=5, stopping=3)
    assert game.hamiltonian(0.5, -3.0, 4.0, s=2.0, value=1.0) == pytest.approx(2 - 6 - 3 + 5 + 3 * (4 - 1))
    with pytest.raises(ValueError, match="pass it as s="):
        game.hamiltonian(0.5, -3.0, 4.0)


def test_a_solver_refuses_a_term_by_name():
    game = jd.Game(loss=losses.Interval(1), delta=1, running_cost=0.5)
    for solver in (solvers.ClosedForm(), solvers.ImplicitUpwind()):
        with pytest.raises(ValueError, match="cannot take running_cost"):
            jd.value(game, solver)
    assert jd.value(game) == pytest.approx(interval(1, 1) + 0.5, abs=1e-6)
    with pytest.raises(ValueError, match="must return a scalar"):
        jd.Game(loss=CLIPPED, delta=lambda s, t: s, diffusion=np.eye(2))
    with pytest.raises(ValueError, match=r"running_cost must be a function of \(s, t\)"):
        jd.Game(loss=CLIPPED, delta=1, running_cost=lambda s: s)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"delta": lambda s, t: 1 - s}, "delta is negative"),
        exhaustive({"running_cost": lambda s, t: jnp.sqrt(s + 2)}, "running_cost is NaN"),
        exhaustive({"diffusion": lambda s, t: 1 + s}, "diffusion is negative"),
        exhaustive({"drift": lambda s, t: s**3}, "too far for any grid"),
        exhaustive({"drift": lambda s, t: -3000 * s}, "too large for a grid"),
        exhaustive({"running_cost": lambda s, t: jnp.exp(-(((t - 0.4) / 0.002) ** 2))}, "too fast in time"),
        exhaustive({"stopping": 1e6}, "rate of stopping is too large"),
        exhaustive({"running_cost": lambda s, t: s[0], "diffusion": np.eye(4)}, "not the same in every direction"),
    ],
)
def test_a_bad_coefficient_is_refused_with_its_cause(terms, message, monkeypatch):
    # A finer grid mends some of these, and the cause is what is left once none is affordable.
    monkeypatch.setattr("jaxdrift._core.plan._MOST_UPDATES_UNASKED", 0)
    loss = losses.Ball(1) if np.ndim(terms.get("diffusion")) else losses.Interval(1)
    with pytest.raises(ValueError, match=message):
        jd.value(jd.Game(**{"loss": loss, "delta": 1} | terms))


@pytest.mark.exhaustive
def test_a_function_is_read_afresh_in_each_call():
    scale = [1.0]
    game = jd.Game(loss=losses.Interval(1), delta=1, running_cost=lambda s, t: scale[0] * t)
    first, scale[0] = jd.value(game), 3.0
    assert jd.value(game) - first == pytest.approx(1, abs=1e-7)

    def value(cost):
        return jd.value(jd.Game(loss=losses.Interval(1), delta=1, running_cost=lambda s, t: cost * t))

    assert jax.grad(value)(2.0) == pytest.approx(0.5, abs=1e-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "cost", [lambda s, t: jnp.maximum(-s[0], 0), lambda s, t: jnp.maximum(s[2] - 0.95 * (s @ s) ** 0.5, 0)]
)
def test_the_ray_refuses_a_cost_that_lies_to_one_side(cost):
    with pytest.raises(ValueError, match="not the same in every direction"):
        jd.value(jd.Game(loss=losses.Ball(1), delta=0.3, diffusion=np.eye(5), running_cost=cost))
