"""An Euler step back in time by centred differences, and the stages that follow it where coefficients vary by cell.

Centred differences are of second order, and monotone while the cell Péclet number is at most 1. Lengths are in cells,
and the step's duration is multiplied in. The leaves of each class are the fields of its kernel in `_native/rules`.
"""

import itertools
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._native.chain import Chain, Stage
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.kinks import magnitude, overlap, softened
from jaxdrift._numerics.linear import shifted
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._stopping import stop_or_go_on
from jaxdrift.solvers._grid.grid import Grid, without_ghosts

Padded = Float[Array, "*outer"]
Inner = Float[Array, "*inner"]


class Stencil(eqx.Module):
    """`hamiltonian` is in cells, and has the step's duration multiplied in. The step reads `ghosts` cells each way."""

    hamiltonian: Hamiltonian
    ghosts: ClassVar[int] = 1

    @property
    def kernel(self) -> str:
        is_line = self.hamiltonian.to_weights is None
        return "line stencil" if is_line else f"plane stencil {self.hamiltonian.norm._kernel}"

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
            mean_norm = softened_slope(slopes[0], hessian[0][0], self.peclet)
        else:
            assert to_weights is not None
            mean_norm = self.hamiltonian.norm._cell_mean(to_weights, slopes, hessian)
        return self.hamiltonian(slopes, diagonal(hessian), mean_norm=mean_norm)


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
