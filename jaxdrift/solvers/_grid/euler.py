"""Euler steps back in time by centred differences, and the stages that follow each where coefficients vary by cell.

Centred differences are of second order, and monotone while the cell Péclet number is at most 1. Lengths are in cells,
and the step's duration is multiplied in. The leaves of each class are the fields of its kernel in `_native/rules`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._core.loop import Timetable, march, rule_at, run_loop
from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.stopping import stop_or_go_on
from jaxdrift._native.chain import Chain, Stage, parts_of
from jaxdrift._native.primitive import LoopBounds
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import EitherArray, Point, Scalar
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift._numerics.kinks import magnitude, overlap, softened
from jaxdrift._numerics.linear import inverse, shifted
from jaxdrift._numerics.platforms import by_platform
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.solvers._grid.grid import Grid, with_ghosts, without_ghosts

Padded = Float[Array, "*outer"]
Inner = Float[Array, "*inner"]


class Stencil(eqx.Module):
    """`hamiltonian` is in cells, and has the step's duration multiplied in. The step reads `ghosts` cells each way."""

    hamiltonian: Hamiltonian
    ghosts: ClassVar[int] = 1

    @property
    def kernel(self) -> str:
        is_line = self.hamiltonian.to_weights is None
        return "line stencil" if is_line else f"plane stencil {self.hamiltonian.norm.kernel}"

    def change(self, padded: Padded) -> Inner:
        """What the step adds, at all but the ghost cells."""
        slopes, hessian = differences(padded)
        return self.hamiltonian(slopes, diagonal(hessian))


Rule = Stencil | Chain[Stencil]


class SoftenedStencil(Stencil):
    """Each kink of the norm is averaged over a cell. That makes the error regular in the spacing wherever the kink
    falls, and gives second derivatives the kink's share. On a line it needs the cell's `peclet` number."""

    peclet: Scalar | None

    @property
    def kernel(self) -> str:
        return f"softened {super().kernel}"

    def change(self, padded: Padded) -> Inner:
        (slopes, hessian), to_weights = differences(padded), self.hamiltonian.to_weights
        if self.peclet is not None:
            both = jnp.stack([slopes[0], hessian[0][0]])
            slope, bend = by_platform(lambda is_cpu: _stored(both) if is_cpu else both, cpu=True, gpu=False)
            slopes, hessian, mean_norm = [slope], [[bend]], softened_slope(slope, bend, self.peclet)
        else:
            assert to_weights is not None
            mean_norm = self.hamiltonian.norm.cell_mean(to_weights, slopes, hessian)
        return self.hamiltonian(slopes, diagonal(hessian), mean_norm=mean_norm)


def _stored(differences: Array) -> Array:
    """XLA would otherwise work out each cell's second derivatives afresh for every neighbour."""
    return jax.lax.optimization_barrier(differences)


def for_step(hamiltonian: Hamiltonian, duration: Scalar) -> Hamiltonian:
    """H as a stencil holds it."""
    return (hamiltonian.on_line() if len(hamiltonian.diffusivity) == 1 else hamiltonian).times(duration)


def centred_stencil(hamiltonian: Hamiltonian, duration: Scalar) -> Stencil:
    return Stencil(for_step(hamiltonian, duration))


def upwind_stencil(hamiltonian: Hamiltonian, duration: Scalar) -> Stencil:
    return centred_stencil(hamiltonian.upwind(), duration)


def softened_stencil(hamiltonian: Hamiltonian, duration: Scalar) -> Stencil:
    is_line = len(hamiltonian.diffusivity) == 1
    peclet = hamiltonian.on_line().delta / (2 * hamiltonian.diffusivity[0]) if is_line else None
    return SoftenedStencil(for_step(hamiltonian, duration), peclet)


def differences(padded: Padded) -> tuple[list[Inner], list[list[Inner]]]:
    """The centred first and second differences."""

    def at(offset: int | np.ndarray) -> Inner:
        return shifted(padded, np.ones(padded.ndim, int) + offset, 2)

    units = np.eye(padded.ndim, dtype=int)
    hessian = [[(at(unit) + at(-unit)) - 2 * at(0)] * padded.ndim for unit in units]
    for i, j in itertools.combinations(range(padded.ndim), 2):
        along, across = (at(diagonal) + at(-diagonal) for diagonal in (units[i] + units[j], units[i] - units[j]))
        hessian[i][j] = hessian[j][i] = (along - across) / 4
    return [(at(unit) - at(-unit)) / 2 for unit in units], hessian


def diagonal(hessian: list[list[Inner]]) -> list[Inner]:
    return [row[axis] for axis, row in enumerate(hessian)]


def softened_slope(slope: Inner, bend: Inner, peclet: Float[Array, "..."]) -> Inner:
    """|slope| averaged over a cell in one dimension, to one more order than `softened` alone.

    Where the slope changes sign the PDE bends it: it goes like x + peclet·x|x|, in cells. The polynomial is what
    `softened` misses of that curve's average, to first order in the Péclet number; docs/numerics.md derives it.
    """
    u = overlap(slope, magnitude(bend))
    missed = u * u * (-2 / 3 + u * (5 / 3 + u * (-1 / 3 + u * (-1 + u * (4 / 9)))))
    return softened(slope, magnitude(bend)) + peclet * bend * missed


_SHAPES = {1: "line", 2: "plane", 3: "space"}


