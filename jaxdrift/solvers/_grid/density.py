"""The Fokker–Planck equation (14), as the transpose of centred steps of PDE (12) on two grids.

A monotone step's transpose keeps mass and sign. Means are extrapolated over the two grids.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.density import Flow
from jaxdrift._core.loop import timetable
from jaxdrift._core.potential import RELATIVE_ERROR, SHARE_OF_RANGE
from jaxdrift._core.problem import LimitProblem
from jaxdrift._numerics.arrays import Flag, Scalar
from jaxdrift._numerics.failures import nan_gradient_unless, non_negative, straight_through
from jaxdrift._numerics.interpolation import second_order_weights
from jaxdrift._numerics.linear import beside, dot, mesh
from jaxdrift.losses._payoff import Payoff
from jaxdrift.solvers._grid.averaging import averages
from jaxdrift.solvers._grid.euler import Inner, Snapshots, euler_steps
from jaxdrift.solvers._grid.grid import Grid, Stack
from jaxdrift.solvers._grid.monotone import LEVELS, MonotonePlan, monotone_stencil
from jaxdrift.solvers._grid.potential import GridPotential
from jaxdrift.solvers._grid.terms import Payoffs, payoffs_on, with_terms

# The masses of the sheep that play, and what the rest have paid.
_State = tuple[Stack, Payoffs]


class GridFlow(Flow):
    """The masses of the sheep that still play, on a grid and on one with half its spacing. `paid` is the gradient in
    what those that have stopped would pay, which is their mass; and in the factor of the cost, which is the cost."""

    problem: LimitProblem
    grids: Grid
    masses: Float[Array, "times 2 *grid"]
    paid: Payoffs | None
    on_edge: Float[Array, "2 d *grid d"] | None
    checked: bool = eqx.field(static=True)

    def expect(self, loss: Payoff, slot: Int[Array, ""]) -> tuple[Scalar, Flag]:
        losses, unresolved = averages(self.problem, loss, self.grids)
        masses = self.masses[slot] if self.paid is None else self.masses[slot] + self.paid.means[slot]
        mean, on_levels = _extrapolated(masses * losses), (masses * losses).reshape(2, -1).sum(1)
        if self.paid is None or self.paid.stops is None or self.on_edge is None:
            mean = straight_through(jnp.clip(mean, losses[1].min(), losses[1].max()), mean)
        else:
            # The adversary stops on the high side of a jump, where a local mean would be too low.
            nodes, edges = jax.vmap(lambda grid: grid.nodes())(self.grids), self.on_edge
            for points, stopped in ((nodes, self.paid.stops.losses[slot]), (edges, self.paid.stops.at_edge[slot])):
                positions = self.grids.level(0).positions(jnp.reshape(points, (-1, self.problem.dimension)))
                paid = stopped * loss.sample(positions).reshape(stopped.shape)
                mean, on_levels = mean + _extrapolated(paid), on_levels + paid.reshape(2, -1).sum(1)
        mean = jnp.where(slot == 0, loss.sample(self.problem.origin), mean)
        mean += nan_gradient_unless(~unresolved.has_jump, loss) if loss.facts.may_hide_breaks else 0
        parts = jax.lax.stop_gradient((self.grids.level(-1), losses[-1], masses[-1], on_levels))
        return mean, _is_accurate(*parts) | (slot == 0) | (not self.checked)

    def on_grid(self, slot: int, offset: Scalar) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid"]]:
        grid = self.grids.level(-1)
        volumes = grid.axes.diagonal().prod() * grid.widths()[0]
        return grid.positions(grid.nodes()), self.masses[slot, -1] / volumes + offset

    def cost(self, slot: int) -> Scalar:
        return jnp.zeros(()) if self.paid is None else _extrapolated(self.paid.cost_factor[slot])

    def stopped(self, slot: int) -> Scalar:
        return jnp.zeros(()) if not self.problem.may_stop else 1 - _extrapolated(self.masses[slot])


def _is_accurate(grid: Grid, losses: Inner, masses: Inner, on_levels: Float[Array, " 2"]) -> Flag:
    """By the gap between the grids, and the share of the mean that comes from beside the finer one's boundary."""
    changes = abs(losses - losses[(grid.cells,) * losses.ndim])
    inwards = grid.used - abs(mesh([grid.line()] * losses.ndim))
    is_outer = (inwards * beside(grid.spacing, inwards)).min(-1) < 0.5
    # Extrapolation removes most of a gap that is small.
    error = abs(on_levels[1] - on_levels[0]) / 6 + jnp.where(is_outer, masses * changes, 0).sum()
    size = jnp.where(masses > 1e-3 * masses.max(), changes, 0).max()
    size = jnp.where(size > 0, size, changes.max())
    return ~(error > jnp.maximum(RELATIVE_ERROR * abs(on_levels[1]), SHARE_OF_RANGE * size))


def _extrapolated(terms: Float[Array, "2 *cells"]) -> Scalar:
    return dot(second_order_weights(LEVELS, 2), terms.reshape(2, -1).sum(1))


def grid_flow(plan: MonotonePlan, solved: GridPotential, times_kept: tuple[float, ...]) -> GridFlow:
    problem, grids, counts, baseline = solved.problem, solved.grids, plan.steps_per_segment, solved.loss.baseline
    reach, _ = plan.measure(jax.lax.stop_gradient(problem))
    payoffs = payoffs_on(problem, grids, baseline.remove(averages(problem, problem.loss, grids)[0]))
    thetas = np.array(plan.thetas)[::-1]
    # One segment's checkpoints fit in memory even where those of the whole solve would not.
    target = plan.cost.target and plan.cost.target._replace(reversible=True)

    def carry_forward(state: _State, segment: tuple[Stack, Scalar, Scalar]) -> tuple[_State, _State]:
        later, length, begin = segment
        times = timetable(problem.scheduled_delta, length / (1.0 * counts), counts, begin)

        def steps(later: Stack, payoffs: Payoffs) -> Snapshots:
            rules, _ = with_terms(problem, reach, grids, times, begin, monotone_stencil(problem), baseline, payoffs)
            return euler_steps(rules, later, plan.sizes.of_levels, times, target)

        masses, paid = jax.vjp(steps, later, payoffs)[1](state[0][:, None])
        state = non_negative(masses), jax.tree.map(jnp.add, state[1], paid)
        return state, state

    laters = jnp.moveaxis(solved.snapshots, 1, 0)[-2::-1]
    start: _State = (
        jax.vmap(jax.grad(Grid.at_start, 1))(grids, laters[0]),
        jax.tree.map(jnp.zeros_like, payoffs),
    )
    _, states = jax.lax.scan(carry_forward, start, (laters, jnp.asarray(-np.diff(thetas)), jnp.asarray(thetas[1:])))
    masses, paid = jax.tree.map(
        lambda first, rest: jnp.concatenate([first[None], rest[np.cumsum(plan.segments) - 1]]), start, states
    )
    if paid.stops is not None:
        # These are gradients in the losses before the baseline is taken off.
        paid = paid._replace(stops=jax.tree.map(lambda slope: slope * baseline.scale, paid.stops))
    on_edge = None if payoffs.stops is None else payoffs.stops.on_edge
    return GridFlow(problem, grids, masses, paid if problem.terms else None, on_edge, plan.request.checked)
