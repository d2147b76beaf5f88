"""Differences along which a diffusion is monotone, even a singular one.

Selling's algorithm writes a matrix as Σ c·e eᵀ, with c ≥ 0 and d(d + 1)/2 whole vectors e. Then tr(D∇²φ) is a sum of
second differences along the e. A singular D has such a form only if the grid's axes make its directions whole.
"""

import itertools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._native.chain import Chain, Stage
from jaxdrift._numerics.arrays import Flag, Matrix, Scalar, epsilon
from jaxdrift._numerics.kinks import largest, magnitude, softened, tie
from jaxdrift._numerics.linear import cholesky, combine, dot, inverse, shifted
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._noise import TYPING_ERROR, Matrices, step_basis
from jaxdrift.solvers._grid.euler import Inner, Padded, Stencil, differences, for_step
from jaxdrift.solvers._grid.grid import with_ghosts, without_ghosts

# The most cells that a difference may span along an axis.
LONGEST = 4
_MOST_FLIPS = 24


class Directions(NamedTuple):
    """The columns of `axes` are at least a standard deviation long, whichever D is picked. In their coordinates, each
    D has an obtuse `superbase`: d + 1 whole vectors that sum to zero, with no positive product b·D·b′."""

    axes: Matrix
    superbases: Float[Array, "choices corners d"]
    found: Flag

    def offsets(self) -> Float[Array, "choices pairs d"]:
        return jax.vmap(_offsets)(self.superbases)

    def rates(self, diffusions: Matrices) -> Float[Array, "choices pairs"]:
        """The c of each offset. They are linear in D, so a gradient is right in directions that D lacks, too."""
        return -jax.vmap(_products)(self.superbases, in_axes_of(self.axes, diffusions))


def in_axes_of(axes: Matrix, diffusions: Matrices) -> Matrices:
    return dot(dot(diffusions, inverse(axes).T).mT, inverse(axes).T)


def find_directions(problem: LimitProblem) -> Directions:
    """Of a few choices of axes, that with the shortest differences."""
    diffusions, d = problem.noise.matrices, problem.dimension
    if d == 1:
        superbases = jnp.broadcast_to(jnp.array([[-1.0], [1.0]]), (len(diffusions), 2, 1))
        return Directions(problem.noise.deviations[None], superbases, jnp.ones((), bool))
    whitening = cholesky(diffusions.mean(0))
    candidates = [jnp.eye(d), whitening, dot(whitening, _along_principal(in_axes_of(whitening, diffusions)))]
    if problem.noise.choices is not None:
        candidates.append(step_basis(problem.noise.typical, problem.noise.choices).T)

    def judged(axes: Matrix) -> tuple[Scalar, Directions]:
        axes = axes * jnp.sqrt(jnp.diagonal(in_axes_of(axes, diffusions), axis1=1, axis2=2).max())
        superbases = jax.vmap(_obtuse)(in_axes_of(axes, diffusions))
        directions = Directions(axes, superbases, jnp.ones((), bool))
        rates, offsets = directions.rates(diffusions), jax.vmap(_offsets)(superbases)
        # A difference's error goes with its rate and the fourth power of its length; so does a cell's.
        cell = dot(inverse(whitening), axes)
        cost = (rates * (dot(offsets, cell.T) ** 2).sum(-1) ** 2).sum(1).max() + (cell**2).sum() ** 2
        found = (rates.min() >= -4 * _tolerance()) & (abs(offsets).max() <= LONGEST) & jnp.isfinite(cost)
        return jnp.where(found, cost, jnp.inf), directions._replace(found=found)

    costs, options = jax.vmap(judged)(jnp.stack(candidates))
    # Rounding must not decide between equals, or a batch would differ from a loop.
    best = (costs <= 1.001 * costs.min()).argmax()
    return jax.tree.map(lambda stack: stack[best], options)


def _tolerance() -> float:
    return max(TYPING_ERROR, 64 * epsilon())


def _products(superbase: Float[Array, "corners d"], matrix: Matrix) -> Float[Array, " pairs"]:
    return dot(dot(superbase, matrix), superbase.T)[np.triu_indices(len(superbase), 1)]


def _offsets(superbase: Float[Array, "corners d"]) -> Float[Array, "pairs d"]:
    """For each pair of the superbase, the vector whose products are ±1 with those two and 0 with the rest."""
    duals = jnp.concatenate([0 * superbase[:1], jnp.round(inverse(superbase[1:]).T)])
    first, second = np.triu_indices(len(superbase), 1)
    return duals[second] - duals[first]


def _obtuse(matrix: Matrix) -> Float[Array, "corners d"]:
    d = len(matrix)
    flips = np.array([np.eye(d + 1)] * (d * (d + 1) // 2))
    for flip, (i, j) in zip(flips, itertools.combinations(range(d + 1), 2), strict=True):
        flip[:, i] = 2 / (d - 1)
        flip[i, i], flip[j, i] = -1, 0

    def improve(_: int, superbase: Array) -> Array:
        products = _products(superbase, matrix)
        return jnp.where(
            products.max() > _tolerance(), dot(jnp.asarray(flips)[products.argmax()], superbase), superbase
        )

    return jax.lax.fori_loop(0, _MOST_FLIPS, improve, jnp.vstack([-jnp.ones(d), jnp.eye(d)]) + 0 * matrix[0, 0])


def _along_principal(diffusions: Matrices) -> Matrix:
    """Axes along d of the matrices' own directions, the most nearly singular first, and scaled so that a further one
    is their diagonal."""
    values, vectors = jnp.linalg.eigh(diffusions)
    d, size = values.shape[1], values[:, -1]
    directions = vectors[..., -1] * jnp.sqrt(abs(size))[:, None]
    merit = jnp.where(size > _tolerance(), 1.001 - values[:, -2] / size, 0)
    # Spare directions fill in where the matrices have fewer than d.
    directions, merit = jnp.concatenate([directions, jnp.eye(d)]), jnp.concatenate([merit, jnp.full(d, 1e-4)])
    rest, chosen = directions / jnp.maximum(jnp.linalg.norm(directions, axis=1, keepdims=True), epsilon()), []
    for _ in range(d):
        lengths = jnp.linalg.norm(rest, axis=1)
        index = (merit * lengths).argmax()
        chosen.append(directions[index])
        rest -= dot(rest, rest[index])[:, None] * (rest[index] / lengths[index] ** 2)[None]
    axes = jnp.stack(chosen, 1)
    sizes = abs(dot(directions, inverse(axes).T))
    involved = sizes > 1e-3
    further = jnp.where(merit > 0.999, involved.sum(1), 0).argmax()
    return axes * jnp.where(involved[further] & (involved[further].sum() > 1), sizes[further], 1)[None]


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
