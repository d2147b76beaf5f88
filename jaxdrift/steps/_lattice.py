"""The integer coordinates of a step set, and what follows from them alone."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import equinox as eqx
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, Int

from jaxdrift._numerics.arrays import Matrix, Point, Scalar, epsilon, namespace, peek, real
from jaxdrift._numerics.checks import GameError, Status
from jaxdrift._numerics.linear import beside, dot, inverse
from jaxdrift.norms._base import Gauge
from jaxdrift.steps._draws import fair_draws

MOST_STEPS = 2000
# Trying every subset of d + 1 steps, in each cell and each round, is affordable up to this many.
MOST_PLANES = 5000


def _computed_once(compute: Callable[["Lattice"], np.ndarray]) -> Any:
    """A cached property that hands out copies. JAX remembers the precision that it first converted a NumPy array to,
    so an array that outlives a change of the x64 switch would come back in the wrong one."""
    cached = functools.lru_cache(maxsize=64)(compute)
    return property(lambda lattice: cached(lattice).copy(), doc=compute.__doc__)


@dataclasses.dataclass(frozen=True)
class Lattice:
    """Step j is corner + basis @ coordinates[j]. The coordinates are static; the corner and basis may be traced.

    `origin` is where a step of zero lay when the game was built, if that is a simple fraction.
    """

    coordinates: tuple[tuple[int, ...], ...]
    origin: tuple[float, ...] | None = None

    @property
    def dimension(self) -> int:
        return len(self.coordinates[0])

    @property
    def is_simplex(self) -> bool:
        return len(self.coordinates) == self.dimension + 1

    @property
    def subsets(self) -> int:
        return math.comb(len(self.coordinates), self.dimension + 1)

    @property
    def takes_drift(self) -> bool:
        """Whether a round on it can be solved for δ > 0."""
        return self.dimension == 1 or self.subsets <= MOST_PLANES

    @property
    def offsets(self) -> np.ndarray:
        """The coordinates as an array `(k, d)`. Each axis starts at 0."""
        return np.array(self.coordinates)

    @property
    def span(self) -> np.ndarray:
        """How many cells the reachable lattice grows by in a round, along each axis."""
        return self.offsets.max(0)

    @property
    def _affine(self) -> np.ndarray:
        return np.column_stack([np.ones(len(self.offsets)), self.offsets])

    @_computed_once
    def fit(self) -> np.ndarray:
        """The matrix `(1 + d, k)` that takes steps to the corner and the basis, by least squares."""
        return np.linalg.inv(self._affine) if self.is_simplex else np.linalg.pinv(self._affine)

    @_computed_once
    def planes(self) -> np.ndarray:
        """For each affinely independent subset of d + 1 steps, the matrix `(1 + d, k)` that takes values at the steps
        to the intercept and slopes of the plane through the subset. Its transpose gives barycentric coordinates."""
        planes = []
        for subset in map(list, itertools.combinations(range(len(self.offsets)), self.dimension + 1)):
            if abs(np.linalg.det(self._affine[subset])) > 0.5:
                planes.append(np.zeros(self._affine.T.shape))
                planes[-1][:, subset] = np.linalg.inv(self._affine[subset])
        return np.array(planes)

    @_computed_once
    def fair_draws(self) -> np.ndarray:
        """The vertices `(count, k)` of the distributions on the steps whose mean is the `origin`."""
        return fair_draws(self.offsets - np.array(self.origin), 1e-9)

    @_computed_once
    def simplices(self) -> np.ndarray:
        """Subsets `(count, 1 + d)` of the steps, whose hulls together cover that of all."""
        if self.dimension == 1:
            return np.array([[self.offsets.argmin(), self.offsets.argmax()]])
        from scipy.spatial import Delaunay

        subsets = Delaunay(self.offsets).simplices
        return subsets[abs(np.linalg.det(self._affine[subsets])) > 0.5].astype(int)

    @_computed_once
    def facets(self) -> np.ndarray:
        """Rows (b, a) such that the convex hull of the coordinates is where every b + a·c ≥ 0."""
        if self.is_simplex:
            return self.fit.T
        if self.dimension == 1:
            return np.array([[0.0, 1], [self.span[0], -1]])
        from scipy.spatial import ConvexHull  # It takes a while to import, and a simplex needs none.

        rows = -np.roll(ConvexHull(self.offsets).equations, 1, axis=1)
        _, first = np.unique(np.round(rows / abs(rows).max(1, keepdims=True), 9), axis=0, return_index=True)
        return rows[np.sort(first)]


@functools.cache
def simplex(dimension: int) -> Lattice:
    """The lattice that any d + 1 affinely independent steps share: it counts the uses of each step but the first."""
    return Lattice(tuple(map(tuple, np.eye(dimension + 1, dimension, -1, dtype=int).tolist())))


def find_lattice(steps: np.ndarray) -> Lattice:
    """The coarsest lattice that holds these steps, more than d + 1 of them, which span their space."""
    count, dimension = steps.shape
    if count > MOST_STEPS:
        raise GameError(f"steps has {count:,} rows, over the limit of {MOST_STEPS:,}", Status.TOO_LARGE)
    differences = steps.astype(float) - steps[0]
    pivots = scipy.linalg.qr(differences.T, pivoting=True)[2][:dimension]
    ratios = differences @ np.linalg.inv(differences[pivots])
    # Steps are often rounded to float32 on the way here, and float32 cannot tell finer fractions from irrationals.
    rounding = np.finfo(steps.dtype).eps
    finest = 1000 if rounding < 1e-10 else 100
    fractions = np.vectorize(lambda ratio: Fraction(ratio).limit_denominator(finest), otypes=[object])(ratios)
    denominator = math.lcm(*(fraction.denominator for fraction in fractions.flat))
    if denominator > finest or abs(fractions.astype(float) - ratios).max() > 32 * rounding:
        raise GameError(
            f"steps lie on no lattice: their differences are not whole multiples of {dimension} vector(s), with at "
            f"most {finest} cells to a step, so paths never meet again. Give the steps to full precision, or round "
            "them to a common grid"
        )
    whole = (fractions * denominator).astype(int)
    coordinates = _compact(np.rint(whole @ np.linalg.inv(_row_basis(whole))).astype(int))
    coordinates -= coordinates.min(0)
    zero = np.linalg.lstsq(np.column_stack([np.ones(count), steps]), coordinates)[0][0]
    origin = tuple(float(Fraction(entry).limit_denominator(12)) for entry in zero)
    is_simple = abs(zero - origin).max() <= 32 * rounding * coordinates.max()
    return Lattice(tuple(map(tuple, coordinates.tolist())), origin if is_simple else None)


def _row_basis(rows: np.ndarray) -> np.ndarray:
    """A basis of the integer combinations of the rows, by Euclid's algorithm on each column in turn."""
    rows, basis = rows.astype(object), []
    for column in range(rows.shape[1]):
        while np.count_nonzero(rows[:, column]) > 1:
            smallest = min(np.flatnonzero(rows[:, column]), key=lambda row: abs(rows[row, column]))
            multiples = rows[:, column] // rows[smallest, column]
            multiples[smallest] = 0
            rows = rows - np.outer(multiples, rows[smallest])
        pivot = np.flatnonzero(rows[:, column])[0]
        basis.append(rows[pivot])
        rows = np.delete(rows, pivot, 0)
    return np.array(basis, float)


