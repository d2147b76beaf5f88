"""Where a step function of one number may jump, as its traced program shows."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal, Var
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import float_type
from jaxdrift._numerics.dependence import used_equations, with_inner
from jaxdrift._numerics.functions import Function

# An operation, the place of its operand that moves with the argument, and its other operand if it has one.
Step = tuple[str, int, list[Var | Literal]]

_COMPARISONS = {"lt", "le", "gt", "ge", "sign"}
_RESHAPES = {"slice", "squeeze", "reshape", "broadcast_in_dim", "jit"}
# From the result y and the other operand c to the operand that moves.
_INVERSES: dict[tuple[str, int], Callable[..., Array]] = {
    ("neg", 0): lambda y: -y,
    ("abs", 0): lambda y: jnp.concatenate([-y, y]),
    ("add", 0): lambda y, c: y - c,
    ("add", 1): lambda y, c: y - c,
    ("sub", 0): lambda y, c: y + c,
    ("sub", 1): lambda y, c: c - y,
    ("mul", 0): lambda y, c: y / c,
    ("mul", 1): lambda y, c: y / c,
    ("div", 0): lambda y, c: y * c,
}


def comparisons(program: Jaxpr) -> list[list[Step]]:
    """The steps from the last argument to each comparison with a number that does not depend on it.

    There are none unless the argument reaches the result in no other way, and each step can be undone.
    """
    paths: dict[Any, list[Step]] = {program.invars[-1]: []}
    stepwise: set[Var] = set()
    found = []
    for equation in used_equations(program):
        name, operands = equation.primitive.name, equation.invars
        moving = [place for place, each in enumerate(operands) if isinstance(each, Var) and each in paths]
        has_steps = any(isinstance(each, Var) and each in stepwise for each in operands)
        if not moving:
            stepwise.update(equation.outvars if has_steps else ())
            continue
        if has_steps or len(moving) > 1:
            return []
        place, result = moving[0], equation.outvars[0]
        path, step = paths[operands[place]], (name, place, [*operands[:place], *operands[place + 1 :]])
        kind: Any = result.aval
        keeps_type = kind.size == 1 and kind.dtype == float_type()
        is_reshape = name == "convert_element_type" or all(
            each.primitive.name in _RESHAPES for each in with_inner(equation)
        )
        if name in _COMPARISONS:
            found.append([*path, step])
            stepwise.add(result)
        elif keeps_type and is_reshape and len(operands) == len(equation.outvars) == 1:
            paths[result] = path
        elif keeps_type and (name, place) in _INVERSES:
            paths[result] = [*path, step]
        else:
            return []
    return [] if any(each in paths for each in program.outvars if isinstance(each, Var)) else found


def thresholds(function: Function) -> Float[Array, " thresholds"]:
    """The arguments at which its `comparisons` change, ascending. They are differentiable in its arrays."""
    paths = comparisons(function.program.jaxpr)
    wanted = [each for path in paths for _, _, others in reversed(path) for each in others]
    operands = iter(function.program(*function.arrays, jnp.ones(1), results=wanted))
    found = []
    for *steps, (_, _, compared) in paths:
        places = jnp.ravel(next(operands)) if compared else jnp.zeros(1)
        for name, place, others in reversed(steps):
            places = _INVERSES[name, place](places, *(jnp.ravel(next(operands)) for _ in others))
        found.append(places)
    # A threshold that is not finite is never crossed, and a false one does no harm.
    return jnp.sort(jnp.nan_to_num(jnp.concatenate(found), posinf=0, neginf=0))
