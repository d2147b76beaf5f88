"""Explicit steps on a stack of grids."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._core.loop import march, rule_at, run_loop
from jaxdrift._core.timetable import Timetable
from jaxdrift._native.chain import parts_of
from jaxdrift._native.primitive import LoopBounds
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import EitherArray, Scalar
from jaxdrift._numerics.platforms import by_platform
from jaxdrift.games._continuous import Game
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.solvers._grid.grid import Grid, with_ghosts, without_ghosts
from jaxdrift.solvers._grid.stencil import Inner, Padded, Rule, Stencil

Snapshots = Float[Array, "levels times *grid"]


def one_diffusion(
    game: Game, make: Callable[[Hamiltonian, Scalar], Stencil]
) -> Callable[[Grid, Scalar, Scalar], Stencil]:
    """The stencil for a grid, a duration and a δ, with none of the game's further terms."""
    return lambda grid, duration, delta: make(game._hamiltonian(grid.spacing, delta), duration)


def euler_steps(
    stencils: Rule,
    potentials: Float[Array, "levels *grid"],
    sizes: tuple[int, ...],
    times: Timetable,
    target: Target | None,
    cones: Float[EitherArray, "levels d 4"] | None = None,
) -> Snapshots:
    """The potential at each snapshot. `sizes` are the cells that the levels use, from the centre to the edge.

    A kernel keeps to the `cones`, if the cells outside them change the answers only by rounding.
    """
    keep, dimension, centre = times.keep, potentials.ndim - 1, potentials.shape[1] // 2

    def definition(bounds: LoopBounds, potentials: Array, stencils: Rule) -> Snapshots:
        def on_level(level: int) -> Float[Array, "times *grid"]:
            own = jax.tree.map(lambda leaf: leaf[level], stencils)
            return _on_level(own, potentials[level], centre - sizes[level], bounds.ends[level], keep[level])

        return jnp.stack([on_level(level) for level in range(len(sizes))])

    corners = np.full((len(sizes), 1 + keep.shape[1], dimension), -centre)
    cones = np.array([[[0, size, size, 0]] * dimension for size in sizes]) if cones is None else cones
    bounds = LoopBounds(times.ends, keep, corners, cones)
    return run_loop(definition, bounds, potentials, stencils, target, int(keep.max()))


def _on_level(
    stencils: Rule, potential: Inner, unused: int, ends: Int[ArrayLike, " periods"], keep: Int[np.ndarray, " times"]
) -> Float[Array, "times *grid"]:
    def in_use(table: Array) -> Array:
        return table[(..., *[slice(unused, table.shape[-1] - unused)] * potential.ndim)]

    first, stages = parts_of(stencils)
    parts = first, tuple(stage.cut(in_use) for stage in stages)
    ghosts = max([first.ghosts, *(stage.ghosts for stage in stages)])

    def step(padded: Padded, done: Array) -> Padded:
        first, stages = rule_at(parts, ends, done)
        values = without_ghosts(padded, ghosts) + first.change(without_ghosts(padded, ghosts - first.ghosts))
        for stage in stages:
            values = stage.after(without_ghosts(padded, ghosts - stage.ghosts), values)
        return by_platform(lambda pad: pad(values, ghosts), cpu=with_ghosts, gpu=_with_gathered_ghosts)

    snapshots = march(step, with_ghosts(without_ghosts(potential, unused), ghosts), keep.tolist(), is_cheap=True)
    return jax.vmap(lambda padded: with_ghosts(without_ghosts(padded, ghosts), unused))(snapshots)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _with_gathered_ghosts(values: Inner, count: int) -> Padded:
    """`with_ghosts` as one gather, which a GPU fuses with the step. Padding would be a launch of its own."""
    cells = [np.arange(-count, size + count).clip(0, size - 1) for size in values.shape]
    return values.at[np.ix_(*cells)].get(mode="promise_in_bounds", wrap_negative_indices=False)


@_with_gathered_ghosts.defjvp
def _gathered_ghosts_tangent(count: int, primals: tuple[Inner], tangents: tuple[Inner]) -> tuple[Padded, Padded]:
    # A gather's transpose would add in another order on every run.
    return _with_gathered_ghosts(primals[0], count), with_ghosts(tangents[0], count)
