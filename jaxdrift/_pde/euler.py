"""Explicit steps on a stack of grids."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._games.continuous import Game
from jaxdrift._native.library import Target
from jaxdrift._native.primitive import Course
from jaxdrift._pde.grid import Grid, with_ghosts, without_ghosts
from jaxdrift._pde.stencil import Inner, Padded, stencil_for
from jaxdrift._pde.timetable import Timetable
from jaxdrift._schemes.loop import march, march_natively, rule_at
from jaxdrift._validation.arrays import Scalar

Snapshots = Float[Array, "levels times *grid"]


def stencils_for(game: Game, grids: Grid, times: Timetable, **kind: bool) -> Any:
    """A stencil for each grid and each period."""

    def stencil(grid: Grid, duration: Scalar, delta: Scalar) -> Any:
        return stencil_for(game._hamiltonian(grid.spacing, delta), duration, **kind)

    return jax.vmap(jax.vmap(stencil, (None, 0, 0)))(grids, times.durations, times.deltas)


def euler_steps(
    stencils: Any,
    potentials: Float[Array, "levels *grid"],
    sizes: tuple[int, ...],
    times: Timetable,
    *,
    target: Target | None,
    reversible: bool,
) -> Snapshots:
    """The potential at each snapshot. `sizes` are the cells that the levels use, from the centre to the edge."""
    keep, dimension, centre = times.keep, potentials.ndim - 1, potentials.shape[1] // 2

    def definition(course: Course, potentials: Array, stencils: Any) -> Snapshots:
        def on_level(level: int) -> Float[Array, "times *grid"]:
            own = jax.tree.map(lambda leaf: leaf[level], stencils)
            return _on_level(own, potentials[level], centre - sizes[level], course.ends[level], keep[level])

        return jnp.stack([on_level(level) for level in range(len(sizes))])

    corners = np.full((len(sizes), 1 + keep.shape[1], dimension), -centre)
    cones = np.array([[[0, size, size, 0]] * dimension for size in sizes])
    course = Course(times.ends, keep, corners, cones)  # type: ignore[arg-type]
    if target is None:
        return definition(course, potentials, stencils)
    return march_natively(
        definition, course, potentials, stencils, target=target, steps=int(keep.max()), reversible=reversible
    )


def _on_level(stencils: Any, potential: Inner, unused: int, ends: Any, keep: np.ndarray) -> Float[Array, "times *grid"]:
    def step(padded: Padded, done: Array) -> Padded:
        return with_ghosts(without_ghosts(padded) + rule_at(stencils, ends, done).change(padded))

    snapshots = march(step, with_ghosts(without_ghosts(potential, unused)), keep.tolist())
    return jax.vmap(lambda padded: with_ghosts(without_ghosts(padded), unused))(snapshots)
