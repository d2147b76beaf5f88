"""The `design` function."""

import dataclasses
import functools
import numbers
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._display.printing import printed
from jaxdrift._display.progress import progress_bar
from jaxdrift._games import paths
from jaxdrift._validation.arrays import Scalar, all_known, as_count, as_float, as_size, epsilon, float_type

# BFGS keeps a square matrix of this many rows.
_MOST_FOR_BFGS = 2000
_WINDOW = 20
_CHUNK = 1024
_SECONDS_PER_CHUNK = 0.25


@dataclasses.dataclass(frozen=True, repr=False)
class Design:
    """What `design` returns.

    Attributes:
        params: The best pytree that was met, with the structure of `initial`.
        objective: The objective there.
        history: The objective at each iteration, from the initial point on.
        converged: Whether the objective settled, rather than the iterations running out or a failure ending them.
    """

    params: Any
    objective: Scalar
    history: Float[np.ndarray, " iterations"]
    converged: bool

    def __repr__(self) -> str:
        fields = {"objective": self.objective, "iterations": len(self.history), "converged": self.converged}
        return printed("Design", fields)


class _Descent(NamedTuple):
    free: Any
    optimizer_state: Any
    best: Any
    least: Scalar
    recent: Float[Array, " window"]
    converged: Bool[Array, ""]
    failed: Bool[Array, ""]


def design(
    objective: Callable[[Any], Any],
    initial: Any,
    *,
    optimizer: Any = None,
    iterations: int = 1000,
    fixed: str | Sequence[str] = (),
    tolerance: float = 1e-6,
    progress: bool | None = None,
) -> Design:
    """Minimise `objective(pytree)`, a scalar, in a compiled loop.

    Args:
        objective: A differentiable function, such as `lambda loss: value(Game(loss=loss, delta=1.0))`.
        initial: Where to start. Its numbers and floating arrays are trained.
        optimizer: Any optax optimiser. The default is BFGS with a line search that tolerates kinks, where an iteration
            is one evaluation; beyond 2,000 parameters it is `optax.lbfgs()`.
        iterations: The most to take.
        fixed: Dotted paths of the arrays or branches to hold, such as `"knots"`.
        tolerance: Stop once 20 iterations in a row agree to this relative difference.
        progress: Whether to show a bar; by default, once the loop has run for two seconds.

    An objective or a gradient that is not finite at `initial` raises `ValueError`. If one turns up later, the default
    optimiser steps back, and any other stops with a `RuntimeWarning` and the best point so far.
    """
    import optax  # It takes a while to import, which `import jaxdrift` should not.

    from jaxdrift._design.bfgs import bfgs

    iterations = as_count(iterations, "iterations")
    tolerance = max(as_size(tolerance, "tolerance", zero=True), 4 * epsilon())
    free, held = _split(initial, [fixed] if isinstance(fixed, str) else fixed)
    if optimizer is None:
        optimizer = bfgs() if sum(leaf.size for leaf in jax.tree.leaves(free)) <= _MOST_FOR_BFGS else optax.lbfgs()
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must be an optax optimiser, such as optax.adam(0.01), not {optimizer!r}")

    def of_parts(free: Any, held: Any) -> Scalar:
        result = jnp.asarray(objective(eqx.combine(free, held)), float_type())
        if result.shape != ():
            raise ValueError(f"objective must return a scalar, but returned shape {result.shape}")
        return result

    no, unknown = np.zeros((), bool), np.full(_WINDOW, np.nan, float_type())
    state = _Descent(free, optimizer.init(free), free, np.array(np.inf, float_type()), unknown, no, no)  # type: ignore[arg-type]
    # A weakly typed count would compile the loop twice.
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)
    descend = _compiled_loop(of_parts, optax.with_extra_args_support(optimizer), tolerance)
    history, count = np.zeros(0, float_type()), 1
    with progress_bar("Designing", iterations, progress) as advance:
        while len(history) < iterations and not (state.converged or state.failed):
            began = time.monotonic()
            state, values, done = jax.block_until_ready(
                descend(state, held, np.array(min(count, iterations - len(history))))
            )
            count = int(np.clip(count * _SECONDS_PER_CHUNK / (time.monotonic() - began + 1e-9), 1, _CHUNK))
            history = np.append(history, np.asarray(values)[: int(done)])
            advance(int(done))

    if state.failed and len(history) == 1:
        # Outside the compiled loop, a bad game raises with its cause.
        start, _ = jax.value_and_grad(of_parts)(free, held)
        raise ValueError(f"the objective or its gradient is not finite at the initial point, where it is {start}")
    if state.failed:
        message = f"the objective or its gradient was not finite at iteration {len(history)}; returning the best before"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Design(eqx.combine(state.best, held), state.least, history[np.isfinite(history)], bool(state.converged))


