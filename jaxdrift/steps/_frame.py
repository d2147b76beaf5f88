"""Where a step set's lattice lies in space."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._numerics.arrays import Matrix, Point, Scalar, epsilon, namespace, peek, real
from jaxdrift._numerics.linear import beside, dot, inverse
from jaxdrift.norms._base import StructuredNorm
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
        return self.mean_step[None] + dot(self.lattice.offsets - self.lattice.offsets.mean(0), self.basis.T)

    @property
    def zero_step(self) -> Point:
        """The lattice coordinates of a step of zero."""
        return self.lattice.offsets.mean(0) - dot(self.inverse_basis, self.mean_step)

    def displacement(self, cells: Int[Array, "*batch d"], rounds: int | Int[Array, ""]) -> Float[Array, "*batch d"]:
        """How far a sheep has moved when the coordinates of its `rounds` steps add up to `cells`."""
        # Centring in integers avoids cancellation between terms that grow with the rounds.
        count = len(self.lattice.offsets)
        centred = real(count * cells - beside(rounds * self.lattice.offsets.sum(0), cells)) / count
        return beside(real(rounds) * self.mean_step, cells) + dot(centred, self.basis.T)

    def cells(self, displacement: Float[Array, "*batch d"], rounds: int | Int[Array, ""]) -> Float[Array, "*batch d"]:
        """The inverse of `displacement`, before rounding."""
        return dot(displacement, self.inverse_basis.T) + beside(real(rounds) * self.zero_step, displacement)

    def rounding(self, start: Point, move: Float[Array, "*batch d"], rounds: int | Array) -> Float[Array, "*batch"]:
        """A bound on the rounding error of a position this far from the start, that of the steps included."""
        step = abs(self.basis).max()
        # A start such as 0.1 is rounded too. Far from the origin that allowance would swallow whole steps.
        typed = jnp.minimum(16 * epsilon() * abs(start).max(), 1e-3 * step)
        return typed + epsilon() * (8 * abs(move).max(-1) + 2 * step * jnp.asarray(rounds, float))

    def drift_limits(self, norm: StructuredNorm) -> tuple[Scalar, Scalar]:
        """The least and the largest δ for which the convex hull of the steps holds every drift of size δ.

        The largest is the exact δ₀. The paper's Theorem 1 gives a bound that holds only for unit regular sets.
        """
        offsets, normals = self.lattice.facets[:, 0], self.lattice.facets[:, 1:]
        slack = offsets + dot(normals, self.zero_step)
        needed = norm._of_rows(-dot(normals, self.inverse_basis))
        needed = peek(needed) if isinstance(slack, np.ndarray) else needed
        xp = namespace(slack, needed)
        slack = xp.where(abs(slack) < 16 * epsilon() * float(abs(self.lattice.facets).max()), 0, slack)
        ratio = slack / xp.where(needed == 0, 1, needed)
        largest = xp.where(needed > 0, ratio, xp.where((needed == 0) & (slack < 0), -np.inf, np.inf))
        return xp.where(needed < 0, ratio, 0).max(initial=0), largest.min()
