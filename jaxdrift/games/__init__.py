"""Games of many classes and of many experts. A position has a score for each, in any order."""

from jaxdrift.games._symmetric import experts, multiclass

__all__ = ["experts", "multiclass"]
