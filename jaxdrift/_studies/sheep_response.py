"""The best response to a shepherd on a lattice, by an adversary who knows the weights and has very many sheep.

It is a linear program. Its unknowns are the masses that take each action in each state. They are conserved from round
to round, and in each round their gains, w·z − δ‖w‖, add up to at least 0. Every array has a row for each round, padded
to the longest.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdrift._core.problem import LatticeProblem
from jaxdrift._core.reach import finite_loss
from jaxdrift._core.rounds_potential import costs_at, early_losses, losses_at, round_at
from jaxdrift._numerics.arrays import Count, EitherArray, Flag, Scalar, epsilon, real
from jaxdrift._numerics.checks import Check, GameError, Status, Verdict
from jaxdrift._numerics.failures import without_second_derivative
from jaxdrift._numerics.functions import Function, jit_with_functions
from jaxdrift._numerics.kinks import negligible
from jaxdrift._numerics.linear import dot
from jaxdrift._studies.players import ILLEGAL_WEIGHTS, PerSheep, Shepherd, traced_shepherd
from jaxdrift.steps._lattice import Lattice

# The work of the linear program goes with its states times those of its widest round.
_MOST_WORK = 5e7
_MOST_RESIDUAL = 1e-8
_TOLERANCE, _MOST_ITERATIONS = 1e-11, 100

ByAction = Float[np.ndarray, "rounds states actions"]
PerStep = Float[Array, "sheep steps"]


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


class SheepResponse(eqx.Module):
    """Each sheep is at one of its round's `places`. An action is a step, or last of all a stop if there may be one."""

    loss: Scalar
    verdict: Verdict
    flows: Flows
    gains: Float[Array, "rounds states actions"]
    following: Int[Array, "rounds states actions"]
    steps: int = eqx.field(static=True)

    def _chances(self, places: PerSheep, played: Count) -> Float[Array, "sheep actions"]:
        """Where the program sends next to no sheep, they take the action that is worth most."""
        masses, regrets = (jnp.asarray(each)[played, places] for each in (self.flows.masses, self.flows.regrets))
        masses += 1e-12 * real(regrets == regrets.min(1, keepdims=True))
        return masses / masses.sum(1, keepdims=True)

    def stops(self, places: PerSheep, played: Count, playing: Array, key: PRNGKeyArray) -> Float[Array, " sheep"]:
        return real(_even_draws(jnp.where(playing > 0, places, -1), key) < self._chances(places, played)[:, -1])

    def choices(self, places: PerSheep, played: Count, playing: Array, key: PRNGKeyArray) -> tuple[PerSheep, PerSheep]:
        """Each sheep's step, and its place after that."""
        gains = playing[:, None] * self.gains[played, places, : self.steps]
        regrets = jnp.asarray(self.flows.regrets)[played, places, : self.steps]
        limits = self._chances(places, played)[:, : self.steps].cumsum(1)
        draws = _even_draws(jnp.where(playing > 0, places, -1), key)
        drawn = (limits[:, :-1] < draws[:, None] * limits[:, -1:]).sum(1)
        choices = _repaired(drawn, gains, regrets, jnp.asarray(self.flows.multipliers)[played])
        return choices.astype(jnp.int32), self.following[played, places, choices].clip(min=0)


def _repaired(drawn: PerSheep, gains: PerStep, regrets: PerStep, multiplier: Scalar) -> PerSheep:
    """Drawn steps meet (1) only on average. So the sheep that it costs least change theirs, until it just holds."""
    own_gains, own_regrets = (jnp.take_along_axis(each, drawn[:, None], 1) for each in (gains, regrets))
    room_for_rounding = epsilon() ** 0.75 * abs(gains).max(1).sum()
    shortfall = room_for_rounding - own_gains.sum()

    # Each sheep offers the step that makes up the shortfall, or spends the surplus, at the least price.
    helps = jnp.sign(shortfall) * (gains - own_gains)
    prices = jnp.where(helps > 0, (regrets - own_regrets) / jnp.where(helps > 0, helps, 1), jnp.inf)
    offers, least_prices = prices.argmin(1), prices.min(1)
    # A surplus is spent only where that raises the loss.
    is_offered = least_prices < jnp.where(shortfall > 0, jnp.inf, multiplier)
    changes = jnp.where(is_offered, jnp.take_along_axis(helps, offers[:, None], 1)[:, 0], 0)

    order = jnp.argsort(least_prices)
    so_far = jnp.zeros_like(changes).at[order].set(jnp.cumsum(changes[order]))
    is_changed = is_offered & (so_far - jnp.where(shortfall > 0, changes, 0) < abs(shortfall))
    return jnp.where(changes.sum() < shortfall, gains.argmax(1), jnp.where(is_changed, offers, drawn))


def _even_draws(places: PerSheep, key: PRNGKeyArray) -> Float[Array, " sheep"]:
    """Uniform numbers that are evenly spaced among the sheep of each place. Chance would spoil the adversary's plan."""
    order = jnp.argsort(places)
    firsts, ends = (jnp.searchsorted(places[order], places, side=side) for side in ("left", "right"))
    ranks = jnp.zeros_like(firsts).at[order].set(jnp.arange(len(places), dtype=firsts.dtype)) - firsts
    return (real(ranks) + jax.random.uniform(key, places.shape)[firsts]) / real(ends - firsts)


