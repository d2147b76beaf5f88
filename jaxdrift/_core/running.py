"""Running a plan. A failure raises where it is known. Otherwise it is a status, and a NaN that stays out of the other
games' derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxdrift._core.accuracy import value_checks
from jaxdrift._core.everywhere import tail_checks
from jaxdrift._core.plan import TOO_COARSE, Plan, finer_plan
from jaxdrift._core.problem import Problem
from jaxdrift._core.reach import finite_loss
from jaxdrift._core.solution import Solution
from jaxdrift._numerics.arrays import Flag, Scalar, is_traced, known, peek
from jaxdrift._numerics.checks import GameError, Status, Verdict, enforce, first_failure
from jaxdrift._numerics.failures import (
    nan_gradient_unless,
    nan_unless,
    refuse_reverse_mode,
    stop_gradient_unless,
    unless_failed,
    without_derivative,
    without_second_derivative,
)
from jaxdrift._numerics.functions import forget_old_code, jit_with_functions
from jaxdrift._numerics.linear import total
from jaxdrift._numerics.modules import changed
from jaxdrift._numerics.progress import wait_for
from jaxdrift.games._noise import LatticeSteps
from jaxdrift.losses._payoff import Payoff

# In updates of a cell. Less is over in a few seconds.
_LONG_WORK = 5e8

Result = TypeVar("Result")


class Outcome(NamedTuple):
    """The verdict of a solve's checks, and whether its gradient in the loss can be trusted."""

    verdict: Verdict
    differentiable_in_loss: Flag


def solve_by(problem: Problem, plan: Plan, *, throw: bool, scheme: Any = None) -> Solution:
    """Run a plan. If it is checked and too coarse, the `scheme` makes finer ones."""
    solution, outcome, plan = _refining(_compiled_run, problem, plan, scheme)
    if throw:
        _raise_known_failure(problem, outcome)
    between = () if problem.kept.between is None else tuple(np.asarray(problem.kept.between).tolist())
    return changed(solution, _finer=_Finer(scheme, plan) if plan.request.checked else None, _between=between)


def value_by(problem: Problem, plan: Plan, scheme: Any) -> Scalar:
    def attempt(problem: Problem, plan: Plan) -> tuple[Scalar, Outcome]:
        if plan.cost.target is not None and plan.cost.target.reversible:
            return _in_kernel(_varying_alike(problem), plan)
        return _compiled_value(problem, plan, True)

    result, outcome, _ = _refining(attempt, problem, plan, scheme)
    _raise_known_failure(problem, outcome)
    return result


def _refining(
    attempt: Callable[[Problem, Plan], tuple[Result, Outcome]], problem: Problem, plan: Plan, scheme: Any
) -> tuple[Result, Outcome, Plan]:
    """Try finer plans for as long as the last is known to be too coarse, and there is one."""
    forget_old_code()
    while True:
        result, outcome = attempt(problem, plan)
        if plan.cost.updates > _LONG_WORK and not is_traced(outcome):
            wait_for(outcome.verdict.failed)
        failed = known(outcome.verdict.failed)
        status = outcome.verdict.errors[failed - 1][1] if failed else Status.OK
        if status not in TOO_COARSE or known(problem.status):
            return result, outcome, plan
        needed = float(peek(outcome.verdict.numbers)[:1].sum())
        # The points that a check asks for leave a margin, so fewer may do.
        finer = finer_plan(scheme, problem, plan, needed) or finer_plan(scheme, problem, plan, 0.6 * needed)
        if finer is None:
            return result, outcome, plan
        plan = finer


@dataclasses.dataclass(frozen=True)
class _Finer:
    """Solves a problem on the next grid after this plan's, for a query that needs it."""

    scheme: Any
    plan: Plan

    def __call__(self, problem: Problem) -> Solution | None:
        plan = finer_plan(self.scheme, problem, self.plan)
        return None if plan is None else solve_by(problem, plan, throw=True, scheme=self.scheme)


def run(problem: Problem, plan: Plan, differentiable: bool = True) -> tuple[Solution, Outcome]:
    """Solve a problem by a plan, and raise nothing.

    Unless it is `differentiable`, the derivatives of a failed game are not set apart. Then all that the games of a
    batch have in common is computed once.
    """
    with _mesh_of(problem):
        problem = _varying_alike(problem)
        if plan.cost.gradient_refusal is not None:
            problem = refuse_reverse_mode(problem, plan.cost.gradient_refusal)
        constant = jax.lax.stop_gradient(problem)
        measured, checks = plan.measure(constant)
        checks = [*checks, *tail_checks(constant, plan.request)]
        is_sound = (problem.status == Status.OK) & (first_failure(checks) == Status.OK)

        potential, later_checks = plan.run(
            stop_gradient_unless(is_sound, problem) if differentiable else problem, measured
        )
        result = potential.value()
        solved = jax.lax.stop_gradient(potential)
        error = solved.error(constant.origin, jnp.zeros(()))
        checks += [*later_checks, finite_loss(jnp.isfinite(result))]
        checks += value_checks(solved, jax.lax.stop_gradient(result), error, plan.settings.get("points"))
        status = jnp.where(problem.status == Status.OK, first_failure(checks), problem.status)
        ok, outcome = status == Status.OK, Outcome(Verdict.of(checks), potential.differentiable_in_loss())

        nan_gradient = _nan_gradient(problem, ok, outcome.differentiable_in_loss) if differentiable else jnp.zeros(())
        nan_gradient += without_second_derivative(plan.first_order_in(problem))
        error = None if error is None else jnp.where(ok, error, jnp.nan)
        return Solution(unless_failed(ok, result, nan_gradient), error, status, potential, nan_gradient), outcome


