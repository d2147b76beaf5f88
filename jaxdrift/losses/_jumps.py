"""Piecewise constant losses in one dimension."""

from collections.abc import Iterator
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import Numbers, Point, Scalar, peek, show
from jaxdrift._numerics.checks import Check, as_float, require
from jaxdrift._numerics.modules import changed
from jaxdrift._numerics.tables import count_below, take
from jaxdrift.losses._payoff import STAIRCASE, Facts, Staircase, StructuredLoss, indicator


class ZeroOne(Staircase, StructuredLoss):
    """1 below the `threshold` and 0 above it: the loss of boost-by-majority. `tie` is the loss exactly on it."""

    threshold: Scalar
    tie: Scalar
    _facts: ClassVar[Facts] = STAIRCASE._replace(is_monotone=True, is_half_space=True)

    def __init__(self, threshold: ArrayLike = 0.0, tie: ArrayLike = 0.0):
        self.threshold = as_float(threshold, "threshold", ndim=(0,))
        self.tie = as_float(tie, "tie", ndim=(0,))

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        excess = self.threshold - point[0]
        return jnp.where(abs(excess) <= slack, self.tie, indicator(excess > 0))

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return self.threshold[None]

    def _seen_from(self, origin: Point) -> StructuredLoss:
        return changed(self, threshold=self.threshold - origin[0])

    def _levels(self) -> Float[Array, " levels"]:
        return jnp.array([1.0, 0.0])

    def _parameters(self) -> tuple[Array, ...]:
        return jnp.ones(1), self.threshold


class Interval(Staircase, StructuredLoss):
    """1 where |s| exceeds the `half_width`, and 0 within it. `tie` is the loss exactly on an end."""

    half_width: Scalar
    tie: Scalar
    _facts: ClassVar[Facts] = STAIRCASE._replace(rises_with_distance=True, is_interval=True)

    def __init__(self, half_width: ArrayLike, tie: ArrayLike = 0.0):
        self.half_width = as_float(half_width, "half_width", ndim=(0,))
        self.tie = as_float(tie, "tie", ndim=(0,))

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield require("half_width", self.half_width, lambda x: x >= 0, "at least 0")

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        excess = abs(point[0]) - self.half_width
        return jnp.where(abs(excess) <= slack, self.tie, indicator(excess > 0))

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return jnp.stack([-self.half_width, self.half_width])

    def _levels(self) -> Float[Array, " levels"]:
        return jnp.array([1.0, 0.0, 1.0])

    def _parameters(self) -> tuple[Array, ...]:
        return (self.half_width,)


class PiecewiseConstant(Staircase, StructuredLoss):
    """`values[i]` between `edges[i − 1]` and `edges[i]`; on an edge, the lower of the two values beside it."""

    edges: Float[Array, " breaks"]
    values: Float[Array, " levels"]
    _facts: ClassVar[Facts] = STAIRCASE

    def __init__(self, edges: Numbers, values: Numbers):
        self.edges = as_float(edges, "edges", ndim=(1,))
        self.values = as_float(values, "values", ndim=(1,))
        if len(self.values) != len(self.edges) + 1:
            raise ValueError(f"values needs one more entry than the {len(self.edges)} edges, not {len(self.values)}")

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield ascending("edges", self.edges)

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        below, above = count_below(self.edges, point[0] - slack), count_below(self.edges, point[0] + slack, or_at=True)
        return jnp.minimum(take(self.values, below), take(self.values, above))

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return self.edges

    def _seen_from(self, origin: Point) -> StructuredLoss:
        return changed(self, edges=self.edges - origin[0])

    def _levels(self) -> Float[Array, " levels"]:
        return self.values


def ascending(name: str, positions: Float[Array, " count"]) -> Check:
    values = peek(positions)
    return Check((values[1:] > values[:-1]).all(), lambda: f"{name} must increase strictly, but is {show(positions)}")
