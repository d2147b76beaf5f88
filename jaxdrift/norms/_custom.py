"""The user's own function as a norm."""

from collections.abc import Callable
from typing import Any

import equinox as eqx

from jaxdrift._display.printing import printed
from jaxdrift._validation.arrays import Scalar, as_float
from jaxdrift._validation.fields import as_parameters, unchecked
from jaxdrift._validation.functions import hoisted
from jaxdrift.norms._base import Norm


class Custom(Norm):
    """`fn(w, params)` for one vector w of shape `(d,)`, with gradients in `params`.

    It must be convex, and scale with w, as for any `Norm`. The function is static, so it must be pure.
    """

    fn: Callable[[Any, Any], Any] = eqx.field(static=True)
    params: Any

    def __init__(self, fn: Callable[[Any, Any], Any], params: Any = None):
        if not callable(fn):
            raise ValueError(f"fn must be a function of (w, params), not {fn!r}")
        self.fn, self.params = fn, as_parameters(params, "params")

    def __repr__(self) -> str:
        return printed(f"Custom[{getattr(self.fn, '__name__', type(self.fn).__name__)}]", {"params": self.params})

    def __call__(self, w: Any) -> Scalar:
        return self._function(as_float(w, "w", ndim=(0, 1), shape=lambda shape: shape or (1,)))

    def _function(self, w: Any) -> Any:
        return self.fn(w, self.params)

    def _without_closure(self, dimension: int) -> Norm:
        fn, params = hoisted(self.fn, (dimension,), self.params)
        return self if fn is self.fn else unchecked(type(self), **vars(self) | {"fn": fn, "params": params})
