"""A seeded search for wrong numbers: `python -m tests.random_search MINUTES [FIRST_SEED]`.

A seed draws a structure, which compiles once, and then games of that structure at extreme scales. Each answer is held
to what must be true of it, and to another solver in float64. A refusal is no fault, but is counted.
"""

import collections
import itertools
import sys
import time
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdrift as jd
from jaxdrift import losses, solvers


class Draw(NamedTuple):
    """The loss is `factor` times a shape of this `size`, plus `offset`. Lengths are in units of `deviation`."""

    size: float
    start: float
    delta: float
    switch: float
    deviation: float
    factor: float
    offset: float


# Each shape falls as its size grows.
SHAPES = {
    "zero-one": lambda size, unit: losses.ZeroOne((1 - size) * unit),
    "interval": lambda size, unit: losses.Interval(size * unit),
    "hinge": lambda size, unit: losses.Hinge((1 - size) * unit) / unit,
    "steps": lambda size, unit: losses.PiecewiseConstant(jnp.stack([-size, size / 2, size]) * unit, [1, 0, 0.4, 2]),
    "own": lambda size, unit: losses.Custom(lambda s, width: jnp.minimum((s / width) ** 2, 1), size * unit),
    "ball": lambda size, unit: losses.Ball(size * unit),
}
# With no estimate of their own, these are allowed their first-order error.
FIRST_ORDER = {"explicit": 0.03, "implicit": 0.05}
SOLVERS = {
    "auto": solvers.Auto(),
    "high order": solvers.HighOrder(),
    "coarse": solvers.HighOrder(97),
    "in jax": solvers.HighOrder(97, backend="jax"),
    "explicit": solvers.ExplicitUpwind(),
    "implicit": solvers.ImplicitUpwind(),
    "recursion": solvers.Recursion(),
    "recursion in jax": solvers.Recursion(backend="jax"),
}


class Structure(NamedTuple):
    shape: str
    solver: str
    dimension: int
    is_wide: bool
    has_schedule: bool
    least_variance: float | None
    times: tuple[float, ...]
    rounds: int | None

    def game(self, draw):
        unit, d = draw.deviation, self.dimension
        delta = draw.delta * unit
        if self.has_schedule:
            delta = jd.Schedule(draw.switch[None], jnp.stack([1.5 * delta, delta / 3]))
        diffusion = unit**2 * jnp.eye(d) / d
        if self.least_variance is not None:
            diffusion = jnp.stack([self.least_variance * diffusion, diffusion])
        loss = draw.factor * SHAPES[self.shape](draw.size, unit) + draw.offset
        game = jd.Game(loss=loss, delta=delta, diffusion=diffusion, start=draw.start * unit * jnp.eye(d)[0])
        return game if self.rounds is None else game.discretize(self.rounds)

    def answers(self, solver, times=()):
        """A function from a draw to its value and the estimate, which are NaN if the game is refused."""

        @jax.jit
        def solved(draw):
            solution = jd.solve(self.game(draw), solver, times=times, region=0)
            return solution.value, 0.0 if solution.error_estimate is None else solution.error_estimate

        return lambda draw: tuple(map(float, solved(Draw(*map(jnp.asarray, draw)))))

    @property
    def reference(self):
        if self.rounds is not None:
            return solvers.Recursion(np.inf, backend="jax")
        if self.dimension > 1:
            return solvers.Radial(1601)
        return solvers.HighOrder(1201 if self.least_variance is None else 4001)


def draw_structure(random):
    shape, solver = str(random.choice(list(SHAPES))), str(random.choice(list(SOLVERS)))
    dimension = int(random.choice([2, 3, 7] if solver == "auto" else [2])) if shape == "ball" else 1
    if dimension > 1 and solver in FIRST_ORDER:
        solver = "high order"
    rounds = int(random.choice([150, 401])) if solver.startswith("recursion") else None
    picks = dimension == 1 and solver in ("auto", "coarse", "explicit") and random.random() < 0.4
    times = [(), (0.5,), (1e-9, 0.3, 1 - 1e-7)][random.integers(3)]
    times = times if rounds is None else tuple(round(time * rounds) for time in times)
    least = float(random.choice([0.05, 0.5])) if picks else None
    return Structure(shape, solver, dimension, random.random() < 0.6, random.random() < 0.4, least, times, rounds)