def sheep_response(problem: LatticeProblem, shepherd: Shepherd) -> SheepResponse:
    cells, counts, following = _reachable(problem.noise.lattice, problem.noise.rounds)
    return _respond(problem, traced_shepherd(shepherd, problem, cells.shape[1]), cells, counts, following)


def _reachable(lattice: Lattice, rounds: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each round: the cells that sheep can be in, their number, and the place in the next round after each step."""
    cells, states = [np.zeros((1, lattice.dimension), int)], 0
    following: list[np.ndarray] = []
    for _ in range(rounds):
        states += len(cells[-1])
        if states * len(cells[-1]) > _MOST_WORK:
            message = f"the best response is a linear program, which is too large beyond {len(following)} rounds"
            raise GameError(f"{message} of these steps", Status.TOO_LARGE)
        moved = cells[-1][:, None] + lattice.offsets[None]
        distinct, places = np.unique(moved.reshape(-1, lattice.dimension), axis=0, return_inverse=True)
        cells, following = [*cells, distinct], [*following, places.reshape(moved.shape[:2])]
    # The last round ends the game.
    following[-1] = np.full_like(following[-1], -1)
    counts = np.array([len(each) for each in following])

    def padded(by_round: list[np.ndarray]) -> np.ndarray:
        return np.stack([np.resize(each, (counts[-1], each.shape[1])) for each in by_round])

    return padded(cells[:-1]), counts, padded(following).astype(np.int32)


@jit_with_functions
def _respond(
    problem: LatticeProblem, shepherd: Function, cells: Array, counts: Array, following: Array
) -> SheepResponse:
    noise, rate = problem.noise, 0.0 if problem.rate is None else problem.rate

    def of_round(cells: Int[Array, "states d"], count: Count, played: Count) -> tuple[Array, Array, Flag]:
        def weights_at(moves: Array) -> Array:
            return shepherd((problem.origin[None] + moves).reshape(len(cells), *problem.start.shape), played)

        moves = noise.frame.displacement(cells, played)
        weights = weights_at(moves)
        delta = round_at(problem, played, moves).delta
        gains = dot(weights, noise.steps.T) - (delta * problem.norm.of_rows(weights))[:, None]
        early = early_losses(problem, moves, played) if problem.may_stop else jnp.zeros(len(cells))
        paid = rate * early + (1 - rate) * costs_at(problem, moves, played)
        payments = jnp.broadcast_to(paid[:, None], gains.shape)
        if problem.adversary_stops:
            payments, gains = jnp.hstack([payments, early[:, None]]), jnp.pad(gains, ((0, 0), (0, 1)))
        # The same places in another order and with other numbers of sheep: from end to end, and without the ends.
        shares = np.linspace(0.999, 0, len(cells)) ** 2
        is_separate = jnp.ones((), bool)
        for chosen in (shares, 0.15 + 0.7 * shares):
            others = (chosen * real(count)).astype(int)
            is_separate &= _are_proportional(*jax.lax.stop_gradient((weights[others], weights_at(moves[others]))))
        return (1 - rate) ** real(played) * payments, gains, is_separate

    rounds = jnp.arange(noise.rounds)
    payments, gains, is_separate = jax.lax.map(lambda each: of_round(*each), (cells, counts, rounds))
    final = losses_at(problem, noise.frame.displacement(cells[-1, :, None] + noise.lattice.offsets[None], noise.rounds))
    payments = payments.at[-1, :, : len(noise.steps)].add((1 - rate) ** noise.rounds * final)
    following = jnp.pad(following, ((0, 0), (0, 0), (0, int(problem.adversary_stops))), constant_values=-1)

    program = jax.lax.stop_gradient((payments, gains, following, counts))
    shapes = Flows(gains, gains[:, 0, 0], gains, gains[0, 0, 0])
    flows = jax.pure_callback(_best_flows, shapes, *program, vmap_method="sequential")
    # By the envelope theorem the Lagrangian has the first derivatives of the optimum.
    loss = (flows.masses * (payments + flows.multipliers[:, None, None] * gains)).sum()
    checks = [
        Check(jnp.isfinite(gains).all(), ILLEGAL_WEIGHTS, Status.ILLEGAL_MOVE),
        finite_loss(jnp.isfinite(payments).all()),
        Check(
            is_separate.all(),
            "a sheep's weight must depend only on its own position and on t, but for a factor that all sheep share",
        ),
        Check(
            flows.residual <= _MOST_RESIDUAL,
            "the weights or the losses span too many orders of magnitude: the linear program of the best response "
            "left a residual of {:.1g}",
            Status.NOT_CONVERGED,
            (flows.residual,),
        ),
    ]
    loss += without_second_derivative((payments, gains))
    return SheepResponse(loss, Verdict.of(checks), flows, gains, following, len(noise.steps))


def _are_proportional(first: Array, second: Array) -> Flag:
    """Weights that have all underflowed show nothing."""
    sizes = abs(first).sum(), abs(second).sum()
    is_empty = ~(jnp.minimum(*sizes) > negligible(first))
    return is_empty | (abs(first / sizes[0] - second / sizes[1]).sum() <= epsilon() ** 0.5)


def _best_flows(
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