def _split(initial: Any, fixed: Sequence[str]) -> tuple[Any, Any]:
    """The leaves to train, in the working precision, and the rest."""

    def trainable(node: Any) -> Any:
        if not isinstance(node, eqx.Module):
            return eqx.is_inexact_array(node) or (isinstance(node, numbers.Real) and not isinstance(node, bool))
        held = [getattr(node, name) for name in paths.fixed_fields(node)]

        def inside(child: Any) -> Any:
            if isinstance(child, numbers.Real) or any(child is part for part in held):
                return jax.tree.map(lambda _: False, child)
            return trainable(child)

        return jax.tree.map(inside, node, is_leaf=lambda child: child is not node and isinstance(child, eqx.Module))

    chosen = jax.tree.map(trainable, initial, is_leaf=lambda node: isinstance(node, eqx.Module))
    for path in fixed:
        nothing = jax.tree.map(lambda _: False, paths.subtree(initial, path))
        chosen = eqx.tree_at(lambda tree, path=path: paths.subtree(tree, path), chosen, nothing)  # type: ignore[misc]
    free, held = eqx.partition(initial, chosen)
    if not jax.tree.leaves(free):
        raise ValueError("initial has no numbers or floating arrays that are free to train")
    if all_known(free) is None:
        raise ValueError("design runs eagerly, and compiles its own loop; call it outside jit and vmap")
    return jax.tree.map(lambda leaf: as_float(leaf, "initial"), free), held


def _compiled_loop(of_parts: Callable[..., Scalar], optimizer: Any, tolerance: float) -> Callable[..., Any]:
    from jaxdrift._design.bfgs import Search

    def iterate(state: _Descent, held: Any) -> _Descent:
        objective = functools.partial(of_parts, held=held)
        value, gradient = jax.value_and_grad(objective)(state.free)
        sound = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((value, gradient))]).all()
        better = sound & (value < state.least)
        best = jax.tree.map(lambda new, old: jnp.where(better, new, old), state.free, state.best)
        least = jnp.where(better, value, state.least)
        updates, optimizer_state = optimizer.update(
            gradient, state.optimizer_state, state.free, value=value, grad=gradient, value_fn=objective
        )
        if isinstance(optimizer_state, Search):
            # Its evaluations include trials that it rejects.
            value, sound = least, least < jnp.inf
        recent = jnp.append(state.recent[1:], value)
        converged = sound & (jnp.ptp(recent) <= tolerance * abs(least))
        return _Descent(eqx.apply_updates(state.free, updates), optimizer_state, best, least, recent, converged, ~sound)

    @eqx.filter_jit
    def descend(
        state: _Descent, held: Any, count: Int[Array, ""]
    ) -> tuple[_Descent, Float[Array, " chunk"], Int[Array, ""]]:
        def step(carry: Any) -> Any:
            state = iterate(carry[0], held)
            return state, carry[1].at[carry[2]].set(state.recent[-1]), carry[2] + 1

        def go_on(carry: Any) -> Bool[Array, ""]:
            return (carry[2] < count) & ~carry[0].converged & ~carry[0].failed

        return jax.lax.while_loop(go_on, step, (state, jnp.zeros(_CHUNK), jnp.zeros_like(count)))

    return descend
