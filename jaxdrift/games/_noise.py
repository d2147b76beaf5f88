"""How the sheep are spread: by diffusions in the limit, by steps on a lattice, or by votes and gains on scores."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._numerics.arrays import (
    Count,
    EitherArray,
    Matrix,
    Numbers,
    Point,
    Scalar,
    epsilon,
    float_type,
    known,
    namespace,
    peek,
    show,
)
from jaxdrift._numerics.checks import Check, GameError, Status, as_float, finite
from jaxdrift._numerics.failures import nan_gradient_unless, stop_gradient_unless, straight_through, unless_failed
from jaxdrift._numerics.functions import jit_with_functions
from jaxdrift._numerics.linear import cholesky, dot, inverse
from jaxdrift.games._terms import Constant, FunctionTerm
from jaxdrift.steps._draws import Choices, find_choices
from jaxdrift.steps._lattice import Frame, Lattice, Steps, find_lattice, simplex
from jaxdrift.steps._sets import check_dimension, regular, step_checks, surround_message

Matrices = Float[Array, "choices d d"]

# Input that passed through float32, or was typed to seven digits, is still meant to be symmetric or to sum to zero.
TYPING_ERROR = 1e-6
MOST_CHOICES = 1000


class Diffusions(eqx.Module):
    """The noise of a continuous game: one matrix D, or several among which the adversary picks.

    Attributes:
        given: The steps if they `are_steps`, and otherwise the matrices.
        choices: What the adversary can make of more than d + 1 steps.
        may_rest: Whether it is on a line, and had a least variance of 0 when its game was built.
    """

    given: Constant | FunctionTerm
    start: Float[Array, "*d"]
    are_steps: bool = eqx.field(static=True)
    choices: Choices | None = eqx.field(static=True)
    may_rest: bool = eqx.field(static=True)

    @property
    def typical(self) -> Float[Array, "..."]:
        """What was given. A function's mean at the start only sets the scale of a grid, so it has no derivative."""
        if isinstance(self.given, Constant):
            return self.given.value
        return jax.lax.stop_gradient(self.given.near(self.start.reshape(-1), 1).value)

    @property
    def picks_variance(self) -> bool:
        dimension = self.given.shape[-1]
        return math.prod(self.given.shape) > dimension * (dimension + self.are_steps)

    @property
    def matrices(self) -> Matrices:
        """Those among which the adversary picks."""
        return diffusions_of(self.typical, self.choices) if self.are_steps else as_choices(jnp.asarray(self.typical))

    def at(self, point: Point, time: Scalar) -> Matrices:
        return as_choices(self.given(point, time)) if self.given.is_function else self.matrices

    @property
    @jit_with_functions
    def spread(self) -> Matrix:
        """The lower triangular matrix whose product with its transpose is D, or is the mean of several."""
        return cholesky(self.matrices.mean(0))

    @property
    @jit_with_functions
    def deviations(self) -> Point:
        """The largest standard deviation of each coordinate of the final position."""
        dimension = self.given.shape[-1]
        variances = self.matrices.reshape(-1, dimension**2)[:, :: dimension + 1]
        return jnp.sqrt(variances.max(0))


class LatticeSteps(eqx.Module):
    """The noise of a discrete game of these `rounds`."""

    steps: Steps
    lattice: Lattice = eqx.field(static=True)
    rounds: int = eqx.field(static=True)

    @property
    def frame(self) -> Frame:
        return Frame(self.lattice, self.steps)

    @property
    def deviations(self) -> Point:
        """A bound on the standard deviation of each coordinate of the final position."""
        return jnp.sqrt(self.rounds * abs(self.steps.min(0) * self.steps.max(0)))

    def rounding(self, start: Point, moves: Float[Array, "*cells d"], rounds: Count) -> Float[Array, "*cells"]:
        """A bound on the rounding error of a position this far from the start, that of the steps included. A position
        that is so near to a jump counts as on it."""
        step = abs(self.frame.basis).max()
        # A start such as 0.1 is rounded too. Far from the origin that allowance would swallow whole steps.
        typed = jnp.minimum(16 * epsilon() * abs(start).max(), 1e-3 * step)
        return typed + epsilon() * (8 * abs(moves).max(-1) + 2 * step * jnp.asarray(rounds, float))


