"""The function ‖w‖ in constraint (1): a p-norm, or the support function of a polytope."""

import abc
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import Scalar, as_float, as_rows
from jaxdrift._numerics.checks import Check, enforce, finite
from jaxdrift._numerics.kinks import largest, magnitude, negligible, root, total_magnitude
from jaxdrift._numerics.linear import combine, total
from jaxdrift._numerics.printing import Printable

# One array for each coordinate, rather than a stacked array, which would not fuse into a stencil.
Components = Sequence[Float[Array, "*grid"]]


class Norm(Printable):
    """A convex function of the weights that scales with them."""

    def __call__(self, weights: Float[ArrayLike, "*batch d"]) -> Float[Array, "*batch"]:
        """The norm along the last axis."""
        return self._of(list(jnp.moveaxis(jnp.atleast_1d(as_float(weights, "weights")), -1, 0)))

    @abc.abstractmethod
    def _of(self, weights: Components) -> Float[Array, "*grid"]: ...

    def _checks(self) -> Iterator[Check]:
        yield from ()

    def _direction(self, weights: Components) -> Components:
        """A subgradient u(w). The adversary's optimal drift is δ·u(w*); the paper's (13) holds only for p = 2."""
        return jax.grad(lambda components: self._of(components).sum())(list(weights))

    def _either_way(self, vectors: Float[Array, "count d"]) -> Float[Array, " count"]:
        """The larger of the norms of v and −v: the most that a drift of size 1 moves the coordinate v·s."""
        return jnp.maximum(self(vectors), self(-vectors))

    def _on_line(self, unit: Scalar) -> tuple[Scalar, Scalar]:
        """In one dimension, the (odd, even) for which the norm of unit·x is odd·x + even·|x|."""
        forward, backward = self._of([unit]), self._of([-unit])
        return (forward - backward) / 2, (forward + backward) / 2


class PNorm(Norm):
    """The p-norm, for 1 ≤ p ≤ ∞."""

    p: float = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"{self.p:g}"

    def _of(self, weights: Components) -> Float[Array, "*grid"]:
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


class Polytope(Norm):
    """The maximum of u·w over the `vertices` u, with w = −∇φ.

    The sheep's drift is then δ times a point of the polytope. It need not be even: `Polytope([0, 1])` is
    max(w, 0), a drift that only ever points right. `vertices` is `(count, d)`, or a flat list for d = 1.
    """

    vertices: Float[Array, "count d"]

    def __init__(self, vertices: Any):
        self.vertices = as_rows(vertices, "vertices")
        enforce(self._checks())

    def _checks(self) -> Iterator[Check]:
        yield from finite(vertices=self.vertices)

    def _of(self, weights: Components) -> Float[Array, "*grid"]:
        if len(weights) != self.vertices.shape[1]:
            raise ValueError(f"the norm's vertices have dimension {self.vertices.shape[1]}, not {len(weights)}")
        return largest([combine(vertex, weights) for vertex in self.vertices])


def as_norm(norm: Any, dimension: int) -> Norm:
    """Convert the argument `norm` of a game in this dimension."""
    if isinstance(norm, Polytope) and norm.vertices.shape[1] != dimension:
        raise ValueError(f"norm has vertices of dimension {norm.vertices.shape[1]}, but the game has d={dimension}")
    if isinstance(norm, Norm):
        return norm
    if isinstance(norm, jax.core.Tracer):
        raise ValueError("norm is static, so it cannot be traced; pass a Python number, or sweep over it")
    p: Any = math.inf if isinstance(norm, str) and norm == "inf" else norm
    p = p.item() if getattr(p, "shape", None) == () else p
    if not isinstance(p, numbers.Real) or not float(p) >= 1:
        raise ValueError(f"norm must be a number p ≥ 1, inf, or a norms.Polytope, not {norm!r}")
    return PNorm(float(p))
