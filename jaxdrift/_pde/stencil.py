"""An Euler step back in time, by centred differences. They are of second order, and monotone while the cell Péclet
number is at most 1. A stencil's leaves are the fields of its kernel in stencil.h, by name."""

import itertools
from typing import ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._calculus.blocks import shifted
from jaxdrift._calculus.kinks import magnitude, overlap, softened
from jaxdrift._games.hamiltonian import Hamiltonian
from jaxdrift._native.chain import Chain
from jaxdrift._validation.arrays import Scalar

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
