"""An Euler step back in time, where the adversary picks the best of several diffusions."""

import itertools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._native.chain import Chain, Stage
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.kinks import largest, magnitude, softened, tie
from jaxdrift._numerics.linear import combine, shifted
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.solvers._grid.directions import LONGEST
from jaxdrift.solvers._grid.grid import with_ghosts, without_ghosts
from jaxdrift.solvers._grid.stencil import Inner, Padded, Stencil, differences, for_step

Rates = Float[Array, "choices pairs"]
Offsets = Float[Array, "choices pairs d"]

# Up to this many matrices are terms of one formula. More are a loop.
_UNROLLED = 4


def softening(rates: Rates) -> Scalar:
    """On a line the choice switches between nodes, which leaves an error that does not extrapolate unless the switch is
    averaged over a cell. That is not monotone, so its share fades out before the least variance stops smoothing."""
    least, most = jax.lax.stop_gradient((rates.min(), rates.max()))
    return jnp.minimum(6 * least / jnp.where(most > 0, most, 1), 1)


def widened(losses: Inner, share: Scalar) -> Inner:
    """A jump blurred to twice the usual width. Where it falls in its cell then matters a tenth as much."""

    def blur(_: int, losses: Inner) -> Inner:
        return losses + share / 4 * jnp.diff(with_ghosts(losses), 2)

    return jax.lax.fori_loop(0, 10, blur, losses)


class LineChoiceStencil(Stencil):
    """The Hamiltonian holds the rate midway between the least and the greatest, which lie `half_range` from it. The
    switch between them is averaged over this share of a cell: its `softening`."""

    half_range: Scalar
    softening: Scalar
    ghosts: ClassVar[int] = 2

    @property
    def kernel(self) -> str:
        return "line choice"

    def change(self, padded: Padded) -> Inner:
        (slope,), ((bend,),) = differences(without_ghosts(padded))
        change_in_bend = (padded[4:] - padded[:-4]) - 4 * slope
        size = softened(bend, self.softening / 2 * magnitude(change_in_bend))
        return self.hamiltonian([slope], [bend], widest=self.half_range * size)


class Widest(Stage):
    """It adds the greatest spreading of any D. For each, `rates` multiply the second differences at the `offsets`,
    which are whole numbers of cells."""

    rates: Rates
    offsets: Offsets
    scalars: ClassVar = ("rates", "offsets")
    ghosts: ClassVar = LONGEST

    @property
    def kernel(self) -> str:
        return "widest"

    def after(self, later: Padded, before: Inner) -> Inner:
        if len(self.rates) > _UNROLLED:
            return before + _widest_of_many(later, self.rates, self.offsets)
        return before + largest([_spreading(later, *choice) for choice in zip(self.rates, self.offsets, strict=True)])


class VaryingWidest(Stage):
    """The same with rates for each cell: along each axis, and then along the two diagonals of each pair of axes."""

    rates: Float[Array, "choices pairs *inner"]
    ghosts: ClassVar = 1

    @property
    def kernel(self) -> str:
        return "varying widest"

    def after(self, later: Padded, before: Inner) -> Inner:
        units = np.eye(later.ndim, dtype=int)
        offsets = [*units, *(one + sign * other for one, other in itertools.combinations(units, 2) for sign in (1, -1))]
        bends = [
            (shifted(later, 1 + each, 2) + shifted(later, 1 - each, 2)) - 2 * without_ghosts(later) for each in offsets
        ]
        return before + largest([combine(rates, bends) for rates in self.rates])


def choice_stencil(
    drift: Hamiltonian, rates: Rates, offsets: Offsets, duration: Scalar, *, soften: bool
) -> Stencil | Chain[Stencil]:
    """`drift` is H with no diffusion, and `rates` are for a unit of time."""
    if (d := offsets.shape[-1]) > 1:
        stages = (Widest(duration * rates, offsets),)
        return Chain(Stencil(for_step(drift.upwind(), duration)), stages, jnp.zeros((1, d)), jnp.zeros(d), (0,) * d)
    least, most = rates.min(), rates.max()
    midway = Hamiltonian(((least + most) / 2)[None], drift.delta, drift.norm, drift.to_weights)
    share = softening(rates) if soften else jnp.zeros_like(duration)
    return LineChoiceStencil(for_step(midway.upwind(), duration), duration * (most - least) / 2, share)


def _spreading(padded: Padded, rates: Float[Array, " pairs"], offsets: Float[Array, "pairs d"]) -> Inner:
    middle = without_ghosts(padded, LONGEST)

    def at(offset: Float[Array, " d"]) -> Inner:
        corner = LONGEST + offset.astype(int)
        return jax.lax.dynamic_slice(padded, list(corner), middle.shape, allow_negative_indices=False)

    return combine(rates, [(at(offset) + at(-offset)) - 2 * middle for offset in offsets])


def _extremes(padded: Padded, rates: Rates, offsets: Offsets) -> tuple[Inner, Inner]:
    """The least and the greatest spreading of any choice."""

    def include(extremes: tuple[Inner, Inner], choice: tuple[Array, Array]) -> tuple[tuple[Inner, Inner], None]:
        spreading = _spreading(padded, *choice)
        return (jnp.minimum(extremes[0], spreading), jnp.maximum(extremes[1], spreading)), None

    first = _spreading(padded, rates[0], offsets[0])
    return jax.lax.scan(include, (first, first), (rates[1:], offsets[1:]))[0]


@jax.custom_jvp
def _widest_of_many(padded: Padded, rates: Rates, offsets: Offsets) -> Inner:
    """As with `largest`, tied choices share the derivative equally."""
    return _extremes(padded, rates, offsets)[1]


@_widest_of_many.defjvp
def _widest_tangent(primals: tuple[Padded, Rates, Offsets], tangents: tuple[Array, ...]) -> tuple[Inner, Inner]:
    (padded, rates, offsets), (least, most) = primals, _extremes(*jax.lax.stop_gradient(primals))
    threshold = most - tie([least, most])

    def total_of_best(padded: Padded, rates: Rates) -> tuple[Inner, Inner]:
        def include(sums: tuple[Inner, Inner], choice: tuple[Array, Array]) -> tuple[tuple[Inner, Inner], None]:
            spreading = _spreading(padded, *choice)
            is_best = (spreading >= threshold).astype(most.dtype)
            return (sums[0] + is_best * spreading, sums[1] + is_best), None

        return jax.lax.scan(include, (jnp.zeros_like(most), jnp.zeros_like(most)), (rates, offsets))[0]

    (_, count), (change, _) = jax.jvp(total_of_best, (padded, rates), tangents[:2])
    return _widest_of_many(*primals), change / jnp.maximum(count, 1)
