"""The `design` function."""

import dataclasses
import functools
import inspect
import numbers
import time
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxdrift._numerics.arrays import Flag, Scalar, all_known, epsilon, float_type
from jaxdrift._numerics.checks import as_count, as_float, as_size
from jaxdrift._numerics.modules import printed
from jaxdrift._numerics.progress import progress_bar
from jaxdrift.games import _paths as paths

if TYPE_CHECKING:
    import optax

Objective = Callable[[PyTree], Scalar]

# BFGS keeps a square matrix of this many rows.
_MOST_FOR_BFGS = 2000
_EXTRAS = "design can give it params, value, grad, value_fn, obj_fn and grad_fn; bind any other with functools.partial"
_WINDOW = 20
_CHUNK = 1024
_SECONDS_PER_CHUNK = 0.25


@dataclasses.dataclass(frozen=True, repr=False)
class Design:
    """What `design` returns.

    Attributes:
        params: The best pytree that was met, with the structure of `initial`.
        objective: The objective there.
        history: The objective at each iteration, from the initial point on. For the default optimiser, whose line
            search tries points that it rejects, it is the least so far.
        objectives: The objective at the point that each iteration evaluated, whatever the optimiser, finite or not.
        converged: Whether the objective settled, rather than the iterations running out or a failure ending them.
    """

    params: PyTree
    objective: Scalar
    history: Float[np.ndarray, " iterations"]
    converged: bool
    objectives: Float[np.ndarray, " iterations"]

    def __setstate__(self, state: dict[str, object]) -> None:
        """Release 75f072a kept no `objectives`."""
        vars(self).update({"objectives": state["history"]} | state)

    def __repr__(self) -> str:
        fields = {"objective": self.objective, "iterations": len(self.history), "converged": self.converged}
        return printed("Design", fields)


class _Descent(NamedTuple):
    """The state of the compiled loop, which runs in chunks so that a bar can move and Ctrl-C is heard.

    Attributes:
        free: The point to evaluate next. `best` is the one with the `least` objective so far.
        recent: The objective in the last iterations that count towards settling.
        values: For each of the iterations that this chunk has `done`, its entries of `history` and `objectives`.
    """

    free: PyTree
    optimizer_state: PyTree
    best: PyTree
    least: Scalar
    recent: Float[Array, " window"]
    values: Float[Array, "chunk 2"]
    done: Int[Array, ""]
    converged: Flag
    failed: Flag


