"""What the sheep pay before the last round."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxdrift._numerics.arrays import Count, Scalar
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.games._symmetric import SymmetricGame

Moves = Float[Array, "sheep d"]


class Accounts(NamedTuple):
    """`paid` is the mean so far, and `playing` each sheep's chance of still being in the game. Where each stopped in
    one draw of that is kept in `stops`, as whether it has and its move from the start."""

    paid: Scalar
    playing: Float[Array, " #sheep"]
    stops: tuple[Bool[Array, " sheep"], Moves] | None

    @classmethod
    def opened(cls, game: DiscreteGame | SymmetricGame, sheep: int) -> "Accounts":
        if game.stopping is None:
            return cls(jnp.zeros(()), jnp.ones(1), None)
        return cls(jnp.zeros(()), jnp.ones(sheep), (jnp.zeros(sheep, bool), jnp.zeros((sheep, game.dimension))))

    def before_round(
        self,
        game: DiscreteGame | SymmetricGame,
        moves: Moves,
        played: Count,
        chances: Float[Array, " sheep"],
        key: PRNGKeyArray,
    ) -> "Accounts":
        paid, playing, stops = self
        if stops is not None:
            paid, playing = paid + _weighted_mean(playing * chances, game._losses_at(moves)), playing * (1 - chances)
            drawn = jax.random.uniform(jax.random.fold_in(key, 1), chances.shape, chances.dtype) < chances
            stops = stops[0] | drawn, self.moves(moves)
        if isinstance(game, DiscreteGame) and game.running_cost is not None:
            paid += _weighted_mean(playing, game._costs_at(moves, played))
        return Accounts(paid, playing, stops)

    def charged(self, costs: Float[Array, " sheep"]) -> "Accounts":
        return self._replace(paid=self.paid + _weighted_mean(self.playing, costs))

    def moves(self, played_on: Moves) -> Moves:
        """Where the sheep are, given where they would be had none stopped."""
        return played_on if self.stops is None else jnp.where(self.stops[0][:, None], self.stops[1], played_on)

    def mean_loss(self, game: DiscreteGame | SymmetricGame, played_on: Moves) -> Scalar:
        return self.paid + _weighted_mean(self.playing, game._losses_at(played_on))


def _weighted_mean(shares: Float[Array, " #sheep"], amounts: Float[Array, " sheep"] | float) -> Scalar:
    return jnp.where(shares > 0, shares * amounts, 0).mean()
