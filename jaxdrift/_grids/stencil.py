"""The right side of PDE (12) on a grid: ∂φ/∂θ = ½ Δφ − δ‖−∇φ‖, with θ = 1 − τ."""

import functools
import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._games.continuous import Game
from jaxdrift._grids.grid import Grid, shifted, with_ghosts
from jaxdrift._numerics.arrays import Matrix, Point, Scalar, epsilon
from jaxdrift._numerics.kinks import largest, magnitude, overlap, softened
from jaxdrift._numerics.linear import combine, dot, inverse, total
from jaxdrift.norms._gauges import Norm, PNorm, Polytope

Padded = Float[Array, "*outer"]
Inner = Float[Array, "*inner"]


class Stencil(eqx.Module):
    """Centred differences, of second order. They are monotone while the cell Péclet number is at most 1.

    With `upwind`, a Lax–Friedrichs viscosity makes them monotone on any grid, at first order; in one dimension that is
    the upwind difference. With `soften`, each kink of the norm is averaged over a cell, which makes the error regular
    in the spacing wherever the kink falls, and gives second derivatives the kink's share.
    """

    delta: Scalar
    norm: Norm
    to_weights: Matrix
    top_speed: Point
    diffusivity: Point
    upwind: bool = eqx.field(static=True)
    soften: bool = eqx.field(static=True)

    def __init__(self, game: Game, grid: Grid, *, upwind: bool = False, soften: bool = False):
        self.delta, self.norm, self.upwind, self.soften = game.delta, game.norm, upwind, soften
        self.to_weights = -inverse(grid.axes).T
        self.top_speed = game.delta * game.norm._either_way(self.to_weights.T)
        self.diffusivity = (grid.spacing**-2 + (self.top_speed if upwind else 0)) / 2

    def rate(self, padded: Padded, duration: Scalar | float = 1.0) -> Inner:
        """`duration` times ∂φ/∂θ, at all but the outer layer of cells."""
        slopes, bends = differences(padded)
        if padded.ndim == 1:
            speeds = self.line_speeds()
            return line_rate(slopes[0], bends[0], self.diffusivity[0], *speeds, duration=duration, soften=self.soften)
        spreading, pull = combine(duration * self.diffusivity, bends), duration * self.delta
        if self.soften:
            return spreading - pull * self._softened_norm(padded, slopes, bends)
        return spreading - pull * self.norm._of([combine(row, slopes) for row in self.to_weights])

    def line_speeds(self) -> tuple[Scalar, ...]:
        """In one dimension, the speed in cells at which sheep drift downhill, and then any steady speed besides."""
        odd, even = self.norm._on_line(self.to_weights[0, 0])
        return (self.delta * even, self.delta * odd) if isinstance(self.norm, Polytope) else (self.delta * even,)

    def euler(self, padded: Padded, duration: Scalar | float) -> Padded:
        """One explicit step back in time."""
        return with_ghosts(_neighbour(padded, 0) + self.rate(padded, duration))

    def _softened_norm(self, padded: Padded, slopes: list[Inner], bends: list[Inner]) -> Inner:
        if isinstance(self.norm, PNorm) and 1 < self.norm.p < math.inf:
            # The only kink is at w = 0.
            width = _largest([unit * bend for unit, bend in zip(self.norm(self.to_weights.T), bends, strict=True)])
            return softened(self.norm._of([combine(row, slopes) for row in self.to_weights]), width)

        # A kink is where a linear form in w vanishes. Its width must be the form's own change across a cell: a common
        # width would add an error of order h wherever the form vanishes on a whole region.
        hessian = _hessian(padded, bends)

        def with_changes(form: Point) -> list[Inner]:
            return [combine(form, fields) for fields in (slopes, *hessian)]

        is_sum = isinstance(self.norm, PNorm) and self.norm.p == 1
        if isinstance(self.norm, Polytope):
            forms = dot(self.norm.vertices, self.to_weights)
        else:
            forms = self.to_weights if is_sum else jnp.concatenate([self.to_weights, -self.to_weights])
        # On such a region the form and its changes are rounding errors, whose ratio would make derivatives erratic.
        sizes = total(map(abs, [*slopes, *bends]))
        floor = jax.lax.stop_gradient(epsilon() ** (2 / 3) * abs(forms).max() * sizes)

        def softened_maximum(first: list[Inner], second: list[Inner]) -> list[Inner]:
            gap, *gap_changes = (a - b for a, b in zip(first, second, strict=True))
            changes = [jnp.where(gap > floor, a, b) for a, b in zip(first[1:], second[1:], strict=True)]
            return [(first[0] + second[0] + softened(gap, _largest([floor, *gap_changes]))) / 2, *changes]

        if is_sum:
            return total(softened(form[0], _largest([floor, *form[1:]])) for form in map(with_changes, forms))
        return functools.reduce(softened_maximum, map(with_changes, forms))[0]


def differences(padded: Padded) -> tuple[list[Inner], list[Inner]]:
    """The centred first and second differences along each axis."""
    centre = _neighbour(padded, 0)
    pairs = [(_neighbour(padded, unit), _neighbour(padded, -unit)) for unit in np.eye(padded.ndim, dtype=int)]
    return [(ahead - behind) / 2 for ahead, behind in pairs], [(ahead + behind) - 2 * centre for ahead, behind in pairs]


def line_rate(
    slope: Inner,
    bend: Inner,
    diffusivity: Scalar,
    downhill: Array,
    steady: Array | None = None,
    *,
    duration: Scalar | float,
    soften: bool,
) -> Inner:
    size = _softened_slope(slope, bend, downhill / (2 * diffusivity)) if soften else magnitude(slope)
    rate = duration * diffusivity * bend - duration * downhill * size
    return rate if steady is None else rate - duration * steady * slope


def _neighbour(padded: Padded, offset: int | np.ndarray) -> Inner:
    return shifted(padded, np.ones(padded.ndim, int) + offset, 2)


def _softened_slope(slope: Inner, bend: Inner, peclet: Scalar) -> Inner:
    """|slope| averaged over a cell in one dimension, to one more order than `softened` alone.

    Where the slope changes sign the PDE bends it: it goes like x + peclet·x|x|, in cells. The polynomial is what
    `softened` misses of that curve's average, to first order in the Péclet number.
    """
    u = overlap(slope, magnitude(bend))
    missed = u * u * (-2 / 3 + u * (5 / 3 + u * (-1 / 3 + u * (-1 + u * (4 / 9)))))
    return softened(slope, magnitude(bend)) + peclet * bend * missed


def _largest(fields: list[Inner]) -> Inner:
    return largest([magnitude(field) for field in fields])


def _hessian(padded: Padded, bends: list[Inner]) -> list[list[Inner]]:
    rows = [[bend] * padded.ndim for bend in bends]
    units = np.eye(padded.ndim, dtype=int)
    for i, j in itertools.combinations(range(padded.ndim), 2):
        along, across = (
            _neighbour(padded, v) + _neighbour(padded, -v) for v in (units[i] + units[j], units[i] - units[j])
        )
        rows[i][j] = rows[j][i] = (along - across) / 4
    return rows
