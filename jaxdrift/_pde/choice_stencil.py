"""An Euler step back in time, where the adversary picks the best of several diffusions."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdrift._calculus.kinks import largest, magnitude, softened
from jaxdrift._calculus.linear import combine
from jaxdrift._pde.grid import with_ghosts, without_ghosts
from jaxdrift._pde.stencil import Inner, Padded, Stencil
from jaxdrift._validation.arrays import Scalar

# Up to this many matrices are terms of one formula. More are a loop.
_UNROLLED = 4


def softening(rates: Float[Array, "choices pairs"]) -> Scalar:
    """On a line the choice switches between nodes, which leaves an error that does not extrapolate unless the switch is
    averaged over a cell. That is not monotone, so its share fades out before the least variance stops smoothing."""
    least, most = jax.lax.stop_gradient((rates.min(), rates.max()))
    return jnp.minimum(6 * least / jnp.where(most > 0, most, 1), 1)


def widened(losses: Inner, share: Scalar) -> Inner:
    """A jump blurred to twice the usual width. Where it falls in its cell then matters a tenth as much."""

    def blur(_: int, losses: Inner) -> Inner:
        return losses + share / 4 * jnp.diff(with_ghosts(losses), 2)

    return jax.lax.fori_loop(0, 10, blur, losses)


class ChoiceStencil(eqx.Module):
    """`rates` multiply the second differences at the `offsets`, for each D. `drift` is the upwind step of the rest."""

    rates: Float[Array, "choices pairs"]
    offsets: Int[Array, "choices pairs d"]
    drift: Stencil
    ghosts: int = eqx.field(static=True)
    soften: bool = eqx.field(static=True)

    def change(self, padded: Padded) -> Inner:
        """What the step adds, at all but the outer layers of `ghosts`."""
        spreading = self._on_line(padded) if padded.ndim == 1 else self._in_space(padded)
        return spreading + self.drift.change(without_ghosts(padded, self.ghosts - 1))

    def _on_line(self, padded: Padded) -> Inner:
        bend, least, most = (padded[2:] + padded[:-2]) - 2 * padded[1:-1], self.rates.min(), self.rates.max()
        size = magnitude(bend)
        if self.soften:
            beside = with_ghosts(bend)
            size = softened(bend, softening(self.rates) * magnitude(beside[2:] - beside[:-2]) / 2)
        return (least + most) / 2 * bend + (most - least) / 2 * size

    def _in_space(self, padded: Padded) -> Inner:
        middle = without_ghosts(padded, self.ghosts)

        def at(offset: Int[Array, " d"]) -> Inner:
            return jax.lax.dynamic_slice(padded, list(self.ghosts + offset), middle.shape, allow_negative_indices=False)

        def spreading(rates: Any, offsets: Any) -> Inner:
            return combine(rates, [(at(offset) + at(-offset)) - 2 * middle for offset in offsets])

        if len(self.rates) <= _UNROLLED:
            return largest([spreading(*choice) for choice in zip(self.rates, self.offsets, strict=True)])
        first, rest = spreading(self.rates[0], self.offsets[0]), (self.rates[1:], self.offsets[1:])
        return jax.lax.scan(lambda best, choice: (jnp.maximum(best, spreading(*choice)), None), first, rest)[0]
