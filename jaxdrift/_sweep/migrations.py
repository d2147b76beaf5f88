"""What serves only to open the sweeps of earlier releases. Release 1 is commit 75f072a."""

import hashlib
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxdrift._core.problem import Problem
from jaxdrift._core.solver import Solver, is_built_in
from jaxdrift._numerics.arrays import epsilon, float_type
from jaxdrift._numerics.checks import Status
from jaxdrift._numerics.functions import array_bytes, constants, program_text
from jaxdrift.games._coefficients import Coefficient
from jaxdrift.losses import Custom, Loss
from jaxdrift.losses._base import declared_breakpoints
from jaxdrift.norms import Norm


def release_1_description(loss: Loss | Norm | Coefficient) -> dict[str, str]:
    """What release 1's sweeps recorded of a function: its programs for d = 1 to 6, and their outermost constants.

    It is empty for a function with any other constants, since an edit of those would not show.
    """
    if type(loss) is not Custom:
        return {}

    def both(loss: Custom, point: Array) -> tuple[Array, Array]:
        result = loss._function(point[0] if len(point) == 1 else point)
        return jnp.asarray(result, float_type()), declared_breakpoints(loss)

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


def with_fused(record: str) -> list[str]:
    """A sweep's record as it was written while `Recursion` had a setting `fused`, which changed no result."""
    return [
        re.sub(r'("type": "Recursion", "band": [^,]*, )', rf'\1"fused": {each}, ', record) for each in ("false", "true")
    ]


def without_fused(record: str) -> str:
    return re.sub(r'("type": "Recursion", "band": [^,]*, )"fused": \w+, ', r"\1", record)


def is_trusted(status: Int[np.ndarray, " games"], attributes: Mapping[str, object]) -> Bool[np.ndarray, " games"]:
    """Release 1 wrote no checksum, and recorded any error, a lack of memory included, as BAD_INPUT."""
    return (status != Status.BAD_INPUT) | ("checksum" in attributes)


def unlisted_labels(cells: np.ndarray, entries: Int[np.ndarray, " rows"]) -> np.ndarray:
    """Release 1's tables did not list an axis's numbers. They are in the rows' order, unless those were sorted."""
    labels = cells[np.unique(entries, return_index=True)[1]]
    return labels if np.array_equal(cells, labels[entries], equal_nan=True) else np.unique(cells)


def was_checked(attributes: Mapping[str, object]) -> bool:
    """Before 0.2.0, a default solver could return a wrong number."""
    return attributes.get("release") not in (None, "0.1.0")


def could_be_wrong(problem: Problem, solver: Solver) -> bool:
    """Whether a release that checked no numbers could have stored one that is refused or different today."""
    if not is_built_in(solver):
        return bool(problem.terms)
    if problem.rounds is not None:
        return (problem.is_symmetric and not problem.noise.are_experts) or problem.rounds * epsilon() > 0.01
    return solver._is_checked or problem.loss.weights is not None
