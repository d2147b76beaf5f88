"""Interpolation between the nodes of a grid, and between snapshots in time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._calculus.linear import dot
from jaxdrift._validation.arrays import Point, Scalar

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


def lagrange_weights(position: Scalar, count: int) -> tuple[Int[Array, ""], Float[Array, " used"]]:
    """The first of the six snapshots nearest to `position` among `count` at 0, 1, 2, …, and the weight of each."""
    first = jnp.clip(jnp.floor(jax.lax.stop_gradient(position)) - 2, 0, count - _TAPS)
    coefficients = np.linalg.inv(np.vander(np.arange(_TAPS) - 2.5))
    return first.astype(int), _polynomials(coefficients, position - first - 2.5)
