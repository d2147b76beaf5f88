"""Each family of solver, compiled for an H100 by XLA's own compiler. scripts/test_h100 runs these, with no card.

They are in float32, where a product could fall to TF32.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift.solvers import ExplicitUpwind, HighOrder, ImplicitUpwind, Radial, Recursion, Sampled
from jaxdrift.solvers._grid import euler
from jaxdrift.solvers._lattice import backward
from tests.h100 import compiling

pytestmark = pytest.mark.usefixtures("float32")
DELTAS = np.linspace(0, 1, 256, dtype=np.float32)


def line(delta, **terms):
    return jd.Game(loss=jd.losses.PiecewiseConstant([-0.62, 1.24], [1, 0, 3]), delta=delta, **terms)


def box(delta, dimension):
    return jd.Game(loss=jd.losses.Box(1), delta=delta, steps=jd.steps.regular(dimension))


def ball(delta):
    return jd.Game(loss=jd.losses.Ball(1), delta=delta, steps=jd.steps.regular(4))


def compiled(function, *arguments):
    """The text of the program, which calls no host and keeps its precision."""
    lowered = compiling.lowered(function, *arguments)
    assert compiling.callbacks(lowered.as_text()) == []
    assert compiling.products_in_tf32(lowered.as_text()) == []
    return lowered.compile().as_text()


# A game for each δ, its solver, and the budgets of launches for the value and for the gradient.
# They leave about a quarter to spare, for other versions of XLA.
FAMILIES = {
    "line kernel": (lambda delta: line(delta).discretize(2001), Recursion(backend="native"), 15, 20),
    "grid kernel": (line, HighOrder(backend="native"), 15, 25),
    "line": (lambda delta: line(delta).discretize(100), Recursion(backend="jax"), 85, 290),
    "plane": (lambda delta: box(delta, 2).discretize(16), Recursion(backend="jax"), 80, 150),
    "three steps": (lambda delta: line(delta, steps=np.array([-1, 0, 1])).discretize(16), Recursion(), 80, 790),
    "HighOrder": (line, HighOrder(33, backend="jax"), 130, 530),
    "terms": (lambda delta: line(delta, stopping=1, running_cost=lambda s, t: jnp.cos(s)), ExplicitUpwind(17), 35, 95),
    "variances": (lambda delta: line(delta, diffusion=[[[0.5]], [[1]]]), ExplicitUpwind(17), 30, 100),
    "ImplicitUpwind": (line, ImplicitUpwind(17), 100, 240),
    "Radial": (ball, Radial(33), 300, 1100),
    "ClosedForm": (lambda delta: jd.Game(loss=jd.losses.Square(), delta=delta), None, 15, 20),
    "classes": (lambda delta: jd.games.multiclass(4, delta=delta, rounds=9), None, 110, 330),
    "experts": (lambda rate: jd.games.experts(3, stopping=rate, rounds=9), None, 110, 530),
    "limit of classes": (lambda delta: jd.games.multiclass(3, delta=delta, norm=2), HighOrder(9), 620, 1600),
    "Sampled": (ball, Sampled(iterations=10, paths=512), 19000, 23000),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_value_and_its_gradient_keep_to_their_budgets(family):
    game, solver, *budgets = FAMILIES[family]

    def value(delta):
        return jd.value(game(delta), solver)

    for function, budget, calls in zip((value, jax.grad(value)), budgets, (1, 2), strict=True):
        program = compiled(function, DELTAS[1])
        assert compiling.launches(program) <= budget
        assert program.count('custom_call_target="jaxdrift_cuda') == (calls if "kernel" in family else 0)


@pytest.mark.parametrize(
    ("solved", "most"),
    [
        (lambda delta: jd.value(line(delta), HighOrder(backend="jax")), 1.5),
        (lambda delta: jd.value(box(delta, 3), HighOrder()), 1.5),
        (lambda delta: jd.value(line(delta).discretize(2001), Recursion(backend="jax")), 2.5),
        (lambda delta: jd.solve(line(delta), HighOrder(backend="jax"), times=[0.5]), 4),
        (lambda delta: jd.solve(line(delta).discretize(2001), Recursion(backend="jax"), times=[9]), 4),
    ],
    ids=["line", "space", "rounds", "kept times", "kept rounds"],
)
def test_the_launches_of_a_step_in_jax(solved, most, monkeypatch):
    steps, march = [], euler.march

    def counting(advance, state, keep, count=None, **options):
        steps.append(keep[-1] if count is None else count)
        return march(advance, state, keep, count, **options)

    monkeypatch.setattr(euler, "march", counting)
    monkeypatch.setattr(backward, "march", counting)
    launches = compiling.launches(compiled(jax.vmap(solved), DELTAS[:16]))
    assert sum(steps) / 10 < launches <= most * sum(steps)


def test_five_experts_take_blocks_that_are_sized_for_the_card():
    program = compiled(lambda scale: scale * jd.value(jd.games.experts(5, rounds=100)), DELTAS[1])
    assert compiling.launches(program) <= 6000


def test_the_readers_see_a_callback_a_product_in_tf32_and_a_loop():
    def careless(matrix):
        jax.debug.callback(print, matrix)
        return matrix @ matrix

    matrix = np.ones((8, 8), np.float32)
    source = jax.jit(careless).lower(matrix).as_text()
    assert (len(compiling.callbacks(source)), len(compiling.products_in_tf32(source))) == (1, 1)
    loop = compiled(lambda matrix: jax.lax.fori_loop(0, 100, lambda _, each: jnp.cos(each), matrix), matrix)
    assert compiling.launches(loop) >= 100