def design(
    objective: Objective,
    initial: PyTree,
    *,
    optimizer: "optax.GradientTransformation | None" = None,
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
        tolerance: Stop once 20 iterations in a row, pauses aside, agree to this relative difference.
        progress: Whether to show a bar; by default, once the loop has run for two seconds.

    An objective or a gradient that is not finite at `initial` raises `ValueError`. If one turns up later, the default
    optimiser steps back, and any other stops with a `RuntimeWarning` and the best point so far.
    """
    import optax  # It takes a while to import, which `import jaxdrift` should not.

    from jaxdrift._studies.bfgs import bfgs

    iterations = as_count(iterations, "iterations")
    tolerance = max(as_size(tolerance, "tolerance", zero=True), 4 * epsilon())
    free, held = _split(initial, [fixed] if isinstance(fixed, str) else fixed)
    if optimizer is None:
        optimizer = bfgs() if sum(leaf.size for leaf in jax.tree.leaves(free)) <= _MOST_FOR_BFGS else optax.lbfgs()
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformation(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must be an optax optimiser, such as optax.adam(0.01), not {optimizer!r}")

    def of_parts(free: PyTree, held: PyTree) -> Scalar:
        result = jnp.asarray(objective(eqx.combine(free, held)), float_type())
        if result.shape != ():
            raise ValueError(f"objective must return a scalar, but returned shape {result.shape}")
        return result

    no, unknown = np.zeros((), bool), np.full(_WINDOW, np.inf)
    state = _Descent(free, optimizer.init(free), free, np.inf, unknown, np.zeros((_CHUNK, 2)), 0, no, no)  # type: ignore[arg-type]
    # A weakly typed count would compile the loop twice.
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)
    descend = _compiled_loop(of_parts, optimizer, tolerance)
    history, count = np.zeros((0, 2), float_type()), 1
    # A trial that is not finite is the loop's own business.
    with progress_bar("Designing", iterations, progress) as advance, jax.debug_nans(False):
        while len(history) < iterations and not (state.converged or state.failed):
            began = time.monotonic()
            state = descend(state, held, np.array(min(count, iterations - len(history))))
            done = int(state.done)
            count = int(np.clip(count * _SECONDS_PER_CHUNK / (time.monotonic() - began + 1e-9), 1, _CHUNK))
            history = np.concatenate([history, np.asarray(state.values)[:done]])
            advance(done)

    if state.failed and len(history) == 1:
        # Outside the compiled loop, a bad game raises with its cause.
        start, _ = jax.value_and_grad(of_parts)(free, held)
        raise ValueError(f"the objective or its gradient is not finite at the initial point, where it is {start}")
    if state.failed:
        message = f"the objective or its gradient was not finite at iteration {len(history)}; returning the best before"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    accepted, objectives = history.T
    return Design(
        eqx.combine(state.best, held), state.least, accepted[np.isfinite(accepted)], bool(state.converged), objectives
    )


def _split(initial: PyTree, fixed: Sequence[str]) -> tuple[PyTree, PyTree]:
    """The leaves to train, in the working precision, and the rest."""

    def trainable(node: PyTree) -> PyTree:
        if not isinstance(node, eqx.Module):
            return eqx.is_inexact_array(node) or (isinstance(node, numbers.Real) and not isinstance(node, bool))
        held = [getattr(node, name) for name in paths.fixed_fields(node)]

        def inside(child: PyTree) -> PyTree:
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


def _largest(tree: PyTree) -> Scalar:
    return jnp.stack([abs(leaf).max(initial=0) for leaf in jax.tree.leaves(tree)]).max()


def _extra_arguments(
    optimizer: "optax.GradientTransformation", state: PyTree, objective: Objective, value: Scalar, gradient: PyTree
) -> dict[str, Callable[..., PyTree] | PyTree]:
    """What the optimiser's update wants besides the parameters. A line search refuses what it has no use for, and a
    chain hides its parts' signatures, so two of optax's optimisers are known by their states."""
    from optax.contrib import HutchinsonState, SAMState

    kinds = set(map(type, jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, SAMState | HutchinsonState))))
    usual = {"value": value, "grad": gradient, "value_fn": objective}
    rare = {"obj_fn": objective, "grad_fn": lambda free, _: jax.grad(objective)(free)}
    parameters = inspect.signature(optimizer.update).parameters
    wanted = {*parameters, *["grad_fn"] * (SAMState in kinds), *["obj_fn"] * (HutchinsonState in kinds)}
    if SAMState not in kinds and any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        wanted |= usual.keys()
    return {name: argument for name, argument in (usual | rare).items() if name in wanted}


def _compiled_loop(
    of_parts: Callable[..., Scalar], optimizer: "optax.GradientTransformation", tolerance: float
) -> Callable[..., _Descent]:
    from jaxdrift._studies.bfgs import Search

    def iterate(state: _Descent, held: PyTree) -> _Descent:
        objective = functools.partial(of_parts, held=held)
        value, gradient = jax.value_and_grad(objective)(state.free)
        sound = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((value, gradient))]).all()
        better = sound & (value < state.least)
        best = jax.tree.map(lambda new, old: jnp.where(better, new, old), state.free, state.best)
        least = jnp.where(better, value, state.least)
        extras = _extra_arguments(optimizer, state.optimizer_state, objective, value, gradient)
        # optax's own arithmetic mixes integers and floats.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            try:
                updates, optimizer_state = optimizer.update(gradient, state.optimizer_state, state.free, **extras)
            except TypeError as error:
                raise ValueError(f"the optimizer's update failed with: {error}. {_EXTRAS}") from error
        evaluated, moves = value, _largest(updates) > 0
        if isinstance(optimizer_state, Search):
            # Its evaluations include trials that it rejects.
            value, sound, moves = least, least < jnp.inf, jnp.ones((), bool)
        # An optimiser that pauses, to gather gradients or to warm up, has not settled unless the gradient has.
        is_level = _largest(gradient) * jnp.maximum(_largest(state.free), 1) <= tolerance * abs(least)
        recent = jnp.where(moves | is_level, jnp.append(state.recent[1:], value), state.recent)
        converged = sound & (jnp.ptp(recent) <= tolerance * abs(least))
        free = eqx.apply_updates(state.free, updates)
        values = state.values.at[state.done].set(jnp.stack([value, evaluated]))
        return _Descent(free, optimizer_state, best, least, recent, values, state.done + 1, converged, ~sound)

    @eqx.filter_jit
    def descend(state: _Descent, held: PyTree, count: Int[Array, ""]) -> _Descent:
        def go_on(state: _Descent) -> Flag:
            return (state.done < count) & ~state.converged & ~state.failed

        return jax.lax.while_loop(go_on, functools.partial(iterate, held=held), state._replace(done=0 * count))

    return descend
