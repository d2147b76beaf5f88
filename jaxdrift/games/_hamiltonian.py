"""The right side of the equation ∂φ/∂θ = H. It is written here and in hamiltonian.h, and every scheme calls it.
What is paid on the way is in stopping.py."""

import dataclasses

import equinox as eqx
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Matrix, Point, Scalar, Values
from jaxdrift._numerics.linear import combine
from jaxdrift.norms._base import Components, Gauge
from jaxdrift.norms._gauges import PNorm


class Hamiltonian(eqx.Module):
    """H = ½ maxₖ tr(Dₖ∇²φ) − δ‖−∇φ‖ + drift·∇φ, in a scheme's own coordinates.

    Attributes:
        diffusivity: The factor of each of the scheme's second differences, whichever D the adversary picks.
        to_weights: Takes the scheme's slopes to w = −∇φ. None if they are ∇φ itself.
        drift: A velocity that every sheep has.
    """

    diffusivity: Float[Array, "bends *#points"]
    delta: Float[Array, "*#points"]
    norm: Gauge
    to_weights: Matrix | None = None
    drift: Float[Array, "d *#points"] | None = None

    def __call__(
        self, slopes: Components, bends: Components, *, widest: Values | None = None, mean_norm: Values | None = None
    ) -> Values:
        """H from a scheme's first and second differences.

        Where the adversary picks the variance, `widest` is the most that a choice adds to the spreading. A scheme that
        averages the kinks of ‖w‖ over a cell gives that as `mean_norm`.
        """
        norm = self.norm.of(self._weights(slopes)) if mean_norm is None else mean_norm
        rate = combine(self.diffusivity, bends) - self.delta * norm
        if widest is not None:
            rate += widest
        if self.drift is not None:
            rate += combine(self.drift, slopes)
        return rate

    def _weights(self, slopes: Components) -> Components:
        if self.to_weights is None:
            return [-slope for slope in slopes]
        return [combine(row, slopes) for row in self.to_weights]

    def top_speed(self) -> Point:
        """The fastest that sheep can drift along each axis, which bounds H's derivative in the slope."""
        assert self.to_weights is not None
        return self.delta * self.norm.either_way(self.to_weights.T)

    def on_line(self) -> "Hamiltonian":
        """The same H in one dimension, where any norm comes down to a multiple of |φ′| and a drift."""
        assert self.to_weights is not None
        odd, even = self.norm.on_line(self.to_weights[0, 0])
        return Hamiltonian(self.diffusivity, self.delta * even, PNorm(1.0), drift=-(self.delta * odd)[None])

    def times(self, duration: Scalar) -> "Hamiltonian":
        drift = None if self.drift is None else duration * self.drift
        return dataclasses.replace(
            self, diffusivity=duration * self.diffusivity, delta=duration * self.delta, drift=drift
        )

    def upwind(self) -> "Hamiltonian":
        """With a Lax–Friedrichs viscosity, which makes centred differences monotone on any grid, at first order. In one
        dimension that is the upwind difference."""
        return dataclasses.replace(self, diffusivity=self.diffusivity + self.top_speed() / 2)
