"""Piecewise linear losses in one dimension."""

import abc
from collections.abc import Iterator
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Numbers, Point, Scalar
from jaxdrift._numerics.checks import Check, as_float
from jaxdrift._numerics.modules import changed, field_checks
from jaxdrift.losses._jumps import ascending
from jaxdrift.losses._payoff import Facts, StructuredLoss

Knots = Float[Array, " knots"]


def as_knots(knots: Numbers, least: int = 2) -> Knots:
    array = as_float(knots, "knots", ndim=(1,))
    if len(array) < least:
        raise ValueError(f"knots needs at least {least} entries, not {len(array)}")
    return array


def interpolate(knots: Knots, values: Knots, s: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The broken line through the values, with its end slopes continued."""
    piece = jnp.searchsorted(jax.lax.stop_gradient(knots[1:-1]), jax.lax.stop_gradient(s), method="scan_unrolled")
    slopes = jnp.diff(values) / jnp.diff(knots)
    # From the nearer knot, the line is exact at both.
    near = jnp.where(2 * s > knots[piece] + knots[piece + 1], piece + 1, piece)
    return values[near] + slopes[piece] * (s - knots[near])


class Polyline(eqx.Module):
    """What the losses share that are linear between their `knots`."""

    knots: Knots

    @abc.abstractmethod
    def _heights(self) -> Knots: ...

    def _checks(self) -> Iterator[Check]:
        yield from field_checks(self)
        yield ascending("knots", self.knots)

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return interpolate(self._breakpoints(), self._heights(), point[0])

    def _breakpoints(self) -> Knots:
        return self.knots


class PiecewiseLinear(Polyline, StructuredLoss):
    """The broken line through `values` at `knots`, with its end slopes continued."""

    values: Knots
    _facts: ClassVar[Facts] = Facts(has_straight_tails=True)

    def __init__(self, knots: Numbers, values: Numbers):
        self.knots = as_knots(knots)
        self.values = as_float(values, "values", ndim=(1,))
        if len(self.values) != len(self.knots):
            raise ValueError(f"values needs an entry for each of the {len(self.knots)} knots, not {len(self.values)}")

    def _heights(self) -> Knots:
        return self.values

    def _seen_from(self, origin: Point) -> StructuredLoss:
        return changed(self, knots=self.knots - origin[0])
