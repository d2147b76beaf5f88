"""The normal distribution function, in a quarter of the operations that XLA's takes to compile and to run."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import erfcx

from jaxdrift._numerics.arrays import Values

_SCALE = 4.0


def _tail_polynomial() -> list[float]:
    """Φ(−x) = t·exp(−x²/2)·p(2t − 1) with t = 4/(4 + x), where p is smooth on [−1, 1]. This is its Chebyshev
    interpolant, highest power first, and is good to 10⁻¹⁴ of Φ(−x)."""

    def smooth_part(u: Any) -> Any:
        t = (u + 1) / 2
        return erfcx(_SCALE * (1 / t - 1) / math.sqrt(2)) / (2 * t)

    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(smooth_part, 21))[::-1].tolist()


_POLYNOMIAL = _tail_polynomial()


@jax.custom_jvp
def normal_cdf(x: Values) -> Values:
    """Φ(x), with its relative accuracy in the lower tail."""
    stretch = 1 + abs(x) * (1 / _SCALE)
    u: Any = 2 / stretch - 1
    # XLA repeats cheap arithmetic for each use of its result, but never a division, so that comes last.
    tail = jnp.exp(-0.5 * x * x) * functools.reduce(lambda p, coefficient: p * u + coefficient, _POLYNOMIAL) / stretch
    # Exactly a half at 0 keeps a symmetric loss symmetric.
    return jnp.where(x < 0, tail, jnp.where(x == 0, 0.5, 1 - tail))


@normal_cdf.defjvp
def _normal_cdf_tangent(primals: tuple[Values], tangents: tuple[Values]) -> tuple[Values, Values]:
    (x,) = primals
    return normal_cdf(x), jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5 * tangents[0]
