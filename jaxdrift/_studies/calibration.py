"""The `calibrate` function, and its search for a root within a bracket.

Each evaluation is a whole solve. The one bracketing method of optimistix is bisection, which takes 48 of them to
calibrate an edge of a two-sided loss, where this takes 13: nearly four times the wait. SciPy's cannot be traced.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import Numbers, Scalar, all_known, epsilon, show
from jaxdrift._numerics.checks import Check, Status, as_count, as_float, enforce, finite, first_failure
from jaxdrift._numerics.failures import nan_gradient_unless, stop_gradient_unless, unless_failed
from jaxdrift.games import _paths as paths
from jaxdrift.games._common import AbstractGame, as_game, rounds_of
from jaxdrift.games._paths import Recipe
from jaxdrift.solvers._solve import value

Pair = Float[Array, " 2"]

_MOST_EVALUATIONS = 200


class Bracket(NamedTuple):
    """The newest point, the opposite end, and the point last dropped; the function there; and it at the first ends."""

    points: Float[Array, " 3"]
    values: Float[Array, " 3"]
    at_ends: Pair
    evaluations: Int[Array, ""]

    @property
    def root(self) -> Scalar:
        return self.points[jnp.argmin(abs(self.values[:2]))]


def narrow(function: Callable[[Scalar], Scalar], ends: Pair) -> Bracket:
    """Narrow the bracket to rounding by Chandrupatla's method: inverse quadratic steps where they are safe, and
    otherwise bisection. It stops at once if the function is NaN or keeps its sign. The function is compiled once."""

    def least_share(bracket: Bracket) -> Scalar:
        newest, opposite, _ = bracket.points
        return epsilon() * (2 * abs(bracket.root) + epsilon() * abs(ends).max()) / abs(opposite - newest)

    def next_point(bracket: Bracket) -> Scalar:
        (a, b, c), (fa, fb, fc) = bracket.points, bracket.values
        across, up = (a - b) / (c - b), (fa - fb) / (fc - fb)
        quadratic = fa / (fb - fa) * fc / (fb - fc) + (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
        share = jnp.where((up**2 < across) & ((1 - up) ** 2 < 1 - across), quadratic, 0.5)
        return a + jnp.clip(share, least_share(bracket), 1 - least_share(bracket)) * (b - a)

    def step(bracket: Bracket) -> Bracket:
        count = bracket.evaluations
        point = jnp.where(count < 2, ends[jnp.minimum(count, 1)], next_point(bracket))
        value = function(point)
        same_side = (count >= 2) & (jnp.sign(value) == jnp.sign(bracket.values[0]))
        kept = jnp.where(same_side, jnp.array([1, 0]), jnp.array([0, 1]))
        points, values = jnp.append(point, bracket.points[kept]), jnp.append(value, bracket.values[kept])
        return Bracket(points, values, bracket.at_ends.at[count].set(value, mode="drop"), count + 1)

    def go_on(bracket: Bracket) -> Array:
        straddles = jnp.sign(bracket.values[:2]).prod() < 0
        unfinished = straddles & (least_share(bracket) < 0.5) & (bracket.evaluations < _MOST_EVALUATIONS)
        return (bracket.evaluations < 2) | unfinished

    unknown = jnp.zeros(3, ends.dtype)
    return jax.lax.while_loop(go_on, step, Bracket(unknown, unknown, unknown[:2], jnp.zeros((), int)))


def calibrate(
    game: AbstractGame,
    path: str,
    *,
    target: ArrayLike,
    bracket: Numbers,
    rounds: int | None = None,
    solver: Solver | None = None,
) -> Scalar:
    """The number at the dotted `path` for which the game's value equals `target`, between the ends of `bracket`.

    It works under `jit` and `vmap`, and is differentiable in the game and the target by the implicit function theorem.
    If the value does not cross the target in the bracket, or jumps over it, the `ValueError` gives the values; where
    that is traced, the result is NaN. Given `rounds`, a `Game` is discretized last, so that its δ stays unscaled.
    """
    game = as_game(game)
    if paths.read(game, path).size != 1:
        raise ValueError(f"path {path!r} names an array; calibrate one entry, such as '{path}.0'")
    target, ends = as_float(target, "target", ndim=(0,)), as_float(bracket, "bracket", ndim=(1,))
    if len(ends) != 2:
        raise ValueError(f"bracket must be two numbers, not {bracket!r}")
    enforce(finite(target=target, bracket=ends))
    if rounds is not None and rounds_of(game) is not None:
        raise ValueError("rounds discretizes a Game; a DiscreteGame has its own")
    recipe = Recipe((path,), None if rounds is None else as_count(rounds, "rounds"))
    root, found = _calibrate(game, recipe, target, ends, solver)
    if (outcome := all_known((game, target, ends, found))) is not None:
        game, target, ends, found = outcome
        with jax.core.eval_context():
            for point in found.points[:2][jnp.isnan(found.values[:2])]:
                value(_with(game, recipe, point), solver)  # It raises with the cause.
            enforce(_checks(path, target, ends, found))
    return root


def _with(game: AbstractGame, recipe: Recipe, number: Scalar) -> AbstractGame:
    return recipe.finish(recipe.fill(game, [number.reshape(paths.read(game, recipe.paths[0]).shape)]))


@jax.jit(static_argnums=(1, 4))
def _calibrate(
    game: AbstractGame, recipe: Recipe, target: Scalar, ends: Pair, solver: Solver | None
) -> tuple[Scalar, Bracket]:
    def excess_of(game: AbstractGame, target: Scalar) -> Callable[[Scalar], Scalar]:
        return lambda number: value(_with(game, recipe, number), solver) - target

    found = narrow(excess_of(*jax.lax.stop_gradient((game, target))), jax.lax.stop_gradient(ends))
    ok = first_failure(_checks(recipe.paths[0], target, ends, found)) == Status.OK
    excess = excess_of(*stop_gradient_unless(ok, (game, target)))
    root = jax.lax.custom_root(excess, found.root, lambda _, root: root, lambda slope, y: y / slope(jnp.ones_like(y)))
    return unless_failed(ok, root, nan_gradient_unless(ok, (game, target))), found


def _checks(path: str, target: Scalar, ends: Pair, found: Bracket) -> Iterator[Check]:
    yield Check(
        jnp.sign(found.at_ends).prod() <= 0,
        lambda: (
            f"the value does not cross the target {show(target)} in the bracket: it is "
            f"{show(found.at_ends[0] + target)} at {path} = {show(ends[0])}, and {show(found.at_ends[1] + target)} at "
            f"{path} = {show(ends[1])}; widen or move the bracket"
        ),
    )
    # A grid's width moves in steps, which leaves jumps of the size of the solver's error.
    allowed = 1e-4 * abs(target) + 1e3 * epsilon() * abs(found.at_ends).min()
    yield Check(
        abs(found.values[:2]).min() <= allowed,
        lambda: (
            f"the value jumps over the target {show(target)} at {path} = {show(found.root)}, between "
            f"{show(found.values[:2] + target)}; a discrete game's value is a staircase in the position of a jump"
        ),
        Status.NOT_CONVERGED,
    )