def draw_game(random, is_wide):
    def magnitude(most):
        return 10 ** random.uniform(-most, most) if random.random() < 0.5 else 1.0

    factor, delta = magnitude(100 if is_wide else 12), random.choice([0, 1e-6, 1, 1, 4]) * random.random()
    offset = factor * random.choice([0, 0, -1, 1e3]) * random.random()
    start, switch = random.choice([0, 1, 4]) * random.uniform(-1, 1), random.choice([1e-4, 1, 1]) * random.random()
    numbers = random.uniform(0.2, 2.5), start, delta, switch, magnitude(30 if is_wide else 5), factor, offset
    return Draw(*(float(np.float32(number)) if not is_wide else float(number) for number in numbers))


def faults_of(structure, draw, ours, reference):
    """What is wrong with this game's answer; None if it was refused."""
    with jax.enable_x64(structure.is_wide):
        value, estimate = ours(draw)
        if np.isnan(value):
            return None
        neighbours = {
            "a larger δ": ours(draw._replace(delta=draw.delta + 0.1)),
            "a smaller loss": ours(draw._replace(size=draw.size + 0.1)),
        }
        in_units, its_estimate = ours(draw._replace(deviation=1.0, factor=1.0, offset=0.0))
    with jax.enable_x64(True):
        truth, doubt = reference(draw._replace(deviation=1.0, factor=1.0, offset=0.0))

    rounding = np.finfo(np.float64 if structure.is_wide else np.float32).eps * (abs(draw.offset) + abs(value))
    allowed = estimate + 4 * rounding
    if estimate == 0:
        digits = FIRST_ORDER.get(structure.solver, 1e-11 if structure.is_wide else 3e-5)
        allowed += digits * draw.factor * max(abs(truth), 1) * (3 if structure.least_variance else 1)
    faults = [
        f"{name} raises it by {other - value:.2g}"
        for name, (other, error) in neighbours.items()
        if other - value > 2 * allowed + error
    ]
    if abs(value - (draw.factor * in_units + draw.offset)) > 2 * allowed + draw.factor * its_estimate:
        faults.append(f"in plain units it is {in_units:.9g}")
    if (error := abs(value - (draw.factor * truth + draw.offset))) > allowed + draw.factor * doubt:
        faults.append(f"its error is {error / draw.factor:.2g}, and {allowed / draw.factor:.2g} is allowed")
    return faults


def search(seed, games):
    """A count of the outcomes, and a line for each fault."""
    random, counts, lines = np.random.default_rng(seed), collections.Counter(), []
    structure = draw_structure(random)
    ours = structure.answers(SOLVERS[structure.solver], structure.times)
    reference = structure.answers(structure.reference)
    for draw in (draw_game(random, structure.is_wide) for _ in range(games)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*rounds in float32")
            faults = faults_of(structure, draw, ours, reference)
        counts["refused" if faults is None else "wrong" if faults else "right"] += 1
        lines += [f"seed {seed}, {structure}, {draw}: {fault}" for fault in faults or ()]
    return counts, lines


if __name__ == "__main__":
    deadline, totals = time.monotonic() + 60 * float(sys.argv[1]), collections.Counter()
    for seed in itertools.count(int(sys.argv[2]) if len(sys.argv) > 2 else 0):
        if time.monotonic() > deadline:
            break
        counts, lines = search(seed, 12)
        totals += counts
        print(*lines, f"seed {seed}: {dict(counts)}; in all {dict(totals)}", sep="\n", flush=True)
        jax.clear_caches()
    sys.exit(totals["wrong"] > 0)
