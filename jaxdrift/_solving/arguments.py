"""Turning the arguments of `solve` into a request."""

from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxdrift._games.common import AbstractGame
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._games.symmetric import SymmetricGame
from jaxdrift._schemes.plan import Request
from jaxdrift._validation.arrays import as_size, show

MOST_TIMES = 10**6

TimesLike = ArrayLike | Sequence[float] | Literal["all"] | None


def as_request(game: AbstractGame, times: TimesLike, region: float) -> Request:
    region = as_size(region, "region", zero=True, infinite=True)
    if isinstance(times, str) and times == "all":
        return Request("all", region)
    if (count := len(times) if isinstance(times, range | list) else getattr(times, "size", 0)) > MOST_TIMES:
        raise ValueError(f"times has {count:,} entries, over the limit of {MOST_TIMES:,}; pass times='all'")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(times)):
        raise ValueError("times is static, so it cannot be traced; pass Python numbers, or times='all'")
    values = np.asarray([] if times is None else list(times) if isinstance(times, range) else times).ravel()
    if values.dtype.kind not in "fiu":
        raise ValueError(f"times must be a list of numbers or 'all', not {times!r}")
    if isinstance(game, DiscreteGame | SymmetricGame) and game.rounds is not None:
        if not ((values >= 0) & (values <= game.rounds) & (abs(values - np.round(values)) < 1e-6)).all():
            raise ValueError(f"times must be whole rounds from 0 to {game.rounds}, not {show(values)}")
        return Request(tuple(sorted({0, *np.round(values).astype(int).tolist()})), region)
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"times must lie in [0, 1], not {show(values)}")
    return Request(tuple(sorted({0.0, *values.astype(float).tolist()})), region)
