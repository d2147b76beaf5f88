"""The local rule of the continuous game: H in ∂φ/∂τ + H = 0, which for PDE (12) is ½ tr(D∇²φ) − δ‖−∇φ‖."""

from collections.abc import Sequence

import equinox as eqx
from jaxtyping import Array, Float

from jaxdrift._calculus.linear import combine
from jaxdrift._validation.arrays import Matrix, Point, Scalar
from jaxdrift.norms._base import Components, VouchedNorm

Values = Float[Array, "*points"]


class Hamiltonian(eqx.Module):
    """H along axes in which D is diagonal. `to_weights` takes the slopes along them to w = −∇φ."""

    diffusivity: Point
    delta: Scalar
    norm: VouchedNorm
    to_weights: Matrix

    def __call__(self, slopes: Components, hessian: Sequence[Components]) -> Values:
        weights = [combine(row, slopes) for row in self.to_weights]
        return self._spreading(hessian) - self.delta * self.norm._of(weights)

    def cell_mean(self, slopes: Components, hessian: Sequence[Components]) -> Values:
        """H with its kinks averaged over a cell of unit size."""
        return self._spreading(hessian) - self.delta * self.norm._cell_mean(self.to_weights, slopes, hessian)

    def _spreading(self, hessian: Sequence[Components]) -> Values:
        return combine(self.diffusivity, [row[axis] for axis, row in enumerate(hessian)])

    def top_speed(self) -> Point:
        """The fastest that sheep can drift along each axis, which bounds H's derivative in the slope."""
        return self.delta * self.norm._either_way(self.to_weights.T)

    def line_speeds(self) -> tuple[Scalar, Scalar]:
        """In one dimension H is diffusivity·φ″ − downhill·|φ′| − steady·φ′, for this (downhill, steady)."""
        odd, even = self.norm._on_line(self.to_weights[0, 0])
        return self.delta * even, self.delta * odd

    def times(self, duration: Scalar) -> "Hamiltonian":
        return Hamiltonian(duration * self.diffusivity, duration * self.delta, self.norm, self.to_weights)

    def with_viscosity(self, viscosity: Point) -> "Hamiltonian":
        return Hamiltonian(self.diffusivity + viscosity, self.delta, self.norm, self.to_weights)
