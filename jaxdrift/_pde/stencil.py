"""An Euler step back in time, by centred differences of the game's Hamiltonian.

They are of second order, and monotone while the cell Péclet number is at most 1. With `upwind`, a Lax–Friedrichs
viscosity makes them monotone on any grid, at first order; in one dimension that is the upwind difference. With
`soften`, each kink of H is averaged over a cell, which makes the error regular in the spacing wherever the kink falls,
and gives second derivatives the kink's share.
"""

import itertools

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._calculus.blocks import shifted
from jaxdrift._calculus.kinks import magnitude, overlap, softened
from jaxdrift._games.hamiltonian import Hamiltonian
from jaxdrift._validation.arrays import Scalar

Padded = Float[Array, "*outer"]
Inner = Float[Array, "*inner"]


class Stencil(eqx.Module):
    """`hamiltonian` is in cells, and has the step's duration multiplied in."""

    hamiltonian: Hamiltonian
    soften: bool = eqx.field(static=True)

    @property
    def kernel(self) -> str:
        return f"{'softened ' * self.soften}plane stencil {self.hamiltonian.norm._kernel}"

    def change(self, padded: Padded) -> Inner:
        """What the step adds, at all but the outer layer of cells."""
        return (self.hamiltonian.cell_mean if self.soften else self.hamiltonian)(*_differences(padded))


class LineStencil(eqx.Module):
    """The same in one dimension, where any norm comes down to two speeds. It is softened if it has a `peclet`."""

    diffusivity: Scalar
    downhill: Scalar
    steady: Scalar
    peclet: Scalar | None

    @property
    def kernel(self) -> str:
        return "line stencil" if self.peclet is None else "softened line stencil"

    def change(self, padded: Padded) -> Inner:
        (slope,), ((bend,),) = _differences(padded)
        size = magnitude(slope) if self.peclet is None else softened_slope(slope, bend, self.peclet)
        return self.diffusivity * bend - self.downhill * size - self.steady * slope


def stencil_for(
    hamiltonian: Hamiltonian, duration: Scalar, *, upwind: bool = False, soften: bool = False
) -> Stencil | LineStencil:
    if upwind:
        hamiltonian = hamiltonian.with_viscosity(hamiltonian.top_speed() / 2)
    if len(hamiltonian.diffusivity) > 1:
        return Stencil(hamiltonian.times(duration), soften)
    diffusivity, (downhill, steady) = hamiltonian.diffusivity[0], hamiltonian.line_speeds()
    peclet = downhill / (2 * diffusivity) if soften else None
    return LineStencil(duration * diffusivity, duration * downhill, duration * steady, peclet)


def _differences(padded: Padded) -> tuple[list[Inner], list[list[Inner]]]:
    """The centred first and second differences."""

    def at(offset: int | np.ndarray) -> Inner:
        return shifted(padded, np.ones(padded.ndim, int) + offset, 2)

    units = np.eye(padded.ndim, dtype=int)
    hessian = [[(at(unit) + at(-unit)) - 2 * at(0)] * padded.ndim for unit in units]
    for i, j in itertools.combinations(range(padded.ndim), 2):
        along, across = (at(diagonal) + at(-diagonal) for diagonal in (units[i] + units[j], units[i] - units[j]))
        hessian[i][j] = hessian[j][i] = (along - across) / 4
    return [(at(unit) - at(-unit)) / 2 for unit in units], hessian


def softened_slope(slope: Inner, bend: Inner, peclet: Float[Array, "..."]) -> Inner:
    """|slope| averaged over a cell in one dimension, to one more order than `softened` alone.

    Where the slope changes sign the PDE bends it: it goes like x + peclet·x|x|, in cells. The polynomial is what
    `softened` misses of that curve's average, to first order in the Péclet number; docs/numerics.md derives it.
    """
    u = overlap(slope, magnitude(bend))
    missed = u * u * (-2 / 3 + u * (5 / 3 + u * (-1 / 3 + u * (-1 + u * (4 / 9)))))
    return softened(slope, magnitude(bend)) + peclet * bend * missed
