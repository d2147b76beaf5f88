"""All that serves only to open what an earlier release stored. Release 1 is commit 75f072a, and release 2 f38ffa5."""

import dataclasses
import hashlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxdrift._core.solver import Scheme
from jaxdrift._numerics.arrays import float_type
from jaxdrift._numerics.checks import Status
from jaxdrift._numerics.digests import array_bytes, constants, program_text
from jaxdrift._studies.designing import Design
from jaxdrift.games._coefficients import Coefficient
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.losses import Custom, Loss
from jaxdrift.losses._base import structured
from jaxdrift.norms import Norm
from jaxdrift.steps._lattice import simplex


def _unpickle_fields(module: Scheme | AbstractGame, state: dict[str, object]) -> None:
    """Fields that came later take their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(module)}
    vars(module).update({name: value for name, value in defaults.items() if value is not dataclasses.MISSING} | state)


def _unpickle_game(game: Game, state: dict[str, object]) -> None:
    """Every game of release 1 had d + 1 steps."""
    _unpickle_fields(game, state)
    if "_lattice" not in state:
        vars(game).update(_choices=None, _lattice=simplex(game.dimension))


def _unpickle_design(design: Design, state: dict[str, object]) -> None:
    """Release 1 kept no `objectives`."""
    vars(design).update({"objectives": state["history"]} | state)


Scheme.__setstate__ = AbstractGame.__setstate__ = _unpickle_fields  # type: ignore[attr-defined]
Game.__setstate__ = _unpickle_game  # type: ignore[attr-defined]
Design.__setstate__ = _unpickle_design  # type: ignore[attr-defined]


def release_1_description(loss: Loss | Norm | Coefficient) -> dict[str, str]:
    """What release 1's sweeps recorded of a function: its programs for d = 1 to 6, and their outermost constants.

    It is empty for a function with any other constants, since an edit of those would not show.
    """
    if type(loss) is not Custom:
        return {}

    def both(loss: Custom, point: Array) -> tuple[Array, Array]:
        result = loss._function(point[0] if len(point) == 1 else point)
        return jnp.asarray(result, float_type()), structured(loss)._breakpoints()

    digest = hashlib.sha256()
    for dimension in range(1, 7):
        try:
            traced = jax.make_jaxpr(both)(loss, np.ones(dimension))
        except (TypeError, ValueError, IndexError):
            continue
        except Exception:
            return {}  # Release 1 could not sweep this function.
        hidden = list(constants(traced))[len(traced.consts) :]
        if any(np.ndim(array) or isinstance(array, jax.Array) for array in hidden):
            return {}
        digest.update(program_text(traced))
        for constant in traced.consts:
            digest.update(array_bytes(constant))
    return {"fingerprint": digest.hexdigest()[:16]}


def with_fused(record: str) -> str:
    """A sweep's record as releases 1 and 2 wrote it for `Recursion(fused=True)`."""
    return record.replace('"fused": false', '"fused": true')


def is_trusted(status: Int[np.ndarray, " games"], attributes: Mapping[str, object]) -> Bool[np.ndarray, " games"]:
    """Release 1 wrote no checksum, and recorded any error, a lack of memory included, as BAD_INPUT."""
    return (status != Status.BAD_INPUT) | ("checksum" in attributes)


def unlisted_labels(cells: np.ndarray, stride: int, entries: Int[np.ndarray, " rows"]) -> np.ndarray:
    """Release 1's tables did not list an axis's numbers. They are in the rows' order, unless those were sorted."""
    labels = cells[::stride][: entries.max() + 1]
    return labels if np.array_equal(cells, labels[entries], equal_nan=True) else np.unique(cells)
