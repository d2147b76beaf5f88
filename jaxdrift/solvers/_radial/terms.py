"""A game's functions along a ray. They must be the same along every ray, which is checked."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._numerics.arrays import Flag, Point, Scalar, epsilon, float_type
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.modules import changed
from jaxdrift.games._terms import FunctionTerm
from jaxdrift.solvers._grid.coefficients import on_grid, unless_it_moves_a_jump
from jaxdrift.solvers._grid.extent import is_sound, soundness_checks
from jaxdrift.solvers._grid.grid import Grid

Radii = Float[Array, "*radii"]


def _directions(dimension: int) -> Float[np.ndarray, "count d"]:
    """Up to 64 axes, the diagonal and eight in general position, each both ways."""
    axes = np.eye(dimension)[np.linspace(0, dimension - 1, min(dimension, 64)).astype(int)]
    rays = np.vstack([axes, np.ones(dimension), np.random.default_rng(0).normal(size=(8, dimension))])
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    return np.vstack([rays, -rays]).astype(float_type())


def along_ray(coefficient: FunctionTerm, radii: Radii, time: Scalar) -> Radii:
    """Its value, or for a vector its part outwards."""
    axis = np.eye(coefficient.dimension, dtype=float_type())[0]
    values = coefficient.sample(radii[..., None] * axis.reshape((1,) * radii.ndim + (-1,)), time)
    return values[..., 0] if coefficient.shape else values


def as_profile(coefficient: FunctionTerm) -> FunctionTerm:
    """The same as a function of the radius."""
    return changed(coefficient, function=jax.tree_util.Partial(_at_radius, coefficient), dimension=1, shape=())


def _at_radius(coefficient: FunctionTerm, radius: Point, time: Scalar) -> Scalar:
    return along_ray(coefficient, abs(radius[0]), time)


def on_ray(coefficient: FunctionTerm, grid: Grid, time: Scalar) -> Float[Array, " cells"]:
    """At the nodes of a grid along the ray. A step of the ray's is too long to be sure of a jump in time."""
    values, has_jump = on_grid(as_profile(coefficient), grid, lambda radii: radii, time)
    return values + unless_it_moves_a_jump(coefficient, has_jump | ("t" in coefficient.jumps))


def probe_functions(problem: LimitProblem, radii: Float[Array, " radii"]) -> dict[str, tuple[Flag, Flag]]:
    """For each function, whether it is sound and whether it is symmetric."""
    return {name: _probe(name, function, radii) for name, function in problem.functions.items()}


def _probe(name: str, function: FunctionTerm, radii: Float[Array, " radii"]) -> tuple[Flag, Flag]:
    times = jnp.asarray(np.arange(0.5, 16) / 16 if "t" in function.reads else [0.5])
    profile = jax.vmap(along_ray, (None, None, 0))(function, radii, times)

    def along(ray: Point) -> tuple[Flag, Scalar]:
        values = jax.vmap(function.sample, (None, 0))(radii[:, None] * ray[None], times)
        expected = profile[..., None] * ray[None, None] if function.shape else profile
        return is_sound(name, values), abs(values - expected).max()

    sound, gaps = jax.lax.map(along, _directions(function.dimension))
    return sound.all(), gaps.max() <= epsilon() ** 0.6 * abs(profile).max()


def function_checks(verdicts: dict[str, tuple[Flag, Flag]]) -> Iterator[Check]:
    yield from soundness_checks({name: sound for name, (sound, _) in verdicts.items()})
    for name, (_, is_symmetric) in verdicts.items():
        yield Check(
            is_symmetric,
            f"Radial cannot take this {name}, which is not the same in every direction from the origin; in d = 2 or 3 "
            "use solvers.HighOrder()",
        )