class Scores(eqx.Module):
    """The noise of a symmetric game. A round gives `unit` to one class, or else to any set of experts."""

    count: int = eqx.field(static=True)
    unit: float = eqx.field(static=True)
    are_experts: bool = eqx.field(static=True)

    @property
    def deviations(self) -> Float[np.ndarray, " d"]:
        """The scale of the scores in the limit."""
        return np.ones(self.count, float_type())

    @property
    def steps(self) -> Float[np.ndarray, "k d"]:
        return self.unit * (gains(self.count).astype(float) if self.are_experts else np.eye(self.count))

    @property
    def picks_variance(self) -> bool:
        return self.are_experts

    def at(self, point: Point, time: Scalar) -> Matrices:
        """In the limit. The adversary gives the gain to a set of experts or to the rest, with equal chances."""
        if not self.are_experts:
            return (jnp.eye(self.count) - 1 / self.count)[None] / self.count
        sides = jnp.asarray(gains(self.count)[: 2 ** (self.count - 1)] - 0.5)
        return sides[:, :, None] * sides[:, None]

    def rounding(self, start: Point, moves: Float[Array, "*cells d"], rounds: Count) -> Float[Array, "*cells"] | float:
        return 0.0 if self.unit == 1 else jnp.full(moves.shape[:-1], 1e-5 * self.unit)


def gains(count: int) -> Int[np.ndarray, "outcomes count"]:
    return np.array(list(itertools.product((0, 1), repeat=count)), np.int32)


def as_diffusion(diffusion: Numbers) -> Float[Array, "*choices d d"]:
    array = as_float(diffusion, "diffusion", shape=lambda shape: shape or (1, 1))
    if array.size == 0 or array.ndim not in (2, 3) or array.shape[-2] != array.shape[-1]:
        raise GameError(
            f"diffusion must be a square matrix, or a list of them such as [[[0.25]], [[1]]], but has shape "
            f"{array.shape}; to solve many games use jax.vmap or jaxdrift.sweep"
        )
    check_dimension(array.shape[-1])
    if array.ndim == 3 and len(array) > MOST_CHOICES:
        raise GameError(f"diffusion has {len(array):,} matrices, over the limit of {MOST_CHOICES:,}", Status.TOO_LARGE)
    return array


def as_choices(diffusion: Float[Array, "*choices d d"]) -> Matrices:
    matrices = diffusion.reshape(-1, *diffusion.shape[-2:])
    return matrices if diffusion.shape[-1] == 1 else (matrices + matrices.mT) / 2


def spreading(diffusions: Matrices, hessian: Matrix) -> Float[Array, " choices"]:
    """½ tr(D·hessian), for each D."""
    return (diffusions * hessian[None]).sum((1, 2)) / 2


def choices_of(steps: Steps) -> Choices | None:
    """None where the diffusions have a formula: on a line, and for d + 1 steps."""
    count, dimension = steps.shape
    if dimension == 1 or count == dimension + 1:
        return None
    if (values := known(steps)) is None:
        raise GameError(
            f"more than d + 1 = {dimension + 1} steps must be concrete when the game is built, to find the adversary's "
            "variances; build the game outside jit or vmap and pass it in"
        )
    from scipy.spatial import ConvexHull  # It takes a while to import.

    if dimension > 3:
        raise GameError(f"the adversary picks the variance in d = 1, 2 or 3, not d={dimension}; use a DiscreteGame")
    if not ConvexHull(values / abs(values).max(0)).equations[:, -1].max() < -64 * epsilon():
        raise GameError(surround_message(steps))
    return find_choices(values, epsilon())


def lattice_for(steps: Steps | None, diffusion: Any) -> Lattice | None:
    """The lattice of the steps that `discretize` takes, if there is one and it is known."""
    if steps is not None and len(steps) > steps.shape[1] + 1:
        with contextlib.suppress(GameError):  # The limit exists without a lattice.
            return None if (values := known(steps)) is None else find_lattice(values)
        return None
    if steps is not None or diffusion.ndim == 2 or len(diffusion) == 1:
        return simplex((diffusion if steps is None else steps).shape[-1])
    if diffusion.shape[-1] > 1 or (variances := known(diffusion)) is None:
        return None
    gap = 1 - variances.min() / variances.max()
    cells = math.ceil(1.5 / gap - 1e-6) if gap > 1.5e-3 else 0
    origin = (1.0,) if gap == 1 else None
    return Lattice(((0,), (cells - 1,), (cells,)), origin) if cells else None


def line_steps(diffusion: Matrices, lattice: Lattice) -> Steps:
    """Steps −a, D₋/a and D₊/a have the variances D₋ and D₊. This a puts them on the lattice."""
    least, most = diffusion.min(), diffusion.max()
    back = jnp.sqrt(float(lattice.span[0]) * (most - least) - most)
    return jnp.stack([-back, least / back, most / back])[:, None]


def chances(steps: EitherArray) -> Float[Array, " k"]:
    """The one distribution of mean zero on d + 1 steps."""
    rest = -dot(steps[:1], inverse(steps[1:] - steps[:1]))[0]
    return namespace(steps).concatenate([1 - rest.sum(keepdims=True), rest])


