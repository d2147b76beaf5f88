"""The built-in norms: a p-norm, or the support function of a polytope."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import EitherArray, Matrix, Numbers, Point, epsilon, is_traced
from jaxdrift._numerics.checks import GameError, as_rows
from jaxdrift._numerics.functions import check_function
from jaxdrift._numerics.kinks import largest, magnitude, negligible, root, softened, total_magnitude
from jaxdrift._numerics.linear import combine, dot, total
from jaxdrift.norms._base import Components, Gauge, Norm, NormLike

# Each vertex is a term of the compiled program.
MOST_VERTICES = 2000


class PNorm(Gauge, Norm):
    """The p-norm, for 1 ≤ p ≤ ∞."""

    p: float = eqx.field(static=True)
    is_unit_on_line: ClassVar[bool] = True

    def __repr__(self) -> str:
        return f"{self.p:g}"

    def _lowered(self, dimension: int) -> Gauge:
        return self

    def of(self, weights: Components) -> Float[Array, "*grid"]:
        if self.p == 2 and len(weights) > 1:
            return root(total(w * w for w in weights))
        if self.p == 1 or len(weights) == 1:
            return total_magnitude(list(weights))
        sizes = [magnitude(w) for w in weights]
        if self.p == math.inf:
            return largest(sizes)
        # Dividing by the largest keeps high powers in range. The floor keeps derivatives finite at zero.
        scale = jax.lax.stop_gradient(largest(sizes))
        floor = negligible(scale)
        powers = total(jnp.maximum(size / jnp.maximum(scale, floor), floor) ** self.p for size in sizes)
        return scale * jnp.where(scale > floor, powers, 1) ** (1 / self.p)

    def of_rows(self, vectors: EitherArray) -> EitherArray:
        if isinstance(vectors, np.ndarray) and self.kernel:
            return np.linalg.norm(vectors, self.p, axis=-1)
        return super().of_rows(vectors)

    def gradient(self, weights: Point) -> Point:
        if self.p == 1 or len(weights) == 1:
            return jnp.sign(weights)
        if self.p == 2:
            return weights * jax.lax.rsqrt((weights * weights).sum() + 1e-30)
        shares = abs(weights) / jnp.maximum(abs(weights).max(), 1e-30)
        powers = (shares >= 1).astype(weights.dtype) if self.p == math.inf else shares ** (self.p - 1)
        return jnp.sign(weights) * powers / jnp.maximum((powers * shares).sum(), 1) ** (1 - 1 / self.p)

    @property
    def kernel(self) -> str | None:
        return repr(self) if self.p in (1, 2, math.inf) else None

    @property
    def is_euclidean(self) -> bool:
        return self.p == 2

    def longest_drift(self, dimension: int) -> float:
        return dimension ** max(0, 1 / self.p - 0.5)

    def cell_mean(self, to_weights: Matrix, slopes: Components, hessian: Sequence[Components]) -> Float[Array, "*grid"]:
        if self.p == math.inf:
            return _mean_of_maximum(jnp.concatenate([to_weights, -to_weights]), slopes, hessian)
        if self.p > 1:
            # The only kink is at w = 0.
            units = self(to_weights.T)
            width = _largest_magnitude([units[axis] * row[axis] for axis, row in enumerate(hessian)])
            return softened(self.of([combine(row, slopes) for row in to_weights]), width)
        floor = _rounding_floor(to_weights, slopes, hessian)
        forms = (_with_changes(form, slopes, hessian) for form in to_weights)
        return total(softened(value, _largest_magnitude([floor, *changes])) for value, *changes in forms)


class Polytope(Norm):
    """The maximum of u·w over the `vertices` u, with w = −∇φ.

    The sheep's drift is then δ times a point of the polytope. It need not be even: `Polytope([0, 1])` is
    max(w, 0), a drift that only ever points right. `vertices` is `(count, d)`, or a flat list for d = 1.
    """

    vertices: Float[Array, "count d"]

    def __init__(self, vertices: Numbers):
        self.vertices = as_rows(vertices, "vertices")
        if len(self.vertices) > MOST_VERTICES:
            raise GameError(f"a Polytope has at most {MOST_VERTICES:,} vertices; write a larger one as a norms.Custom")

    def __call__(self, weights: Float[ArrayLike, "*batch d"]) -> Float[Array, "*batch"]:
        """The norm along the last axis."""
        return SupportFunction(self.vertices)(weights)

    def _lowered(self, dimension: int) -> Gauge:
        is_overridden = type(self).__call__ is not Polytope.__call__
        return super()._lowered(dimension) if is_overridden else SupportFunction(self.vertices)


class SupportFunction(Gauge):
    """A `Polytope` as solvers see it."""

    vertices: Float[Array, "count d"]

    def of(self, weights: Components) -> Float[Array, "*grid"]:
        if len(weights) != self.vertices.shape[1]:
            raise GameError(f"the norm's vertices have dimension {self.vertices.shape[1]}, not {len(weights)}")
        return largest([combine(vertex, weights) for vertex in self.vertices])

    def gradient(self, weights: Point) -> Point:
        return self.vertices[dot(self.vertices, weights.astype(self.vertices.dtype)).argmax()]

    def cell_mean(self, to_weights: Matrix, slopes: Components, hessian: Sequence[Components]) -> Float[Array, "*grid"]:
        return _mean_of_maximum(dot(self.vertices, to_weights), slopes, hessian)


def _largest_magnitude(fields: Components) -> Float[Array, "*grid"]:
    return largest([magnitude(field) for field in fields])


def _with_changes(form: Point, slopes: Components, hessian: Sequence[Components]) -> list[Float[Array, "*grid"]]:
    """A linear form in the slopes, and then its change across a cell along each axis.

    A kink is where a form vanishes, and its width must be the form's own change. A common width would add an error of
    order h wherever the form vanishes on a whole region.
    """
    return [combine(form, fields) for fields in (slopes, *hessian)]


def _rounding_floor(forms: Array, slopes: Components, hessian: Sequence[Components]) -> Float[Array, "*grid"]:
    """On such a region a form and its changes are rounding errors, whose ratio would make derivatives erratic."""
    sizes = total(map(abs, [*slopes, *(row[axis] for axis, row in enumerate(hessian))]))
    return jax.lax.stop_gradient(epsilon() ** (2 / 3) * abs(forms).max() * sizes)


def _mean_of_maximum(
    forms: Float[Array, "count d"], slopes: Components, hessian: Sequence[Components]
) -> Float[Array, "*grid"]:
    floor = _rounding_floor(forms, slopes, hessian)

    def maximum(first: list[Array], second: list[Array]) -> list[Array]:
        gap, *gap_changes = (a - b for a, b in zip(first, second, strict=True))
        changes = [jnp.where(gap > floor, a, b) for a, b in zip(first[1:], second[1:], strict=True)]
        return [(first[0] + second[0] + softened(gap, _largest_magnitude([floor, *gap_changes]))) / 2, *changes]

    return functools.reduce(maximum, (_with_changes(form, slopes, hessian) for form in forms))[0]


def as_norm(norm: NormLike, dimension: int) -> Norm:
    """Convert the argument `norm` of a game in this dimension."""
    if isinstance(norm, Polytope) and norm.vertices.shape[1] != dimension:
        raise GameError(f"norm has vertices of dimension {norm.vertices.shape[1]}, but the game has d={dimension}")
    if isinstance(norm, Norm):
        if type(norm) not in (PNorm, Polytope):
            check_function("norm", getattr(norm, "_function", norm), (dimension,))
        return norm
    if is_traced(norm):
        raise GameError("norm is static, so it cannot be traced; pass a Python number, or sweep over it")
    p: Any = math.inf if isinstance(norm, str) and norm == "inf" else norm
    p = p.item() if getattr(p, "shape", None) == () else p
    if not isinstance(p, numbers.Real) or not float(p) >= 1:
        raise GameError(
            f"norm must be a number p ≥ 1, inf, or one of jaxdrift.norms, such as Polytope or Custom, not {norm!r}"
        )
    return PNorm(float(p))
