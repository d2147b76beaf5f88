"""The exact distribution of the sheep in a discrete game."""

import operator
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._lattice.field import LatticeField
from jaxdrift._lattice.plan import RecursionPlan
from jaxdrift._lattice.window import Window, displacements, from_start, moved, sampled_loss
from jaxdrift._schemes.field import Flow
from jaxdrift._schemes.loop import march
from jaxdrift._validation.arrays import Count, Scalar, epsilon, rearranged
from jaxdrift._validation.checks import Check
from jaxdrift._validation.failures import non_negative
from jaxdrift._validation.status import Status
from jaxdrift.losses._base import StructuredLoss


class LatticeFlow(Flow):
    game: DiscreteGame
    masses: Window
    rounds: tuple[int, ...] = eqx.field(static=True)

    def expect(self, loss: StructuredLoss, slot: Int[Array, ""]) -> Scalar:
        moves, _, mass = _at(self, slot)
        losses = sampled_loss(self.game, moves, loss)
        return (mass * jnp.where((mass == 0) & ~jnp.isfinite(losses), 0, losses)).sum()

    def on_grid(self, slot: int, offset: Scalar) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid"]]:
        reachable = tuple(slice(self.rounds[slot] * span + 1) for span in self.game._lattice.span)
        _, points, mass = _at(self, slot)
        return rearranged(operator.itemgetter(reachable), points), rearranged(
            operator.itemgetter(reachable), mass + offset
        )

    def checks(self) -> Iterator[Check]:
        yield Check(
            abs(1 - self.masses.values[-1].sum()) <= 4 * epsilon() * (self.game.rounds + 16),
            lambda: "sheep leave the band of the lattice that the solver keeps; pass a larger band to Recursion",
            Status.BAND_TOO_NARROW,
        )


@jax.jit
def _at(
    flow: LatticeFlow, slot: Count
) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid d"], Float[Array, "*grid"]]:
    mass, played = flow.masses.values[slot], jnp.asarray(flow.rounds)[slot]
    moves = displacements(flow.game, flow.masses.corner[slot], mass.shape, played)
    return moves, from_start(flow.game, moves), mass


def lattice_flow(plan: RecursionPlan, field: LatticeField, rounds: tuple[int, ...]) -> LatticeFlow:
    """The exact distribution after each of these numbers of rounds."""
    shape = field.layout.shape

    def play_round(mass: Window, played: Array) -> Window:
        (spread,) = jax.vjp(field.game._round(played).back, field.after(played, mass.corner, shape))[1](mass.values)
        return moved(Window(non_negative(spread), mass.corner), field.corner(played + 1), shape, fill=0)

    corner = field.corner(0)
    start = Window(jnp.zeros(shape).at[tuple(-corner)].set(1), corner)
    return LatticeFlow(field.game, march(play_round, start, rounds), rounds)
