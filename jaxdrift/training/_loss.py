"""The class `PotentialLoss`."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import Scalar, known, show
from jaxdrift._numerics.checks import as_float, enforce, finite, require
from jaxdrift.games._common import AbstractGame
from jaxdrift.training._plurality import Plurality
from jaxdrift.training._solved import SolvedGame, solved_game

# The default, chosen by trials on the data that scripts/benchmarks/training.py lists as seen. The unit is the deviation
# of a final lead.
_DRIFT, _SHARE_OF_LUCK = 3.95, 0.30
_DESIGNED = {"scale": 0.6, "margin": 1.6, "last_time": 0.98}
_PLAIN = {"scale": 1.0, "margin": 0.0, "last_time": 1.0}
# Larger logits count as this, so that neither their differences nor a straight tail overflows.
_LARGEST = 1e18
# By convention, the label of padding.
_MASKED = -100
# A share that is added up step by step may end a little above 1.
_ROUNDING_OF_TIME = 1e-4


class PotentialLoss(eqx.Module):
    """A training loss that is a game's potential. Call it as `loss(logits, labels, t)`.

    The game is solved once, here. Make the loss inside a differentiated function, and gradients reach the game. A game
    whose potential cannot be had at any logits, to the solvers' accuracy, is refused.

    Args:
        game: A game in one dimension, whose position is the label's logit less the other's; or the limit of
            `games.multiclass`, whose scores are the logits. The default is the plurality game that was designed for
            noisy labels. It takes any number of classes, and its time is `last_time`·t^0.2.
        scale: The scores are the logits times this. It is 1 for a game of yours, and otherwise 0.6.
        margin: This is taken off the label's score. It is 0 for a game of yours, and otherwise 1.6.
        last_time: The game's time τ at the end of training. It is 1 for a game of yours, and otherwise 0.98.
        solver: What solves the game.
    """

    scale: Scalar
    margin: Scalar
    last_time: Scalar
    _potential: Plurality | SolvedGame

    def __init__(
        self,
        game: AbstractGame | None = None,
        *,
        scale: ArrayLike | None = None,
        margin: ArrayLike | None = None,
        last_time: ArrayLike | None = None,
        solver: Solver | None = None,
    ):
        if game is None and solver is not None:
            raise ValueError("the default loss is a formula, and takes no solver; give a game too")
        given = {"scale": scale, "margin": margin, "last_time": last_time}
        defaults = _DESIGNED if game is None else _PLAIN
        numbers = {
            name: as_float(defaults[name] if each is None else each, name, ndim=(0,)) for name, each in given.items()
        }
        self.scale, self.margin, self.last_time = numbers.values()
        enforce([*finite(**numbers), require("scale", self.scale, lambda x: x > 0, "positive")])
        enforce([require("last_time", self.last_time, lambda x: (x >= 0) & (x <= 1), "from 0 to 1")])
        if game is None:
            self._potential = Plurality(as_float(_DRIFT, "drift"), _SHARE_OF_LUCK)
        else:
            self._potential = solved_game(game, solver, self.last_time)

    def __call__(
        self, logits: Float[ArrayLike, "*batch classes"], labels: Int[ArrayLike, "*batch"], t: ArrayLike
    ) -> Float[Array, "*batch"]:
        """The loss of each example, in the type of the logits. It is computed in float32 at least.

        Args:
            logits: A score for each class along the last axis. For two classes, that axis may hold just the second's
                lead, and a vector of leads needs no such axis.
            labels: Whole numbers from 0, or −100 for padding, whose loss is 0. Where they are traced, any other gives
                NaN, and adds nothing to the gradient.
            t: The share of the training that is done, from 0 to 1. It broadcasts against the labels.
        """
        logits, labels, t = jnp.asarray(logits), jnp.asarray(labels), jnp.asarray(t)
        kind = logits.dtype if jnp.issubdtype(logits.dtype, jnp.floating) else jnp.result_type(float)
        wide = jnp.float64 if kind == jnp.float64 else jnp.float32
        scores = jnp.clip(self._by_class(logits, labels).astype(wide), -_LARGEST, _LARGEST)
        is_label = jnp.arange(len(scores), dtype=jnp.int32)[:, None] == labels.astype(jnp.int32).reshape(1, -1)
        t = (jnp.broadcast_to(t, labels.shape).ravel() if t.ndim else t).astype(wide)
        has_class, is_masked = is_label.any(0), labels.astype(jnp.int32).ravel() == _MASKED
        is_in_time = (t >= 0) & (t <= 1 + _ROUNDING_OF_TIME)
        if (verdicts := known(has_class | is_masked)) is not None and not verdicts.all():
            raise ValueError(
                f"labels must be from 0 to {len(scores) - 1}, but one is {show(labels.ravel()[verdicts.argmin()])}"
            )
        if (verdicts := known(is_in_time)) is not None and not verdicts.all():
            raise ValueError(f"t is the share of the training that is done, so it must be from 0 to 1, not {show(t)}")

        scale, margin, last_time = (each.astype(wide) for each in (self.scale, self.margin, self.last_time))
        scores = jnp.where(has_class, scores, 0)
        leads = jnp.where(is_label, scores, 0).sum(0, keepdims=True) - scores
        behind = jnp.where(is_label, 0, leads * scale - margin)
        losses = self._potential(behind, is_label, jnp.where(t > 1, 1, t), last_time).astype(wide)
        is_sound = is_in_time & (scale > 0) & (last_time >= 0) & (last_time <= 1)
        # A factor, unlike a choice, spoils the gradient too.
        losses *= jnp.where(is_sound, jnp.ones((), wide), jnp.nan)
        losses = jnp.where(has_class, losses, jnp.where(is_masked, 0, jnp.nan))
        return losses.reshape(labels.shape).astype(kind)

    def _by_class(self, logits: Array, labels: Array) -> Float[Array, "classes examples"]:
        if labels.dtype.kind not in "iub":
            raise ValueError(f"labels must be whole numbers, one for each example, but have the type {labels.dtype}")
        if logits.ndim <= 1 and logits.shape == labels.shape:
            logits = logits[..., None]
        if logits.shape[:-1] != labels.shape or not logits.ndim:
            raise ValueError(
                f"logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, not {labels.shape}"
            )
        scores = logits.reshape(-1, logits.shape[-1]).T
        scores = jnp.concatenate([jnp.zeros_like(scores), scores]) if len(scores) == 1 else scores
        if (classes := self._potential.classes) not in (None, len(scores)):
            raise ValueError(
                f"this game has {classes} classes, but the logits have {len(scores)}; use games.multiclass with as many"
            )
        return scores
