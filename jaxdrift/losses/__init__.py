"""Losses L(s). Each is called on one point, a scalar for d = 1 and `(d,)` otherwise, and returns a scalar."""

from jaxdrift.losses._base import Custom, Loss
from jaxdrift.losses._curves import Absolute, ClippedSquare, Exponential, Hinge, Logistic, Pinball, Square
from jaxdrift.losses._families import ConvexMajorant, Lipschitz, Monotone
from jaxdrift.losses._jumps import Interval, PiecewiseConstant, ZeroOne
from jaxdrift.losses._level_sets import Region
from jaxdrift.losses._polylines import PiecewiseLinear
from jaxdrift.losses._radial import Radial
from jaxdrift.losses._regions import Ball, Box, HalfSpace, Plurality

__all__ = [
    "Absolute",
    "Ball",
    "Box",
    "ClippedSquare",
    "ConvexMajorant",
    "Custom",
    "Exponential",
    "HalfSpace",
    "Hinge",
    "Interval",
    "Lipschitz",
    "Logistic",
    "Loss",
    "Monotone",
    "PiecewiseConstant",
    "PiecewiseLinear",
    "Pinball",
    "Plurality",
    "Radial",
    "Region",
    "Square",
    "ZeroOne",
]
