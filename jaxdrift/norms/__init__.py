"""Norms of the weights beyond the p-norms, which a game takes as plain numbers."""

from jaxdrift.norms._base import Norm
from jaxdrift.norms._custom import Custom
from jaxdrift.norms._gauges import Polytope

__all__ = ["Custom", "Norm", "Polytope"]
