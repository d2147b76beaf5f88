"""Explicit steps on a stack of grids."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._games.continuous import Game
from jaxdrift._native.library import Target
from jaxdrift._native.primitive import Course
from jaxdrift._pde.grid import Grid, with_ghosts, without_ghosts
from jaxdrift._pde.stencil import Inner, Padded, stencil_for
from jaxdrift._schemes.loop import march, march_natively, rule_at

Snapshots = Float[Array, "levels times *grid"]


def stencils_for(game: Game, grids: Grid, durations: Float[Any, "levels periods"], **kind: bool) -> Any:
    """A stencil for each grid and each period."""

    def on_grid(grid: Grid, durations: Float[Array, " periods"]) -> Any:
        hamiltonian = game._hamiltonian(grid.spacing)
        return jax.vmap(lambda duration: stencil_for(hamiltonian, duration, **kind))(durations)

    return jax.vmap(on_grid)(grids, durations)


def euler_steps(
    stencils: Any,
    potentials: Float[Array, "levels *grid"],
    sizes: tuple[int, ...],
    counts: Int[np.ndarray, "levels periods"],
    *,
    target: Target | None,
    reversible: bool,
) -> Snapshots:
    """The potential after each period. `sizes` are the cells that the levels use, from the centre to the edge."""
    ends, dimension, centre = np.cumsum(counts, 1), potentials.ndim - 1, potentials.shape[1] // 2

    def definition(_: Any, potentials: Array, stencils: Any) -> Snapshots:
        def on_level(level: int) -> Float[Array, "times *grid"]:
            own = jax.tree.map(lambda leaf: leaf[level], stencils)
            return _on_level(own, potentials[level], centre - sizes[level], ends[level])

        return jnp.stack([on_level(level) for level in range(len(sizes))])

    if target is None:
        return definition(None, potentials, stencils)
    corners = np.full((len(sizes), 1 + ends.shape[1], dimension), -centre)
    cones = np.array([[[0, size, size, 0]] * dimension for size in sizes])
    course = Course(ends, ends, corners, cones)  # type: ignore[arg-type]
    return march_natively(
        definition, course, potentials, stencils, target=target, steps=int(ends.max()), reversible=reversible
    )


def _on_level(stencils: Any, potential: Inner, unused: int, ends: np.ndarray) -> Float[Array, "times *grid"]:
    def step(padded: Padded, done: Array) -> Padded:
        return with_ghosts(without_ghosts(padded) + rule_at(stencils, ends, done).change(padded))

    snapshots = march(step, with_ghosts(without_ghosts(potential, unused)), ends.tolist())
    return jax.vmap(lambda padded: with_ghosts(without_ghosts(padded), unused))(snapshots)
