"""What a traced program shows of how its result depends on each input."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

# Any operation that is not listed may jump. That is the safe guess, since it only costs time.
_KINKED = {
    "abs",
    "max",
    "min",
    "clamp",
    "reduce_max",
    "reduce_min",
    "cummax",
    "cummin",
    "sqrt",
    "cbrt",
    "sort",
    "top_k",
}
_SMOOTH = """
    add add_any sub mul div neg pow integer_pow square rsqrt exp exp2 expm1 log log1p logistic sin cos tan asin acos
    atan sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma igamma igammac bessel_i0e bessel_i1e
    dot_general conv_general_dilated cholesky triangular_solve reduce_sum reduce_prod cumsum cumprod cumlogsumexp
    reshape squeeze broadcast_in_dim transpose rev slice dynamic_slice dynamic_update_slice gather scatter scatter-add
    concatenate stack unstack split tile pad iota copy copy_p device_put stop_gradient optimization_barrier pvary
    select_n and or not is_finite
""".split()  # noqa: SIM905


def dependence(program: Jaxpr) -> tuple[set[Var], set[Var], set[Var]]:
    """The inputs that the result may depend on, those that it may jump in, and those with a jump or a kink."""
    sources: dict[Var, set[Var]] = {each: {each} for each in [*program.constvars, *program.invars]}

    def behind(atoms: list[Var | Literal]) -> set[Var]:
        return set().union(*(sources[atom] for atom in atoms if isinstance(atom, Var)))

    jumping: set[Var] = set()
    kinked: set[Var] = set()
    for equation in used_equations(program):
        sources |= dict.fromkeys(equation.outvars, behind(equation.invars))
        if any(map(_may_jump, with_inner(equation))):
            jumping |= behind(equation.invars)
        if any(each.primitive.name in _KINKED for each in with_inner(equation)):
            kinked |= behind(equation.invars)
    read = behind(program.outvars)
    return read, read & jumping, read & (jumping | kinked)


def used_equations(program: Jaxpr) -> list[JaxprEqn]:
    """The equations that the result needs. `logsumexp`, for one, takes a sign that it then drops."""
    needed, used = {atom for atom in program.outvars if isinstance(atom, Var)}, []
    for equation in reversed(program.eqns):
        if needed.intersection(equation.outvars):
            needed |= {atom for atom in equation.invars if isinstance(atom, Var)}
            used.append(equation)
    return used[::-1]


def with_inner(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    yield equation
    for program in jaxprs_in_params(equation.params):
        for inner in used_equations(program):
            yield from with_inner(inner)


def _may_jump(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        return not jnp.issubdtype(equation.params["new_dtype"], jnp.floating)
    is_nan_test = name == "ne" and equation.invars[0] is equation.invars[1]
    has_program = any(True for _ in jaxprs_in_params(equation.params))
    return not (name in _SMOOTH or name in _KINKED or is_nan_test or has_program)
