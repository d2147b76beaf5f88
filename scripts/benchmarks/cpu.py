"""Times jaxdrift beside its baselines, in float64 on every core. Name workloads as arguments to run only those.

Each workload has a process to itself, so that its memory and its first call are its own.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import baselines
import cold
import jax.numpy as jnp
import numpy as np
from measuring import in_turns, machine, peak_gigabytes, seconds, swept, workload_game

import jaxdrift as jd

_STORED = json.loads(Path(__file__).with_name("true_values.json").read_text())
TRUE_VALUES = {name: np.array(values) for name, values in _STORED.items()}
PEERS = {"diffrax": baselines.by_diffrax, "hj_reachability": baselines.by_hj_reachability}


def lattice(dimension, games, rounds):
    deltas, ours = np.linspace(0, 2, games), swept(workload_game(dimension), rounds=[rounds])
    answers = ours(deltas)
    memory, loss = peak_gigabytes(), baselines.lattice_loss(dimension, rounds)
    yield f"{seconds(ours, deltas, repeats=30):.3f} s, {memory:.2f} GB"
    for name, peer in {"C": baselines.compiled_c(loss), "plain vmap": baselines.plain_vmap(loss)}.items():
        np.testing.assert_allclose(answers, peer(deltas), rtol=0, atol=1e-11)
        time, theirs = in_turns(ours, peer, deltas)
        yield f"{name}: {theirs:.3f} s; we are {theirs / time:.1f} times as fast"


def pde(dimension, tolerance, truth, edges=None, peers=PEERS, as_function=False):
    """Each side gets the coarsest grid that meets the tolerance at every δ. Returns our lead over the first peer.

    With `as_function`, our loss is a plain function, and our solver is given the tolerance in place of a grid."""
    deltas, loss, leads = np.linspace(0, 2, len(truth)), {} if edges is None else {"edges": edges}, []

    def coarsest(solver_at, resolutions):
        for resolution in resolutions:
            if (error := abs((solver := solver_at(resolution))(deltas) - truth).max()) <= tolerance:
                return solver, resolution, error
        raise AssertionError(f"no resolution meets {tolerance}")

    game, grids = workload_game(dimension, **loss), range(65 if dimension == 1 else 49, 400, 8)
    if as_function:
        game = jd.Game(loss=own_function(*edges), delta=1)
        ours, size, error = coarsest(lambda _: swept(game, atol=tolerance), ["its own"])
    else:
        ours, size, error = coarsest(lambda points: swept(game, jd.solvers.HighOrder(points)), grids)
    yield f"{seconds(ours, deltas, repeats=30):.3f} s, {size} points, error {error:.1e}, {peak_gigabytes():.2f} GB"
    size, step = (32, 8) if dimension == 1 else (16, 4)
    # Both peers run the same scheme, so the slower begins its search where the faster ended.
    for name, peer in peers.items():
        solver_at = functools.partial(baselines.extrapolated, peer, dimension, **loss)
        peer, size, error = coarsest(solver_at, range(size, 129, step))
        time, theirs = in_turns(ours, peer, deltas)
        leads.append(theirs / time)
        yield f"{name}: {theirs:.3f} s, n = {size}, error {error:.1e}; we are {leads[-1]:.1f} times as fast"
    return leads[0]


def own_function(low, high):
    return lambda s: jnp.where(s < low, baselines.LOW_COST, jnp.where(s > high, baselines.HIGH_COST, 0.0))


def random_edges(as_function=False):
    """The grid that a tolerance needs depends on where the loss jumps. The truth is from a far finer grid, to which the
    peer must converge as well."""
    leads = []
    for edges in np.random.default_rng(2026).uniform([-1.5, 0.3], [-0.3, 1.5], (5, 2)).round(3).tolist():
        truth = swept(workload_game(1, edges), jd.solvers.HighOrder(801))(np.linspace(0, 2, 256))
        yield f"edges {edges}"
        leads.append((yield from pde(1, 1e-6, truth, edges, {"diffrax": baselines.by_diffrax}, as_function)))
    yield f"geometric mean: {np.exp(np.log(leads).mean()):.1f} times as fast as diffrax"


def large_game():
    for name, call in cold.LARGE_GAMES.items():
        runs = [[cold.warm_call(call, cores) for cores in (1, 2)] for _ in range(3)]
        one, two = np.min(runs, 0)
        yield f"{name}: {two:.3f} s on two cores, {one / two:.2f} times as fast as on one"


def variance():
    for name, call in cold.CHOICES_OF_VARIANCE.items():
        yield f"{name}: {cold.warm_call(call):.3f} s"


def terms():
    """Each beside the plain game, with the same points or rounds."""
    constant = {"stopping": 2, "running_cost": 0.3}
    varying = {"delta": lambda s, t: 2 / (1 + (s * s).sum()), "running_cost": lambda s, t: (s * s).sum()}
    in_time = {"delta": lambda s, t: 2 * t / (1 + (s * s).sum())}
    for dimension, points, rounds in ((1, 881, 20_001), (2, 161, 600)):
        plain = workload_game(dimension)
        for name, solved, kinds in (
            (f"{points} points", functools.partial(jd.value, solver=jd.solvers.HighOrder(points)), 3),
            (f"{rounds:,} rounds", lambda game, rounds=rounds: jd.value(game.discretize(rounds)), 2),
        ):
            ratios = []
            for added in (constant, varying, in_time)[:kinds]:
                game = jd.Game(**{"loss": plain.loss, "delta": 1, "steps": plain.steps} | added)
                runs = [[seconds(solved, each, repeats=1) for each in (game, plain)] for _ in range(20)]
                ratios.append(np.divide(*np.min(runs, 0)))
            listing = zip(("constant", "varying", "varying in time"), ratios, strict=False)
            yield f"d = {dimension}, {name}: " + ", ".join(f"{kind} {ratio:.2f}" for kind, ratio in listing)


def gradient():
    value, both = cold.gradient_seconds()
    yield f"{both:.4f} s, {both / value:.1f} times the value's {value:.4f} s"


def first_calls():
    for name, call in cold.FIRST_CALLS.items():
        yield f"{name}: {cold.first_call(call):.1f} s"
    yield f"the main job: {cold.main_job():.1f} s"


def many_lengths():
    calls = [f"jd.sweep(two_sided(), {{'rounds': {rounds}}}, progress=False)" for rounds in ("range(1, 101)", [100])]
    calls.append("jd.value(two_sided().discretize(100))")
    every, swept_alone, alone = np.min([[cold.first_call(call) for call in calls] for _ in range(3)], 0)
    yield f"rounds 1 to 100: {every:.2f} s, {every / swept_alone:.1f} times a sweep of 100 rounds alone"
    yield f"and {every / alone:.1f} times `value` for 100 rounds"


def million_rounds():
    game = jd.Game(loss=jd.losses.Interval(1, tie=0.5), delta=1)
    time = seconds(lambda: jd.value(game.discretize(10**6)), repeats=1)
    np.testing.assert_allclose(jd.value(game.discretize(10**6)), jd.value(game), atol=1e-6)
    yield f"{time:.1f} s with compilation"


def million_games():
    ours, peer = swept(workload_game(1), rounds=[100]), baselines.compiled_c(baselines.lattice_loss(1, 100))
    for games in (10**5, 10**6):
        deltas = np.linspace(0, 2, games)
        np.testing.assert_allclose(ours(deltas), peer(deltas), rtol=0, atol=1e-12)
        yield f"{games:,} games: {seconds(ours, deltas, repeats=2):.2f} s, {peak_gigabytes():.2f} GB"


def four_experts():
    gains = np.indices((2,) * 4).reshape(4, -1).T
    steps = np.unique(gains[:, :-1] - gains[:, -1:], axis=0)
    game = jd.DiscreteGame(loss=lambda s: s.max(initial=0), delta=0, rounds=20, steps=steps)
    np.testing.assert_allclose(jd.value(game), (peer := baselines.numpy_experts(steps, 20))(), rtol=1e-11)
    time, theirs = seconds(jd.value, game, repeats=20), seconds(peer, repeats=20)
    yield f"{time:.3f} s; NumPy: {theirs:.3f} s; we are {theirs / time:.1f} times as fast"


def symmetric():
    game, peer = jd.games.multiclass(10, delta=0.1, rounds=40, norm=2), baselines.python_classes
    np.testing.assert_allclose(jd.value(game), peer(10, 40, 0.1), rtol=1e-11)
    time, theirs = seconds(jd.value, game, repeats=20), seconds(peer, 10, 40, 0.1, repeats=1)
    yield f"10 classes, 40 rounds: {time:.3f} s; Python: {theirs:.1f} s; we are {theirs / time:.0f} times as fast"
    classes = [jd.games.multiclass(count, delta=0.03, rounds=rounds) for count, rounds in ((26, 50), (6, 200))]
    for game in (jd.games.experts(8, rounds=10), jd.games.experts(5, rounds=100), *classes):
        began = perf_counter()
        jd.value(game).block_until_ready()
        yield f"cold, {game}: {perf_counter() - began:.0f} s, {peak_gigabytes():.1f} GB so far"


WORKLOADS = {
    "lattice-1d": lambda: lattice(1, games=1024, rounds=2001),
    "lattice-2d": lambda: lattice(2, games=16, rounds=600),
    "pde-1d": random_edges,
    "pde-1d-own": lambda: random_edges(as_function=True),
    "pde-1d-fixed": lambda: pde(1, 1e-6, TRUE_VALUES["pde-1d"]),
    "pde-2d": lambda: pde(2, 1e-5, TRUE_VALUES["pde-2d"]),
    "large-game": large_game,
    "variance": variance,
    "terms": terms,
    "four-experts": four_experts,
    "symmetric": symmetric,
    "gradient": gradient,
    "first-calls": first_calls,
    "many-lengths": many_lengths,
    "million-rounds": million_rounds,
    "million-games": million_games,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        for number, line in enumerate(WORKLOADS[sys.argv[2]]()):
            print(f"{'' if number else sys.argv[2]:16}{line}", flush=True)
    elif unknown := set(sys.argv[1:]) - WORKLOADS.keys():
        sys.exit(f"unknown workload {unknown.pop()!r}; the choices are {', '.join(WORKLOADS)}")
    else:
        print(machine(), flush=True)
        settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
        for name in sys.argv[1:] or WORKLOADS:
            subprocess.run([sys.executable, __file__, "--here", name], env=os.environ | settings, check=True)
