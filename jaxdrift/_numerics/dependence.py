"""What a traced program shows of how its result depends on each input."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

_JUMPING = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin", "atan2"}
_KINKED = {"abs", "max", "min", "clamp", "reduce_max", "reduce_min", "sqrt"}
_HIDDEN = {"pure_callback", "io_callback", "ffi_call"}


def dependence(program: Jaxpr) -> tuple[set[Var], set[Var], set[Var]]:
    """The inputs that the result may depend on, those that it may jump in, and those with a jump or a kink."""
    sources: dict[Var, set[Var]] = {each: {each} for each in [*program.constvars, *program.invars]}

    def behind(atoms: list[Var | Literal]) -> set[Var]:
        return set().union(*(sources[atom] for atom in atoms if isinstance(atom, Var)))

    jumping: set[Var] = set()
    kinked: set[Var] = set()
    for equation in _used(program):
        sources |= dict.fromkeys(equation.outvars, behind(equation.invars))
        if any(map(_may_jump, _with_inner(equation))):
            jumping |= behind(equation.invars)
        if any(each.primitive.name in _KINKED for each in _with_inner(equation)):
            kinked |= behind(equation.invars)
    read = behind(program.outvars)
    return read, read & jumping, read & (jumping | kinked)


def _used(program: Jaxpr) -> list[JaxprEqn]:
    """The equations that the result needs. `logsumexp`, for one, takes a sign that it then drops."""
    needed, used = {atom for atom in program.outvars if isinstance(atom, Var)}, []
    for equation in reversed(program.eqns):
        if needed.intersection(equation.outvars):
            needed |= {atom for atom in equation.invars if isinstance(atom, Var)}
            used.append(equation)
    return used[::-1]


def _with_inner(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    yield equation
    for program in jaxprs_in_params(equation.params):
        for inner in _used(program):
            yield from _with_inner(inner)


def _may_jump(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "convert_element_type":
        return not jnp.issubdtype(equation.params["new_dtype"], jnp.floating)
    return equation.primitive.name in _JUMPING | _HIDDEN
