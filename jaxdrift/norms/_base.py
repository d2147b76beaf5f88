"""The function ‖w‖ in constraint (1): a `Norm` as the user states it, and a `Gauge` as solvers see it."""

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import EitherArray, Matrix, Point, Scalar, eagerly, epsilon, float_type, peek
from jaxdrift._numerics.checks import Check, as_float, enforce
from jaxdrift._numerics.functions import Function
from jaxdrift._numerics.kinks import largest, magnitude, negligible, softened
from jaxdrift._numerics.linear import combine
from jaxdrift._numerics.modules import as_constructed, convert_fields, field_checks

# One array for each coordinate, rather than a stacked array, which would not fuse into a stencil.
Components = Sequence[Float[Array, "*grid"]]


class Norm(eqx.Module):
    """The base class of norms. Declare array fields, and write `__call__(w)` with `jax.numpy` for one vector `(d,)`.

    The function must be convex, and scale with w: f(c·w) = c·f(w) for c ≥ 0. It need not be even. One that plainly
    fails this is refused when a game is built.
    """

    __repr__ = as_constructed

    def __check_init__(self) -> None:
        convert_fields(self)
        enforce(self._checks())

    @abc.abstractmethod
    def __call__(self, w: Float[Array, " d"]) -> Scalar:
        """The norm of one vector."""

    def _checks(self) -> Iterator[Check]:
        return field_checks(self)

    def _lowered(self, dimension: int) -> "Gauge":
        function = Function.of(_as_real, self, w=np.ones(dimension, float_type()))
        return TracedNorm(function)


def _as_real(norm: Norm, weights: Point) -> Scalar:
    return jnp.asarray(norm(weights), float_type())


NormLike = Norm | float | Literal["inf"]


class Gauge(eqx.Module):
    """A norm as solvers see it. If it `is_unit_on_line`, it is |w| in one dimension."""

    is_unit_on_line: ClassVar[bool] = False

    def __call__(self, weights: Float[ArrayLike, "*batch d"]) -> Float[Array, "*batch"]:
        """The norm along the last axis."""
        return self.of(list(jnp.moveaxis(jnp.atleast_1d(as_float(weights, "weights")), -1, 0)))

    def checks(self, dimension: int) -> Iterator[Check]:
        """Whether it is a norm at all."""
        yield from ()

    def of_rows(self, vectors: EitherArray) -> EitherArray:
        return eagerly(_of_rows, self, vectors)

    @abc.abstractmethod
    def of(self, weights: Components) -> Float[Array, "*grid"]: ...

    def direction(self, weights: Components) -> Components:
        """A subgradient u(w). The adversary's optimal drift is δ·u(w*); the paper's (13) holds only for p = 2."""
        return jax.grad(lambda components: self.of(components).sum())(list(weights))

    def gradient(self, weights: Point) -> Point:
        """`direction` at one point. A norm that can spare a term for each coordinate overrides it."""
        return jnp.stack(self.direction(list(weights)))

    def either_way(self, vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
        """The larger of the norms of v and −v: the most that a drift of size 1 moves the coordinate v·s."""
        return jnp.maximum(self(vectors), self(-vectors))

    def on_line(self, unit: Scalar) -> tuple[Scalar, Scalar]:
        """In one dimension, the (odd, even) for which the norm of unit·x is odd·x + even·|x|."""
        forward, backward = self.of([unit]), self.of([-unit])
        return (forward - backward) / 2, (forward + backward) / 2

    @property
    def kernel(self) -> str | None:
        """The name by which the native kernels know the norm in two dimensions, if they do."""
        return None

    @property
    def is_euclidean(self) -> bool:
        return False

    def longest_drift(self, dimension: int) -> float:
        """A static guess at the largest 2-norm of a drift of size 1."""
        return 1

    def cell_mean(self, to_weights: Matrix, slopes: Components, hessian: Sequence[Components]) -> Float[Array, "*grid"]:
        """The norm of to_weights @ slopes with its kinks averaged over a cell, across which the slopes change by the
        `hessian`."""
        # The one kink that every norm has is where its even part vanishes. A norm that knows more overrides this.
        fields = [slopes, *hessian]
        weights = [jnp.stack([combine(row, field) for field in fields]) for row in to_weights]
        forward, backward = self.of([jnp.stack([w, -w]) for w in weights])
        even, *changes = (forward + backward) / 2
        return forward[0] - even + softened(even, largest(changes))


@jax.jit
def _of_rows(norm: Gauge, vectors: Float[Array, "count d"]) -> Float[Array, " count"]:
    return norm.of(list(vectors.T))


class TracedNorm(Gauge):
    """A norm of the user's own."""

    function: Function

    def unguarded(self, vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
        """The user's function along the last axis, with no care for w = 0."""
        flat = vectors.reshape(-1, vectors.shape[-1])
        return jax.vmap(self.function)(flat).reshape(vectors.shape[:-1])

    def of(self, weights: Components) -> Float[Array, "*grid"]:
        if len(weights) == 1:
            forward, backward = self.unguarded(jnp.array([[1.0], [-1.0]]))
            return (forward - backward) / 2 * weights[0] + (forward + backward) / 2 * magnitude(weights[0])
        # The barrier makes every copy of the function see the same side of a kink, or a gradient would lose mass.
        vectors = jax.lax.optimization_barrier(jnp.stack(jnp.broadcast_arrays(*weights), -1))
        # A norm has no derivative at 0, where most ways to write one give NaN. It scales, so it is never called there.
        size = jax.lax.stop_gradient(abs(vectors).max(-1, keepdims=True))
        is_zero = size <= negligible(size)
        units = jnp.where(is_zero, 1, vectors / jnp.where(is_zero, 1, size))
        return jnp.where(is_zero[..., 0], 0, size[..., 0] * self.unguarded(units))

    def checks(self, dimension: int) -> Iterator[Check]:
        is_finite, scales, is_convex = eagerly(_probe, jax.tree.map(peek, self), _probes(dimension))
        yield Check(is_finite, "norm must be finite for every w, but is not")
        yield Check(scales, "norm must scale with w, so that f(c·w) = c·f(w), but does not")
        yield Check(is_convex, "norm must be convex, so that f(u + v) ≤ f(u) + f(v), but is not")


def _probes(dimension: int) -> Float[np.ndarray, "2 count d"]:
    """Pairs of vectors in general position, some of them close to an axis or to each other."""
    random = np.random.default_rng(0)
    first, second = random.normal(size=(2, 96, dimension)) * 10 ** random.uniform(-1, 0, (2, 96, dimension))
    return np.stack([first, second + first * (np.arange(96) % 3 == 0)[:, None] * 4]).astype(float_type())


@jax.jit
def _probe(norm: TracedNorm, pairs: Float[Array, "2 count d"]) -> tuple[Array, Array, Array]:
    first, second = pairs
    values = norm.unguarded(jnp.stack([first, second, first + second, first * 64, first / 64]))
    allowance = epsilon() ** 0.5 * abs(values[:3]).max()
    scales = (abs(values[3] / 64 - values[0]) <= allowance) & (abs(values[4] * 64 - values[0]) <= allowance)
    return jnp.isfinite(values).all(), scales.all(), (values[2] <= values[0] + values[1] + allowance).all()
