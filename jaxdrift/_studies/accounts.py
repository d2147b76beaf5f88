"""What the sheep pay before the last round."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxdrift._core.problem import Problem
from jaxdrift._core.rounds_potential import costs_at, early_losses, losses_at
from jaxdrift._numerics.arrays import Count, Scalar

Moves = Float[Array, "sheep d"]


class Accounts(NamedTuple):
    """`paid` is the mean so far, and `playing` each sheep's chance of still being in the game. Where each stopped in
    one draw of that is kept in `stops`, as whether it has and its move from the start."""

    paid: Scalar
    playing: Float[Array, " #sheep"]
    stops: tuple[Bool[Array, " sheep"], Moves] | None

    @classmethod
    def opened(cls, problem: Problem, sheep: int) -> "Accounts":
        if not problem.may_stop:
            return cls(jnp.zeros(()), jnp.ones(1), None)
        return cls(jnp.zeros(()), jnp.ones(sheep), (jnp.zeros(sheep, bool), jnp.zeros((sheep, problem.dimension))))

    def before_round(
        self,
        problem: Problem,
        moves: Moves,
        played: Count,
        chances: Float[Array, " sheep"],
        key: PRNGKeyArray,
    ) -> "Accounts":
        paid, playing, stops = self
        if stops is not None:
            paid, playing = (
                paid + _weighted_mean(playing * chances, early_losses(problem, moves, played)),
                playing * (1 - chances),
            )
            drawn = jax.random.uniform(jax.random.fold_in(key, 1), chances.shape, chances.dtype) < chances
            stops = stops[0] | drawn, self.moves(moves)
        if problem.running_cost is not None:
            paid += _weighted_mean(playing, costs_at(problem, moves, played))
        return Accounts(paid, playing, stops)

    def charged(self, costs: Float[Array, " sheep"]) -> "Accounts":
        return self._replace(paid=self.paid + _weighted_mean(self.playing, costs))

    def moves(self, played_on: Moves) -> Moves:
        """Where the sheep are, given where they would be had none stopped."""
        return played_on if self.stops is None else jnp.where(self.stops[0][:, None], self.stops[1], played_on)

    def mean_loss(self, problem: Problem, played_on: Moves) -> Scalar:
        return self.paid + _weighted_mean(self.playing, losses_at(problem, played_on))


def _weighted_mean(shares: Float[Array, " #sheep"], amounts: Float[Array, " sheep"] | float) -> Scalar:
    return jnp.where(shares > 0, shares * amounts, 0).mean()
