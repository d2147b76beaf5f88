"""The linear program of an adversary who knows the shepherd's weights, and has very many sheep.

Its unknowns are the masses that take each action in each state. They are conserved from round to round, and in each
round their gains, w·z − δ‖w‖, add up to at least 0. Every array has a row for each round, padded to the longest.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxdrift._numerics.arrays import EitherArray

_TOLERANCE, _MOST_ITERATIONS = 1e-11, 100

ByAction = Float[np.ndarray, "rounds states actions"]


class Flows(NamedTuple):
    """The solution.

    Attributes:
        multipliers: Those of the rounds' constraints.
        regrets: How much less an action is worth than the best in its state, with the gains at those prices.
        residual: The most by which it misses a condition for an optimum, in typical units.
    """

    masses: Float[EitherArray, "rounds states actions"]
    multipliers: Float[EitherArray, " rounds"]
    regrets: Float[EitherArray, "rounds states actions"]
    residual: Float[EitherArray, ""]


def best_flows(
    payments: ByAction, gains: ByAction, following: Int[np.ndarray, "rounds states actions"], counts: np.ndarray
) -> Flows:
    """`following` is the state that an action leads to, or −1 if it ends the game. `counts` are the rounds' states."""
    dtype, following, counts = payments.dtype, np.asarray(following), np.asarray(counts)
    payments, gains = np.asarray(payments, float), np.asarray(gains, float)
    if not (np.isfinite(payments).all() and np.isfinite(gains).all()):
        payments, gains = np.zeros_like(payments), np.zeros_like(gains)  # The game's checks name the fault.
    # Exponential weights span many orders of magnitude, so everything is measured against its typical size.
    typical = _legal_masses(gains, following)
    units = np.sum(typical * abs(gains).max(2), 1)
    units, sizes = np.where(units > 0, units, 1), abs(payments).max(2)
    unit = max(np.sum(typical * sizes), 1e-6 * np.min(sizes, where=sizes > 0, initial=1))
    gains, payments = gains / units[:, None, None], payments / unit
    masses, multipliers, regrets, residual = _solved(payments, gains, following, counts)
    flows = masses, multipliers * unit / units, regrets * unit, residual
    return Flows(*(np.asarray(each, dtype) for each in flows))


def _legal_masses(gains: ByAction, following: np.ndarray) -> Float[np.ndarray, "rounds states"]:
    """Where the sheep are if each draws its action evenly, but takes the best one often enough to gain 0."""
    mean, most = gains.mean(2), gains.max(2)
    share = np.clip(-mean / np.where(most > mean, most - mean, 1), 0, 1)[..., None]
    chances = (1 - share) / gains.shape[2] + share * np.eye(gains.shape[2])[gains.argmax(2)]
    masses = np.zeros((len(gains) + 1, gains.shape[1] + 1))
    masses[0, 0] = 1
    for played, places in enumerate(following):
        np.add.at(masses[played + 1], places, masses[played, :-1, None] * chances[played])
    return masses[:-1, :-1]


def _solved(payments: ByAction, gains: ByAction, following: np.ndarray, counts: np.ndarray) -> Flows:
    """By PIQP's interior points. For a line of 200 rounds, each of SciPy's methods takes over ten times as long."""
    import piqp
    from scipy import sparse

    is_state = np.arange(gains.shape[1])[None] < counts[:, None]
    # A state with a large weight or payment holds little mass, which is counted in a smaller unit.
    scales = 1 / np.maximum(abs(gains), abs(payments)).max(2).clip(min=1)[is_state]
    states, actions = len(scales), gains.shape[2]
    unknowns, sources = np.arange(states * actions), np.repeat(np.arange(states), actions)
    played, places = np.nonzero(is_state)[0][sources], following[is_state].ravel()
    goes_on = places >= 0
    targets = (np.cumsum(counts)[played] + places)[goes_on]

    def matrix(entries: np.ndarray, rows: np.ndarray, columns: np.ndarray, height: int) -> sparse.csc_matrix:
        return sparse.csc_matrix((entries, (rows, columns)), (height, len(unknowns)))

    leaving = matrix(np.ones(len(unknowns)), sources, unknowns, states)
    arriving = matrix(scales[sources[goes_on]] / scales[targets], targets, unknowns[goes_on], states)
    solver = piqp.SparseSolver()
    for name in ("eps_abs", "eps_rel", "eps_duality_gap_abs", "eps_duality_gap_rel"):
        setattr(solver.settings, name, _TOLERANCE)
    solver.settings.max_iter = _MOST_ITERATIONS
    solver.setup(
        P=sparse.csc_matrix((len(unknowns), len(unknowns))),
        c=-payments[is_state].ravel() * scales[sources],
        A=leaving - arriving,
        b=np.eye(1, states)[0] / scales[0],
        G=matrix(-gains[is_state].ravel() * scales[sources], played, unknowns, len(counts)),
        h_u=np.zeros(len(counts)),
        x_l=np.zeros(len(unknowns)),
    )
    solver.solve()
    found, masses, regrets = solver.result, np.zeros(gains.shape), np.zeros(gains.shape)
    masses[is_state] = (found.x.clip(min=0) * scales[sources]).reshape(states, actions)
    regrets[is_state] = (found.z_bl / scales[sources]).reshape(states, actions)
    residual = np.max([found.info.primal_res, found.info.dual_res, found.info.duality_gap_rel])
    return Flows(masses, found.z_u.clip(min=0), regrets, residual)
