"""Norms of the weights beyond the p-norms, which a game takes as plain numbers."""

from jaxdrift.norms._gauges import Polytope

__all__ = ["Polytope"]
