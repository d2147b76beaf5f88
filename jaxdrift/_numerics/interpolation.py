"""Interpolation between the nodes of a grid and between snapshots, and Richardson extrapolation over grids."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._numerics.arrays import EitherArray, Point, Scalar, namespace
from jaxdrift._numerics.linear import combine, dot

_TAPS = 6


def _hermite_coefficients() -> np.ndarray:
    """Quintics that match the value and two derivatives at both ends of a cell, with fourth-order differences for the
    derivatives. The interpolant is twice differentiable, so the weights −∇φ are smooth."""
    differences = np.array([[0, 0, 12, 0, 0], [1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]]) / 12
    from_taps = np.vstack([np.pad(differences, [(0, 0), pad]) for pad in ((0, 1), (1, 0))])
    powers = [np.polynomial.Polynomial.basis(power) for power in range(_TAPS)]
    conditions = [[power.deriv(order)(end) for power in powers] for end in (0, 1) for order in range(3)]
    return np.linalg.solve(conditions, from_taps)


_HERMITE = _hermite_coefficients()
# The quintic B-spline, from the highest power. It is four times differentiable, but passes only near the nodes.
_SPLINE = (
    np.array(
        [
            [-1, 5, -10, 10, -5, 1],
            [5, -20, 30, -20, 5, 0],
            [-10, 20, 0, -20, 10, 0],
            [10, 20, -60, 20, 10, 0],
            [-5, -50, 0, 50, 5, 0],
            [1, 26, 66, 26, 1, 0],
        ]
    )
    / 120
)


def _polynomials(coefficients: Float[np.ndarray, "powers count"], x: Scalar) -> Float[Array, " count"]:
    """Horner's rule, from the highest power. `jnp.polyval` is a loop, which is slow to differentiate."""
    return functools.reduce(lambda values, row: values * x + row, coefficients.astype(x.dtype))


def interpolate(
    snapshots: Float[Array, "times *grid"], first: Int[Array, ""], weights: Float[Array, " used"], cell: Point
) -> Scalar:
    """Interpolate, at `cell` cells from the centre, the blend by `weights` of the snapshots from `first` on."""
    whole = jnp.floor(jax.lax.stop_gradient(cell))
    corner = whole.astype(first.dtype) + snapshots.shape[1] // 2 - 2
    patch = jax.lax.dynamic_slice(snapshots, (first, *corner), (len(weights),) + (_TAPS,) * len(cell))
    for fraction in (cell - whole)[::-1]:
        patch = dot(patch, _polynomials(_HERMITE[::-1], fraction))
    return dot(patch, weights)


def smoothed(values: Float[Array, " nodes"], cell: Scalar) -> Scalar:
    """The B-spline of the values on a line, at `cell` cells from the centre."""
    whole = jnp.floor(jax.lax.stop_gradient(cell))
    taps = jax.lax.dynamic_slice_in_dim(values, whole.astype(int) + len(values) // 2 - 2, _TAPS)
    return dot(taps, _polynomials(_SPLINE, cell - whole))


def resampled(values: Float[Array, "rows nodes"], cells: Float[np.ndarray, " count"]) -> Float[Array, "rows count"]:
    """The same interpolant on a line, at static places."""
    whole = np.floor(cells)
    weights = (np.vander(cells - whole, _TAPS, increasing=True) @ _HERMITE).astype(values.dtype)
    nodes = (whole.astype(int) + values.shape[1] // 2 - 2)[None] + np.arange(_TAPS)[:, None]
    return (values[:, nodes.clip(0, values.shape[1] - 1)] * weights.T[None]).sum(1)


def pieces_of(values: Float[Array, " nodes"]) -> tuple[Float[Array, " cells"], ...]:
    """The coefficients of the same interpolant on a line, in each cell. Many points then share this work."""
    taps = [values[tap : len(values) - _TAPS + 1 + tap] for tap in range(_TAPS)]
    return tuple(combine(row.tolist(), taps) for row in _HERMITE[::-1])


@jax.custom_jvp
def on_pieces(pieces: tuple[Float[Array, " cells"], ...], cell: Scalar) -> Scalar:
    whole = jnp.floor(jax.lax.stop_gradient(cell))
    index = whole.astype(jnp.int32) + len(pieces[0]) // 2
    coefficients = [each.at[index].get(mode="clip", wrap_negative_indices=False) for each in pieces]
    return functools.reduce(lambda value, coefficient: value * (cell - whole) + coefficient, coefficients)


@on_pieces.defjvp
def _on_pieces_tangent(primals: tuple[Any, Scalar], tangents: tuple[Any, Scalar]) -> tuple[Scalar, Scalar]:
    # Reverse mode then keeps one slope for each point, and not every step of Horner's rule.
    pieces, cell = primals
    slopes = tuple(each * (len(pieces) - 1 - place) for place, each in enumerate(pieces[:-1]))
    return on_pieces(pieces, cell), on_pieces(slopes, cell) * tangents[1] + on_pieces.fun(tangents[0], cell)


def lagrange_weights(position: Scalar, count: int) -> tuple[Int[Array, ""], Float[Array, " used"]]:
    """The first of the six snapshots nearest to `position` among `count` at 0, 1, 2, …, and the weight of each."""
    first = jnp.clip(jnp.floor(jax.lax.stop_gradient(position)) - 2, 0, count - _TAPS)
    coefficients = np.linalg.inv(np.vander(np.arange(_TAPS) - 2.5))
    return first.astype(int), _polynomials(coefficients, position - first - 2.5)


# The proportions of the cells of the three grids that make an answer.
ANSWER_LEVELS = (2, 3, 4)


def to_zero(measures: Float[EitherArray, " levels"], count: int) -> Float[EitherArray, " levels"]:
    """The weights that take the polynomial through the last `count` levels to a measure of 0. For a scheme of second
    order, the measure is the square of the spacing."""
    xp, places = namespace(measures), np.arange(len(measures))
    used = places >= len(measures) - count
    others = used[None] & (places[None] != places[:, None]) & used[:, None]
    ratios = measures[None] / xp.where(others, measures[None] - measures[:, None], 1)
    return xp.where(used, xp.where(others, ratios, 1).prod(1), 0)


def second_order_weights(levels: tuple[int, ...], count: int) -> Float[np.ndarray, " levels"]:
    return np.asarray(to_zero(np.array(levels) ** -2.0, count))


def stacked_levels(*, with_raised: bool, with_coarser: bool) -> tuple[int, ...]:
    """The answer's levels, after those that serve only the error estimate: a copy of the first, which begins from a
    raised loss, and a coarser one."""
    raised, coarser = ANSWER_LEVELS[:1] if with_raised else (), (1,) if with_coarser else ()
    return raised + coarser + ANSWER_LEVELS
