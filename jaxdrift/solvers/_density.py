"""The `density` function."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._core.plan import DensityPlan
from jaxdrift._core.potential import Flow
from jaxdrift._core.running import solve_by
from jaxdrift._core.solution import Solution
from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import Scalar, all_known, epsilon, known, left_to_right, show
from jaxdrift._numerics.checks import Status, as_float, enforce, first_failure
from jaxdrift._numerics.failures import nan_gradient_unless, unless_failed
from jaxdrift._numerics.modules import printed
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._conversion import as_game
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.losses._base import Loss, StructuredLoss, structured
from jaxdrift.losses._custom import as_loss
from jaxdrift.solvers import Auto, HighOrder, Recursion
from jaxdrift.solvers._auto import choose_solver
from jaxdrift.solvers._solve import TimesLike, as_request


class Density(eqx.Module):
    """What `density` returns: where the sheep are under optimal play. `t` is one of `times`, and by default the last.

    Attributes:
        status: A code of `Status`; 0 is `OK`.
    """

    status: Int[Array, ""]
    _flow: Flow
    _nan_gradient: Scalar
    _times: tuple[float, ...] = eqx.field(static=True)

    def __repr__(self) -> str:
        return printed("Density", {"times": self.times})

    @property
    def times(self) -> np.ndarray:
        """The kept τ, or rounds."""
        return np.array(self._times)

    def expect(self, f: Callable[[Array], ArrayLike], t: float | None = None) -> Float[Array, "..."]:
        """The mean of `f` over the sheep. `f` is a loss, or a function from one point to a number or an array.

        A sheep that has stopped counts where it stopped.
        """
        dimension, slot = self._flow.game.dimension, self._slot(t)
        if callable(f) and not isinstance(f, Loss | type):
            shape = jax.eval_shape(lambda s: jnp.asarray(f(s)), self._flow.game.start).shape
            if shape:
                entries = [self.expect(lambda s, i=index: jnp.asarray(f(s))[i], t) for index in np.ndindex(shape)]  # type: ignore[misc]
                return jnp.stack(entries).reshape(shape)
        loss = as_loss(f, dimension)
        return _expect(self, structured(loss._without_closure(dimension)), slot)

    def cost(self, t: float | None = None) -> Scalar:
        """The mean running cost paid by then. At the end, it and the mean loss add up to the value."""
        return unless_failed(self.status == Status.OK, self._flow.cost(self._slot(t)), self._nan_gradient)

    def stopped(self, t: float | None = None) -> Scalar:
        """The share of the sheep whose game has ended before then."""
        return unless_failed(self.status == Status.OK, self._flow.stopped(self._slot(t)), self._nan_gradient)

    def on_grid(self, t: float | None = None) -> tuple[Float[Array, "*grid"], Float[Array, "*grid"]]:
        """Nodes, and the probability of each in a discrete game, or the density at each in a continuous one.

        It is of the sheep that still play. For d ≥ 2 the nodes have a last axis of coordinates.
        """
        failure = unless_failed(self.status == Status.OK, jnp.zeros(()), self._nan_gradient)
        nodes, values = self._flow.on_grid(self._slot(t), failure)
        return (nodes, values) if nodes.shape[-1] > 1 else left_to_right(nodes, values)

    def _slot(self, t: float | None) -> int:
        if self.status.ndim:
            raise ValueError("this is a batch of densities; query it under jax.vmap, as it was made")
        time = self._times[-1] if t is None else known(as_float(t, "t", ndim=(0,)))
        if time is None or not abs(self.times - time).min() <= 4 * epsilon():
            raise ValueError(f"t = {t} is not among the kept times {show(self.times)}; pass times=[...] to density")
        return int(np.argmin(abs(self.times - time)))


@jax.jit
def _expect(density: Density, loss: StructuredLoss, slot: Int[Array, ""]) -> Scalar:
    return unless_failed(density.status == Status.OK, density._flow.expect(loss, slot), density._nan_gradient)


def density(
    game: AbstractGame, solver: Solver | None = None, *, times: TimesLike = None, throw: bool = True
) -> Density:
    """The sheep's distribution when both players are optimal, so that `.expect(game.loss)` is the value (15), less
    any `.cost()`.

    It is exact for a discrete game. For a continuous one it solves the Fokker–Planck equation (14). Either way it
    keeps its mass and is never negative.

    Args:
        game: A `Game` or a `DiscreteGame`.
        solver: A `Recursion` or a `HighOrder`, for its size and its memory limit.
        times: The τ, or the rounds, to keep besides the last. `"all"` keeps every round, or every multiple of 0.02.
        throw: As for `solve`.
    """
    game = as_game(game)
    if isinstance(game, SymmetricGame):
        raise ValueError("density cannot take a game of many classes or experts; use play, with many sheep")
    if solver is None or isinstance(solver, Auto):
        solver = HighOrder() if isinstance(game, Game) else Recursion()
    if not isinstance(solver := choose_solver(game, solver), HighOrder | Recursion):
        raise ValueError(f"a density needs solvers.HighOrder() or solvers.Recursion(), not {solver!r}")
    planned = solver._density_plan(game, as_request(game, times, 0).times)
    solution = solve_by(game, planned.plan, throw=throw)
    flow, status, nan_gradient = _flow(planned, solution, game)
    if throw and (values := all_known(flow)) is not None:
        with jax.core.eval_context():
            enforce(values.checks())
    return Density(status, flow, nan_gradient, planned.times)


@jax.jit(static_argnums=0)
def _flow(planned: DensityPlan, solution: Solution, game: AbstractGame) -> tuple[Flow, Int[Array, ""], Scalar]:
    flow = solution._flow(planned)
    status = jnp.where(solution.status == Status.OK, first_failure(flow.checks()), solution.status)
    return flow, status, nan_gradient_unless(status == Status.OK, game)