def _is_light(problem: Problem, plan: Plan, *_: Any) -> bool:
    """Whether a kernel runs the time loop, and no function of the user's is sampled many times in each cell."""
    is_sampled_often = problem.functions or (problem.dimension > 1 and problem.loss.facts.may_hide_breaks)
    return plan.cost.target is not None and not is_sampled_often


_compiled_run = jit_with_functions(run, is_light=_is_light, static_argnums=1)


def _mesh_of(problem: Problem) -> AbstractContextManager[None]:
    """Under `vmap` on a mesh with explicit axes, an array that is made from constants must be on that mesh too."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(problem))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    return nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh)


def _varying_alike(problem: Problem) -> Problem:
    """Inside `shard_map`, a loop's carry must vary over the same devices as all that it meets. So do all leaves."""

    def axes_of(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(problem)))
    return jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(axes - axes_of(leaf)), to="varying"), problem)


def _nan_gradient(problem: Problem, ok: Flag, differentiable_in_loss: Flag) -> Scalar:
    """Zero, with NaN for its derivatives where they cannot be trusted."""
    zero = nan_gradient_unless(ok, problem)
    if isinstance(problem.noise, LatticeSteps) and not problem.noise.lattice.takes_drift:
        zero += without_derivative(problem.delta)
    if problem.loss.facts.may_hide_breaks:
        zero += nan_gradient_unless(differentiable_in_loss, problem.loss)
    return zero


def _value(problem: Problem, plan: Plan, differentiable: bool) -> tuple[Scalar, Outcome]:
    solution, outcome = run(problem, plan, differentiable)
    return solution.value, outcome


_compiled_value = jit_with_functions(_value, is_light=_is_light, static_argnums=(1, 2))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _in_kernel(problem: Problem, plan: Plan) -> tuple[Scalar, Outcome]:
    """The value from a kernel. Its derivative in either mode is a dot product with its gradient.

    The two are then one program. Split in two, every array that passes between them would be a kernel to compile.
    """
    return _compiled_value(problem, plan, False)


@functools.partial(_in_kernel.defjvp, symbolic_zeros=True)
def _in_kernel_tangent(plan: Plan, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[PyTree, PyTree]:
    moves = jax.tree.map(lambda change: not isinstance(change, jax.custom_derivatives.SymbolicZero), tangents[0])
    moving, held = eqx.partition(primals[0], moves)
    result, outcome, gradient = _with_gradient(moving, plan, held)
    trusted = outcome.differentiable_in_loss if primals[0].loss.facts.may_hide_breaks else np.True_
    # What is known to be sound needs no guard, which an eager call would have to compile.
    concrete = known(result)
    is_sound = known(trusted) and concrete is not None and not np.isnan(concrete)
    change = _directional(gradient, eqx.filter(tangents[0], moves), None if is_sound else (result, trusted))
    return (result, outcome), (change, jax.custom_derivatives.zero_from_primal(outcome, symbolic_zeros=True))


@functools.partial(jit_with_functions, is_light=_is_light, static_argnums=1)
def _with_gradient(moving: Problem, plan: Plan, held: Problem) -> tuple[Scalar, Outcome, Problem]:
    of_moving = jax.value_and_grad(lambda moving: _value(eqx.combine(moving, held), plan, False), has_aux=True)
    (result, outcome), gradient = of_moving(moving)
    return result, outcome, jax.tree.map(lambda slope: jnp.where(jnp.isnan(result), 0, slope), gradient)


@functools.partial(jit_with_functions, is_light=lambda *_: True)
def _directional(gradient: Problem, change: Problem, outcome: tuple[Scalar, Flag] | None) -> Scalar:
    """`outcome` is the value, and whether its gradient in the loss can be trusted."""
    terms = jax.tree.leaves(jax.tree.map(lambda slope, move: (slope * move).sum(), gradient, change))
    if outcome is not None:
        terms += [nan_unless(~jnp.isnan(outcome[0]), change), nan_unless(outcome[1], change.loss)]
    return total(terms)


def _raise_known_failure(problem: Problem, outcome: Outcome) -> None:
    if known(outcome.verdict.failed):
        enforce(outcome.verdict.checks())
    trusted = known(outcome.differentiable_in_loss)
    if trusted is not None and not trusted:
        _refuse_gradient(problem.loss)


@jax.custom_jvp
def _refuse_gradient(loss: Payoff) -> None:
    """Does nothing, unless it is differentiated."""


@_refuse_gradient.defjvp
def _refuse_gradient_tangent(primals: tuple[Payoff], tangents: tuple[Payoff]) -> NoReturn:
    raise GameError(
        "the loss has a jump that it does not declare, so the gradient in its parameters would miss the jump's motion. "
        "In d=1, declare the jump in the loss's breakpoints; in any d, write it as a losses.Region(level, params)",
        Status.BAD_LOSS,
    )
