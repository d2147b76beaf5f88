"""The exact distribution of the sheep in a discrete game."""

import operator
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.density import Flow
from jaxdrift._core.loop import march
from jaxdrift._core.problem import LatticeProblem
from jaxdrift._core.rounds_potential import costs_at, from_start, losses_at, round_at, stop_chances
from jaxdrift._numerics.arrays import Count, Flag, Scalar, epsilon, rearranged
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import non_negative
from jaxdrift._numerics.functions import jit_with_functions
from jaxdrift.losses._payoff import Payoff
from jaxdrift.solvers._lattice.plan import RecursionPlan
from jaxdrift.solvers._lattice.potential import LatticePotential
from jaxdrift.solvers._lattice.window import Window, displacements, moved

# The sheep that play, the cost so far, and the sheep that have just stopped.
_State = tuple[Window, Scalar, Window | None]


class LatticeFlow(Flow):
    """`masses` are of the sheep that still play. `ended` has those that stop before each round, if any can."""

    problem: LatticeProblem
    masses: Window
    costs: Float[Array, " times"]
    ended: Window | None
    rounds: tuple[int, ...] = eqx.field(static=True)

    def expect(self, loss: Payoff, slot: Int[Array, ""]) -> tuple[Scalar, Flag]:
        moves, _, mass = _at(self, slot)

        def total_loss(loss: Payoff, moves: Array, mass: Array) -> Scalar:
            losses = losses_at(self.problem, moves, loss)
            return (mass * jnp.where((mass == 0) & ~jnp.isfinite(losses), 0, losses)).sum()

        def of_round(inputs: tuple[Window, Array]) -> Scalar:
            ended, played = inputs
            mass = jnp.where(played < jnp.asarray(self.rounds)[slot], ended.values, 0)
            return total_loss(loss.at_time(played), displacements(self.problem, ended.corner, mass.shape, played), mass)

        mean = total_loss(loss, moves, mass)
        if self.ended is not None:
            mean += jax.lax.map(of_round, (self.ended, jnp.arange(self.problem.noise.rounds))).sum()
        return mean, jnp.ones((), bool)

    def cost(self, slot: int) -> Scalar:
        return self.costs[slot]

    def stopped(self, slot: int) -> Scalar:
        return jnp.zeros(()) if self.ended is None else jnp.sum(self.ended.values[: self.rounds[slot]])

    def on_grid(self, slot: int, offset: Scalar) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid"]]:
        cells = tuple(slice(self.rounds[slot] * span + 1) for span in self.problem.noise.lattice.span)
        reachable = operator.itemgetter(cells)
        _, points, mass = _at(self, slot)
        return rearranged(reachable, points), rearranged(reachable, mass + offset)

    def checks(self) -> Iterator[Check]:
        yield Check(
            abs(1 - self.masses.values[-1].sum() - self.stopped(-1))
            <= 4 * epsilon() * (self.problem.noise.rounds + 16),
            "sheep leave the band of the lattice that the solver keeps; pass a larger band to Recursion",
            Status.BAND_TOO_NARROW,
        )


@jit_with_functions
def _at(
    flow: LatticeFlow, slot: Count
) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid d"], Float[Array, "*grid"]]:
    """At a kept round: how far each cell lies from the start, its point, and its mass."""
    mass, played = flow.masses.values[slot], jnp.asarray(flow.rounds)[slot]
    moves = displacements(flow.problem, flow.masses.corner[slot], mass.shape, played)
    return moves, from_start(flow.problem, moves), mass


def lattice_flow(plan: RecursionPlan, solved: LatticePotential, rounds: tuple[int, ...]) -> LatticeFlow:
    """The exact distribution after each of these numbers of rounds."""
    problem, shape = solved.problem, solved.layout.shape

    def play_round(state: _State, played: Array) -> _State:
        (mass, corner), cost, ended = state
        moves = displacements(problem, corner, shape, played)
        after_round, transpose = jax.vjp(round_at(problem, played, moves).back, solved.after(played, corner, shape))
        if ended is not None:
            ended = Window(mass * stop_chances(problem, moves, played, solved.baseline.restore(after_round)), corner)
            mass -= ended.values
        if problem.running_cost is not None:
            costs = costs_at(problem, moves, played)
            cost += (mass * jnp.where(jnp.isfinite(costs), costs, 0)).sum()
        spread = Window(non_negative(transpose(mass)[0]), corner)
        return moved(spread, solved.corner(played + 1), shape, fill=0), cost, ended

    corner = solved.corner(0)
    start = Window(jnp.zeros(shape).at[tuple(-corner)].set(1), corner)
    first: _State = start, jnp.zeros(()), None if not problem.may_stop else start
    if not problem.may_stop:
        return LatticeFlow(problem, *march(play_round, first, rounds), rounds)
    masses, costs, ended = march(play_round, first, range(problem.noise.rounds + 1))
    masses, costs = jax.tree.map(lambda stack: stack[np.array(rounds)], (masses, costs))
    return LatticeFlow(problem, masses, costs, jax.tree.map(lambda stack: stack[1:], ended), rounds)
