"""Differences along which a diffusion is monotone, even a singular one.

Selling's algorithm writes a matrix as Σ c·e eᵀ, with c ≥ 0 and d(d + 1)/2 whole vectors e. Then tr(D∇²φ) is a sum of
second differences along the e. A singular D has such a form only if the grid's axes make its directions whole.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._numerics.arrays import Matrix, Scalar, epsilon
from jaxdrift._numerics.linear import cholesky, dot, inverse
from jaxdrift.games._continuous import Game
from jaxdrift.games._noise import TYPING_ERROR, Diffusions, step_basis

# The most cells that a difference may span along an axis.
LONGEST = 4
_MOST_FLIPS = 24


class Directions(NamedTuple):
    """The columns of `axes` are at least a standard deviation long, whichever D is picked. In their coordinates, each
    D has an obtuse `superbase`: d + 1 whole vectors that sum to zero, with no positive product b·D·b′."""

    axes: Matrix
    superbases: Float[Array, "choices corners d"]
    found: Bool[Array, ""]

    def offsets(self) -> Float[Array, "choices pairs d"]:
        return jax.vmap(_offsets)(self.superbases)

    def rates(self, diffusions: Diffusions) -> Float[Array, "choices pairs"]:
        """The c of each offset. They are linear in D, so a gradient is right in directions that D lacks, too."""
        return -jax.vmap(_products)(self.superbases, in_axes_of(self.axes, diffusions))


def in_axes_of(axes: Matrix, diffusions: Diffusions) -> Diffusions:
    return dot(dot(diffusions, inverse(axes).T).mT, inverse(axes).T)


def find_directions(game: Game) -> Directions:
    """Of a few choices of axes, that with the shortest differences."""
    diffusions, d = game._diffusions, game.dimension
    if d == 1:
        superbases = jnp.broadcast_to(jnp.array([[-1.0], [1.0]]), (len(diffusions), 2, 1))
        return Directions(game._deviations[None], superbases, jnp.ones((), bool))
    whitening = cholesky(diffusions.mean(0))
    candidates = [jnp.eye(d), whitening, dot(whitening, _along_principal(in_axes_of(whitening, diffusions)))]
    if game._choices is not None:
        candidates.append(step_basis(game._noise, game._choices).T)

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


def _along_principal(diffusions: Diffusions) -> Matrix:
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