def second_moment(steps: EitherArray, chances: Float[Array, " k"]) -> Matrix:
    return dot(steps.T * chances[None], steps)


def step_basis(steps: EitherArray, choices: Choices) -> Matrix:
    """Solvers read the steps only through this, which projects their gradient on linear maps of the set."""
    return dot(np.linalg.pinv(choices.coordinates), steps)


def diffusions_of(steps: Float[EitherArray, "k d"], choices: Choices | None) -> Matrices:
    """The second moments of the vertices of the distributions of mean zero."""
    if choices is not None:
        basis = step_basis(steps, choices)
        moments = np.reshape(choices.moments, (-1, *basis.shape))
        return dot(dot(moments, basis).mT, basis)
    if steps.shape[1] > 1:
        return second_moment(steps, chances(steps))[None]
    # On a line, two steps on either side of 0 have the variance of their product.
    most = -steps.min() * steps.max()
    if len(steps) == 2:
        return most.reshape(1, 1, 1)
    least = -jnp.where(steps < 0, steps, -jnp.inf).max() * jnp.where(steps >= 0, steps, jnp.inf).min()
    return jnp.stack([least, most]).reshape(2, 1, 1)


def steps_checks(steps: Steps, choices: Choices | None) -> Iterator[Check]:
    yield from step_checks(steps)
    values = peek(steps)
    if choices is not None:
        misfit = abs(dot(np.array(choices.coordinates), step_basis(values, choices)) - values)
        yield Check(
            (misfit.max(0) <= 256 * epsilon() * abs(values).max(0)).all(),
            lambda: "steps are no linear image of those that the game was built with; build a new game",
        )
    elif values.shape[1] == 1:
        yield Check((values.min() < 0) & (values.max() > 0), lambda: surround_message(steps))
    else:
        yield Check(chances(values).min() > 64 * epsilon(), lambda: surround_message(steps))


def diffusion_checks(diffusion: Float[Array, "*choices d d"]) -> Iterator[Check]:
    def not_definite() -> str:
        if diffusion.ndim == 2:
            return f"diffusion must be positive definite, but {show(diffusion)} has an eigenvalue that is 0 or less"
        return f"diffusion must have no negative eigenvalue, and a positive definite sum, but is {show(diffusion)}"

    yield from finite(diffusion=diffusion)
    matrices, d = peek(diffusion), diffusion.shape[-1]
    xp, whole = namespace(matrices), matrices if diffusion.ndim == 2 else matrices.sum(0)
    variances = whole.ravel()[:: d + 1]
    yield Check((variances > 0).all(), not_definite)
    if d == 1:
        yield Check((matrices >= 0).all(), not_definite)
        return
    deviations = xp.sqrt(variances)
    scales = deviations[np.newaxis] * deviations[:, np.newaxis]
    correlation, scaled = whole / scales, matrices.reshape(-1, d, d) / scales[np.newaxis]
    yield Check(
        (abs(scaled - scaled.mT) <= TYPING_ERROR).all(),
        lambda: f"diffusion must be symmetric, but is {show(diffusion)}",
    )
    # In two dimensions the eigenvalues are 1 ± the correlation.
    least = 1 - abs(correlation[1, 0]) if d == 2 else xp.linalg.eigvalsh(correlation)[0]
    yield Check(least > 64 * epsilon(), not_definite)
    if diffusion.ndim == 3:
        yield Check(xp.linalg.eigvalsh(scaled).min() >= -TYPING_ERROR, not_definite)


@jax.jit(static_argnums=(0, 1))
def discrete_steps(lattice: Lattice, is_steps: bool, noise_given: Array, sound: list[ArrayLike], root: float) -> Steps:
    """The steps, divided by `root`. Unless all is `sound` they are NaN, so that no fault is hidden."""
    ok = jnp.stack(sound).all()
    nan_gradient = nan_gradient_unless(ok, noise_given)
    given = stop_gradient_unless(ok, noise_given)
    if is_steps:
        made = straight_through(centred(given), given)
    elif lattice.is_simplex:
        d = lattice.dimension
        made = dot(regular(d), cholesky(d * given.reshape(d, d)).T)
    else:
        made = line_steps(given, lattice)
    return unless_failed(ok, made / root, nan_gradient)


def centred(steps: Any) -> Any:
    """A sum that is a typing error would grow to a drift of its own over many rounds."""
    is_meant_zero = (abs(steps.sum(0)) <= TYPING_ERROR * abs(steps).sum(0)).all()
    return namespace(steps).where(is_meant_zero, steps - steps.mean(0)[None], steps)
