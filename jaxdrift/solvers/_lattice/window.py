"""The block of the lattice that the recursion keeps, which follows the sheep from round to round."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.problem import LatticeProblem
from jaxdrift._core.reach import ROUNDING_DEVIATIONS, Reach, furthest_excursion, measure_reach
from jaxdrift._core.rounds_potential import Cell, round_at
from jaxdrift._numerics.arrays import Count, EitherArray, Matrix, Point, Scalar, epsilon, float_type, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.linear import dot, mesh
from jaxdrift.steps._lattice import Lattice


class Window(NamedTuple):
    """The potential, or the mass, on a block of cells."""

    values: Float[Array, "*block"]
    corner: Cell


def cells_per_deviation(problem: LatticeProblem) -> EitherArray:
    """The largest standard deviation of the final cell that any adversary can bring about, as in Hoeffding's bound."""
    return problem.noise.lattice.span / 2 * real(problem.deadline) ** 0.5


def rounded_up(band: float) -> float:
    """A band in steps, so that similar games share a compilation."""
    return max(1.0, float(np.ceil(4 * band + 0.01)) / 4)


def likeliest_rays(problem: LatticeProblem) -> Matrix:
    """Row k is the likeliest displacement that is one deviation along the lattice's axis k."""
    covariance = np.atleast_2d(np.cov(problem.noise.lattice.offsets.T))
    cells = covariance * (cells_per_deviation(problem) / covariance.diagonal())[:, None]
    return dot(cells, problem.noise.frame.basis.T)


def measure_lattice_reach(problem: LatticeProblem) -> Reach:
    to_axes = problem.noise.frame.inverse_basis / cells_per_deviation(problem)[:, None]
    total_drift = problem.scheduled_delta.extremes(problem.deadline)[1] * real(problem.deadline)
    rays, flat = likeliest_rays(problem), not problem.functions
    if problem.delta.is_function:
        total_drift = _total_drift(problem, rays, problem.norm.either_way(to_axes).max())
    return measure_reach(
        problem, to_axes=to_axes, rays=rays, total_drift=total_drift, deviations=ROUNDING_DEVIATIONS, flat=flat
    )


def _total_drift(problem: LatticeProblem, rays: Matrix, per_drift: Scalar) -> Scalar:
    """The sum of a varying δ along the paths that go furthest. A drift of 1 is `per_drift` deviations."""
    rounds = float(problem.noise.rounds)
    directions = np.array(
        [each for each in itertools.product([-1.0, 0, 1], repeat=len(rays)) if 0 < np.abs(each).sum() < 3]
    )
    rays = dot(directions / np.linalg.norm(directions, axis=1, keepdims=True), rays)

    def speed(distances: Array, time: Scalar) -> tuple[Array, Array]:
        deltas = round_at(problem, jnp.floor(time * rounds), distances[..., None] * rays[None]).delta
        return deltas * rounds * per_drift, jnp.ones_like(deltas)

    furthest = furthest_excursion(speed, jnp.zeros(len(rays)), jnp.asarray(ROUNDING_DEVIATIONS)).max()
    return jnp.maximum(furthest - ROUNDING_DEVIATIONS, 0) / per_drift


def block_cells(corner: Cell, shape: tuple[int, ...]) -> Int[Array, "*block d"]:
    return mesh([first + jnp.arange(size) for first, size in zip(corner, shape, strict=True)])


