"""Where a step function of one number may jump, as its traced program shows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal, Var
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import float_type
from jaxdrift._numerics.dependence import used_equations, with_inner
from jaxdrift._numerics.functions import Function


class Step(NamedTuple):
    """An operation, the place of its operand that moves with the argument, and its other operand if it has one."""

    name: str
    place: int
    others: tuple[Var | Literal, ...]


# A comparison with a longer array is left to the search for jumps, whose work does not grow with it.
_MOST_AT_ONCE = 64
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
    found: dict[str, list[Step]] = {}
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
        path, step = paths[operands[place]], Step(name, place, (*operands[:place], *operands[place + 1 :]))
        kind: Any = result.aval
        keeps_type = kind.size == 1 and kind.dtype == float_type()
        is_reshape = name == "convert_element_type" or all(
            each.primitive.name in _RESHAPES for each in with_inner(equation)
        )
        if name in _COMPARISONS and 0 < kind.size <= _MOST_AT_ONCE:
            # `s < a` and `s >= a` change at one threshold.
            found[repr((path, step.others))] = [*path, step]
            stepwise.add(result)
        elif keeps_type and is_reshape and len(operands) == len(equation.outvars) == 1:
            paths[result] = path
        elif keeps_type and (name, place) in _INVERSES:
            paths[result] = [*path, step]
        else:
            return []
    return [] if any(each in paths for each in program.outvars if isinstance(each, Var)) else list(found.values())


def thresholds(function: Function) -> Float[Array, " thresholds"]:
    """The arguments at which its `comparisons` change, ascending. They are differentiable in its arrays."""
    paths = comparisons(function.program.jaxpr)
    operands = [each for path in paths for step in path for each in step.others]
    values = function.program(*function.arrays, jnp.ones(1), results=operands)
    # Literals cannot be hashed.
    value_of = {id(each): jnp.ravel(value) for each, value in zip(operands, values, strict=True)}
    found = []
    for *steps, comparison in paths:
        places = value_of[id(comparison.others[0])] if comparison.others else jnp.zeros(1)
        for step in reversed(steps):
            places = _INVERSES[step.name, step.place](places, *(value_of[id(each)] for each in step.others))
        found.append(places)
    # A threshold that is not finite is never crossed. At 0 it is one with no jump.
    return jnp.sort(jnp.nan_to_num(jnp.concatenate(found), posinf=0, neginf=0))
