"""The user's own function as a norm."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from jaxdrift._numerics.arrays import Numbers, Scalar
from jaxdrift._numerics.checks import as_float
from jaxdrift._numerics.functions import Parametrised
from jaxdrift._numerics.modules import as_parameters, printed
from jaxdrift.norms._base import Norm


class Custom(Norm):
    """`fn(w, params)` for one vector w of shape `(d,)`, with gradients in `params`.

    It must be convex, and scale with w, as for any `Norm`.
    """

    fn: Parametrised = eqx.field(static=True)
    params: PyTree

    def __init__(self, fn: Parametrised, params: PyTree = None):
        if not callable(fn):
            raise ValueError(f"fn must be a function of (w, params), not {fn!r}")
        self.fn, self.params = fn, as_parameters(params, "params")

    def __repr__(self) -> str:
        return printed(f"Custom[{getattr(self.fn, '__name__', type(self.fn).__name__)}]", {"params": self.params})

    def __call__(self, w: Numbers) -> Scalar:
        return jnp.asarray(self._function(as_float(w, "w", ndim=(0, 1), shape=lambda shape: shape or (1,))))

    def _function(self, w: Array) -> ArrayLike:
        return self.fn(w, self.params)