def displacements(
    problem: LatticeProblem, corner: Cell, shape: tuple[int, ...], played: int | Array
) -> Float[Array, "*block d"]:
    """How far a block's cells lie from the start after this many rounds."""
    return problem.noise.frame.displacement(block_cells(corner, shape), played)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static size of a window. `band` and `region` are in standard deviations along the lattice's axes."""

    lattice: Lattice
    rounds: int
    band: float
    region: float

    @property
    def unit(self) -> EitherArray:
        """The `cells_per_deviation` of a game that plays all of the rounds."""
        return self.lattice.span / 2 * self.rounds**0.5

    @property
    def margin(self) -> np.ndarray:
        """The cells beyond those that sheep can reach, on each side, that the region needs."""
        return np.ceil(self.region * self.unit).astype(int)

    def exact_shape(self, played: Count) -> EitherArray:
        """The cells that the start and the region depend on, after this many rounds."""
        return played * self.lattice.span + 1 + 2 * self.margin

    def half_width(self, band: float | Array, unit: EitherArray) -> EitherArray:
        """The cells on each side of the centre that hold a band, with a step to spare."""
        xp = unit.__array_namespace__() if np.isscalar(band) else jnp
        return xp.maximum(xp.ceil(band * unit), real(self.lattice.span)) + real(self.lattice.span)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        width = 2 * self.half_width(self.band, self.unit) + 1
        return tuple(int(size) for size in np.minimum(width, self.exact_shape(self.rounds)))

    @property
    def is_whole(self) -> bool:
        return self.shape == tuple(self.exact_shape(self.rounds))

    def band_check(self, reach: Reach, rounds: Count) -> Check:
        """Whether the band holds this reach, for a game that ends after these rounds."""
        needed = reach.half_width(0.0).max()
        holds_all = (self.exact_shape(rounds) <= np.array(self.shape)).all()
        return Check(
            holds_all | (needed * (real(rounds) / self.rounds) ** 0.5 <= self.band),
            f"this game needs a band of {{:.3g}} standard deviations, but the solver keeps {self.band:g}; "
            "pass solvers.Recursion(band={:g})",
            Status.BAND_TOO_NARROW,
            (needed, jnp.ceil(4 * needed + 0.01) / 4),
        )

    def corner(self, velocity: Point, played: int | Array) -> Cell:
        """The corner of a window that is as near to centred on the sheep as the cells that matter allow. The sheep's
        mean moves by `velocity` cells a round."""
        if self.is_whole:
            return -jnp.asarray(self.margin)
        size = np.array(self.shape)
        wanted = jnp.floor(real(played) * velocity - (size - 1) / 2 + 0.51).astype(int)
        return jnp.maximum(jnp.minimum(wanted, played * self.lattice.span + 1 + self.margin - size), -self.margin)


def moved(window: Window, corner: Cell, shape: tuple[int, ...], fill: float | None = None) -> Window:
    """Another block of the same round. Cells that the window lacks hold `fill`, or else repeat its nearest."""
    values, mode = window.values, "clip" if fill is None else "fill"
    for axis, size in enumerate(shape):
        cells = jnp.arange(size) + corner[axis] - window.corner[axis]
        values = values.at[(slice(None),) * axis + (cells,)].get(
            mode=mode, fill_value=fill, wrap_negative_indices=False
        )
    return Window(values, corner)


def underflow_deviations() -> float:
    """The Gaussian tail beyond this is below the least float."""
    return math.sqrt(-2 * math.log(np.finfo(float_type()).tiny))


def tail_deviations(problem: LatticeProblem, reach: Reach, region: float) -> Scalar:
    """How many deviations sheep from the region must go, at most, to reach a change in the loss."""
    if reach.features is not None:
        return region + (reach.drift + reach.features).max()
    distances, rays = np.arange(0, math.ceil(underflow_deviations()) + 1.0), likeliest_rays(problem)
    losses = problem.payments.sample(
        problem.origin[None, None] + distances[:, None, None] * jnp.concatenate([rays, -rays])[None]
    )
    return region + reach.drift.max() + jnp.where(losses != losses[0, 0], distances[:, None], distances[-1]).min()


def for_tail(reach: Reach, tail: Scalar) -> Reach:
    """The reach that keeps the digits of a value of about exp(−tail²/2).

    The boundary of a reach of k deviations has an effect of exp(−k²/2). At k = 8 that is 10⁻¹⁵ of the loss, which can
    be all of a small value. It keeps nine digits if k² = tail² + 6.4².
    """
    digits = math.sqrt(-2 * math.log(max(1.2e-9, epsilon())))
    needed = jnp.hypot(jnp.minimum(tail, underflow_deviations()), digits)
    return dataclasses.replace(reach, deviations=jnp.maximum(needed, ROUNDING_DEVIATIONS))