class VaryingHamiltonian(Stage):
    """It follows a stencil that takes the norm of the weights off each cell, and does nothing else."""

    hamiltonian: Hamiltonian
    dimension: int = eqx.field(static=True)
    ghosts: ClassVar = 1

    @property
    def kernel(self) -> str:
        return f"varying {_SHAPES[self.dimension]}"

    def after(self, later: Padded, before: Inner) -> Inner:
        (slopes, hessian), here = differences(later), without_ghosts(later)
        return here + self.hamiltonian(slopes, diagonal(hessian), mean_norm=here - before)


class VaryingChoice(Stage):
    """What `LineChoiceStencil` adds to the rate midway. The cells widen by the share `skew` from each to the next."""

    softening: Scalar
    half_range: Inner
    skew: Inner
    scalars: ClassVar = ("softening",)
    ghosts: ClassVar = 2

    @property
    def kernel(self) -> str:
        return "varying line choice"

    def after(self, later: Padded, before: Inner) -> Inner:
        (slope,), ((bend,),) = differences(without_ghosts(later))
        width = self.softening / 2 * magnitude((later[4:] - later[:-4]) - 4 * slope)
        return before + self.half_range * softened(bend - self.skew * slope, width)


class Edges(Stage):
    """The adversary may stop between two nodes, at a jump or a kink of the loss. The potential is nearly straight from
    there to the node's other neighbour, so along each axis it is at least a mean of the two."""

    from_edge: Float[Array, "d *inner"]
    from_neighbour: Float[Array, "d *inner"]
    dimension: int = eqx.field(static=True)
    ghosts: ClassVar = 1

    @property
    def kernel(self) -> str:
        return f"{_SHAPES[self.dimension]} edges"

    def after(self, later: Padded, before: Inner) -> Inner:
        for axis, unit in enumerate(np.eye(later.ndim, dtype=int)):
            one, other = shifted(later, 1 + unit, 2), shifted(later, 1 - unit, 2)
            chord = self.from_edge[axis] + self.from_neighbour[axis] * jnp.where(one < other, one, other)
            before = stop_or_go_on(chord, before)
        return before


def chain_on(grid: Grid, first: Stencil, stages: tuple[Stage, ...]) -> Chain[Stencil]:
    d = len(grid.centre)
    return Chain(first, stages, jnp.full((1, d), -float(grid.cells)), jnp.zeros(d), (2 * grid.cells + 1,) * d)


Snapshots = Float[Array, "levels times *grid"]


def plain_hamiltonian(problem: LimitProblem, spacing: Point, delta: Scalar) -> Hamiltonian:
    """The local rule for one D, in cells this many standard deviations wide along the columns of its spread."""
    return Hamiltonian(spacing**-2 / 2, delta, problem.norm, -inverse(problem.noise.spread).T / spacing[None])


def one_diffusion(
    problem: LimitProblem, make: Callable[[Hamiltonian, Scalar], Stencil]
) -> Callable[[Grid, Scalar, Scalar], Stencil]:
    """The stencil for a grid, a duration and a δ, with none of the game's further terms."""
    return lambda grid, duration, delta: make(plain_hamiltonian(problem, grid.spacing, delta), duration)


def euler_steps(
    stencils: Rule,
    potentials: Float[Array, "levels *grid"],
    sizes: tuple[int, ...],
    times: Timetable,
    target: Target | None,
    cones: Float[EitherArray, "levels d 4"] | None = None,
    *,
    constant_levels: int = 0,
) -> Snapshots:
    """The potential at each snapshot. `sizes` are the cells that the levels use, from the centre to the edge.

    A kernel keeps to the `cones`, if the cells outside them change the answers only by rounding. The first
    `constant_levels` serve only the error estimate. They may overflow, which must not reach the answer's derivatives.
    """
    if constant_levels:
        moves = jnp.asarray(np.arange(len(sizes)) >= constant_levels)
        stencils, potentials = jax.vmap(stop_gradient_unless)(moves, (stencils, potentials))
    keep, dimension, centre = times.keep, potentials.ndim - 1, potentials.shape[1] // 2
    steps, is_keep_traced = times.steps, isinstance(keep, jax.Array)

    def definition(bounds: LoopBounds, potentials: Array, stencils: Rule) -> Snapshots:
        def on_level(level: int) -> Float[Array, "times *grid"]:
            own = jax.tree.map(lambda leaf: leaf[level], (stencils, potentials))
            # The bounds have any traced numbers, since this function must close over none.
            kept = jnp.asarray(bounds.keep[level], int) if is_keep_traced else keep[level]
            rule, potential = jax.lax.stop_gradient(own) if level < constant_levels else own
            return _on_level(rule, potential, centre - sizes[level], bounds.ends[level], kept, int(steps[level]))

        return jnp.stack([on_level(level) for level in range(len(sizes))])

    corners = np.full((len(sizes), 1 + keep.shape[1], dimension), -centre)
    cones = np.array([[[0, size, size, 0]] * dimension for size in sizes]) if cones is None else cones
    bounds = LoopBounds(times.ends, keep, corners, cones)
    return run_loop(definition, bounds, potentials, stencils, target, int(steps.max()))


def _on_level(
    stencils: Rule,
    potential: Inner,
    unused: int,
    ends: Int[ArrayLike, " periods"],
    keep: Int[EitherArray, " times"],
    steps: int,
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
            values = stage.in_round(steps - 1 - done).after(without_ghosts(padded, ghosts - stage.ghosts), values)
        return by_platform(lambda pad: pad(values, ghosts), cpu=with_ghosts, gpu=_with_gathered_ghosts)  # type: ignore[operator]

    snapshots = march(step, with_ghosts(without_ghosts(potential, unused), ghosts), keep, steps, is_cheap=True)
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
