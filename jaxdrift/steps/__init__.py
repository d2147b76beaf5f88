"""Step sets, and the largest drift that they allow. A set is an array `(k, d)`, or a flat list for d = 1."""

from jaxdrift.steps._sets import max_delta, regular, triangle

__all__ = ["max_delta", "regular", "triangle"]
