"""The user's own players, traced."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxdrift._core.problem import Problem
from jaxdrift._numerics.arrays import float_type
from jaxdrift._numerics.functions import Function

ILLEGAL_WEIGHTS = "the shepherd made an illegal move: its weights are not finite, or for experts do not add up to −1"

Positions = Float[Array, "sheep *d"]
Shepherd = Callable[[Positions, Int[Array, ""]], ArrayLike]


OwnAdversary = Callable[[Positions, Positions, Int[Array, ""], PRNGKeyArray], ArrayLike]


def _examples(problem: Problem, sheep: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    positions = jax.ShapeDtypeStruct((sheep, *np.shape(problem.start)), float_type())
    return positions, jax.ShapeDtypeStruct((), jnp.result_type(int))


def traced_shepherd(shepherd: Shepherd, problem: Problem, sheep: int) -> Function:
    if not callable(shepherd):
        raise ValueError(f"shepherd must be a function of (positions, t), not {shepherd!r}")
    positions, played = _examples(problem, sheep)
    return Function.of(_move_of, shepherd, positions=positions, t=played)


def traced_adversary(adversary: OwnAdversary, problem: Problem, sheep: int, key: PRNGKeyArray) -> Function:
    positions, played = _examples(problem, sheep)
    return Function.of(_move_of, adversary, positions=positions, weights=positions, t=played, key=key)


def _move_of(player: Callable[..., ArrayLike], positions: Positions, *others: Array) -> Float[Array, "sheep d"]:
    """A vector for each sheep, from a player who may also give one for all."""
    move = jnp.asarray(player(positions, *others), float_type())
    sheep, dimension = len(positions), positions[0].size
    if move.shape not in (positions.shape, (sheep, dimension), positions.shape[1:]):
        name = "shepherd" if len(others) == 1 else "adversary"
        raise ValueError(f"{name} must return the shape of the positions, {positions.shape}, not {move.shape}")
    return jnp.broadcast_to(move.reshape(-1, dimension), (sheep, dimension))
