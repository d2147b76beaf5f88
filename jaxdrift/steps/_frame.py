"""Where a step set's lattice lies in space."""

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._calculus.linear import dot, inverse
from jaxdrift._validation.arrays import Matrix, Point, Scalar, epsilon, namespace, peek
from jaxdrift.norms._gauges import Norm
from jaxdrift.steps._lattice import Lattice

Steps = Float[Array, "k d"]


class Frame(eqx.Module):
    """The affine map from lattice coordinates to steps.

    Solvers read the steps only through it, which projects their gradient on the changes that keep the lattice.
    """

    lattice: Lattice = eqx.field(static=True)
    basis: Matrix
    inverse_basis: Matrix
    mean_step: Point

    def __init__(self, lattice: Lattice, steps: Steps):
        self.lattice = lattice
        self.basis = dot(lattice.fit[1:], steps).T
        self.inverse_basis = inverse(self.basis)
        self.mean_step = steps.mean(0)

    @property
    def steps(self) -> Steps:
        return self.mean_step + dot(self.lattice.offsets - self.lattice.offsets.mean(0), self.basis.T)

    @property
    def standstill(self) -> Point:
        """The lattice coordinates of a step of zero."""
        return self.lattice.offsets.mean(0) - dot(self.inverse_basis, self.mean_step)

    def displacement(self, cells: Int[Array, "*batch d"], rounds: int | Int[Array, ""]) -> Float[Array, "*batch d"]:
        """How far a sheep has moved when the coordinates of its `rounds` steps add up to `cells`."""
        # Centring in integers avoids cancellation between terms that grow with the rounds.
        count = len(self.lattice.offsets)
        centred = (count * cells - rounds * self.lattice.offsets.sum(0)).astype(self.basis.dtype) / count
        return rounds * self.mean_step + dot(centred, self.basis.T)

    def cells(self, displacement: Float[Array, "*batch d"], rounds: int | Int[Array, ""]) -> Float[Array, "*batch d"]:
        """The inverse of `displacement`, before rounding."""
        return dot(displacement, self.inverse_basis.T) + rounds * self.standstill

    def rounding(self, start: Point, position: Float[Array, "*batch d"], rounds: int | Array) -> Float[Array, "*batch"]:
        """A bound on the rounding error of a position, that of the steps themselves included."""
        return epsilon() * (8 * (abs(start).max() + abs(position).max(-1)) + 2 * rounds * abs(self.basis).max())

    def drift_limits(self, norm: Norm) -> tuple[Scalar, Scalar]:
        """The least and the largest δ for which the convex hull of the steps holds every drift of size δ.

        The largest is the exact δ₀. The paper's Theorem 1 gives a bound that holds only for unit regular sets.
        """
        offsets, normals = self.lattice.facets[:, 0], self.lattice.facets[:, 1:]
        room = offsets + dot(normals, self.standstill)
        needed = norm._of_rows(-dot(normals, self.inverse_basis))
        needed = peek(needed) if isinstance(room, np.ndarray) else needed
        xp = namespace(room, needed)
        room = xp.where(abs(room) < 16 * epsilon() * float(abs(self.lattice.facets).max()), 0, room)
        ratio = room / xp.where(needed == 0, 1, needed)
        largest = xp.where(needed > 0, ratio, xp.where((needed == 0) & (room < 0), -np.inf, np.inf))
        return xp.where(needed < 0, ratio, 0).max(initial=0), largest.min()
