"""The stages of a step on a grid whose coefficients vary by cell; see stages.h. Lengths are in cells, and the step's
duration is multiplied in."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._calculus.blocks import shifted
from jaxdrift._calculus.kinks import magnitude, softened
from jaxdrift._games.hamiltonian import Hamiltonian
from jaxdrift._games.stopping import stop_or_go_on
from jaxdrift._native.chain import Stage
from jaxdrift._pde.grid import without_ghosts
from jaxdrift._pde.stencil import Inner, Padded, diagonal, differences
from jaxdrift._validation.arrays import Scalar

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