def _compact(coordinates: np.ndarray) -> np.ndarray:
    """Shear the axes until none can be shortened by another, since memory goes with the product of their spans."""
    while True:
        before = coordinates.copy()
        for target, source in itertools.permutations(range(coordinates.shape[1]), 2):
            covariance = np.cov(coordinates[:, target], coordinates[:, source])
            ratio = covariance[0, 1] / covariance[1, 1]
            if abs(ratio) > 0.5 + 1e-9:
                coordinates[:, target] -= round(ratio) * coordinates[:, source]
        if (coordinates == before).all():
            return coordinates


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

    def drift_limits(self, norm: Gauge) -> tuple[Scalar, Scalar]:
        """The least and the largest δ for which the convex hull of the steps holds every drift of size δ.

        The largest is the exact δ₀. The paper's Theorem 1 gives a bound that holds only for unit regular sets.
        """
        offsets, normals = self.lattice.facets[:, 0], self.lattice.facets[:, 1:]
        slack = offsets + dot(normals, self.zero_step)
        needed = norm.of_rows(-dot(normals, self.inverse_basis))
        needed = peek(needed) if isinstance(slack, np.ndarray) else needed
        xp = namespace(slack, needed)
        slack = xp.where(abs(slack) < 16 * epsilon() * float(abs(self.lattice.facets).max()), 0, slack)
        ratio = slack / xp.where(needed == 0, 1, needed)
        largest = xp.where(needed > 0, ratio, xp.where((needed == 0) & (slack < 0), -np.inf, np.inf))
        return xp.where(needed < 0, ratio, 0).max(initial=0), largest.min()
