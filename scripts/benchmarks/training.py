"""Training losses on real data: the test error of one small network, with a fifth of its labels flipped and with none.

    python scripts/benchmarks/training.py [design] [seen] [held-out] [speed] [--seeds=N]

`design` finds the default of `PotentialLoss`, on the seen sets alone. real_data.py credits the data.
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from measuring import in_turns, machine
from real_data import SETS, name_of, split
from scipy.special import ndtri
from scipy.stats import qmc

import jaxdrift as jd
from jaxdrift.training import PotentialLoss

# The design uses all of the boosters' sets. Held out are KEEL's others of 400 rows or more that are no twin of those.
GROUPS = {"seen": SETS["seen"][0] + SETS["held-out"][0]}
GROUPS["held-out"] = [
    "led7digit",
    "letter",
    "mammographic",
    "marketing",
    "monk-2",
    "mushroom",
    "saheart",
    "tic-tac-toe",
    "titanic",
    "wisconsin",
]
STEPS, BATCH, WIDTH = 2000, 128, 64
# It keeps a set with next to no errors from deciding a geometric mean.
FLOOR = 0.005
# The bounds of the search, in deviations of a final lead: the drift less the margin; the share of the best rival's luck
# that is added to it; the log of the scale; the margin; and the log of the time that is left at the end.
LOWS, HIGHS = np.array([-0.15, 0.3, -1.8, 0.6, -3.0]), np.array([0.3, 0.8, 0.3, 2.6, -1.2])


def generalised(q):
    """Zhang and Sabuncu's loss, (1 − p^q)/q. With q = 1 it is the absolute error."""
    return lambda logits, labels, t: (1 - jnp.exp(-q * cross_entropy(logits, labels, t))) / q


def cross_entropy(logits, labels, t):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


PEERS = {"cross-entropy": cross_entropy, "generalised": generalised(0.7), "absolute": generalised(1.0)}


def network(weights, X):
    return jax.nn.relu(X @ weights["in"] + weights["bias"]) @ weights["out"]


def trained(loss, X, y, classes, key):
    """Adam, with a rate that falls from 0.01 along a cosine."""
    first, rest = jax.random.split(key)
    weights = {"in": jax.random.normal(first, (X.shape[1], WIDTH)) / np.sqrt(X.shape[1])}
    weights |= {"bias": jnp.zeros(WIDTH), "out": jnp.zeros((WIDTH, classes))}
    adam = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))

    def step(done, state):
        rows = jax.random.randint(jax.random.fold_in(rest, done), (BATCH,), 0, len(y))
        gradient = jax.grad(lambda weights: loss(network(weights, X[rows]), y[rows], done / STEPS).mean())(state[0])
        change, moments = adam.update(gradient, state[1])
        return optax.apply_updates(state[0], change), moments

    return jax.lax.fori_loop(0, STEPS, step, (weights, adam.init(weights)))[0]


@jax.jit(static_argnums=(0, 1))
def _error(make_loss, classes, settings, X, y, test_X, test_y, key):
    weights = trained(make_loss(settings, classes), X, y, classes, key)
    return (network(weights, test_X).argmax(1) != test_y).mean()


cached_split = functools.cache(split)


def error(make_loss, settings, source, seed, noise):
    X, y, _, test_X, test_y = cached_split(source, seed, noise)
    X, test_X = ((each - X.mean(0)) / (X.std(0) + 1e-9) for each in (X, test_X))
    return float(_error(make_loss, int(test_y.max()) + 1, settings, X, y, test_X, test_y, jax.random.key(seed)))


def candidate(settings, classes):
    deviation, (ahead, share, log_scale, margin, log_left) = np.sqrt(2 / classes), settings
    drift = jnp.maximum(ahead + margin + share * ndtri(0.5 ** (1 / (classes - 1))) / np.sqrt(2), 0)
    game = jd.games.multiclass(classes, delta=drift * deviation)
    return PotentialLoss(
        game, scale=jnp.exp(log_scale) * deviation, margin=margin * deviation, last_time=-jnp.expm1(log_left)
    )


def design():
    """Successive halving: the candidates with the least errors go on to be tried on more splits."""
    points, logs = qmc.scale(qmc.Sobol(len(LOWS), seed=0).random(32), LOWS, HIGHS), np.zeros(32)
    for seeds, kept in ((range(1), 12), (range(1, 3), 4), (range(3, 8), 1)):
        for source, seed in itertools.product(GROUPS["seen"], seeds):
            logs += np.log([error(candidate, each, source, seed, "flipped") + FLOOR for each in points])
        points, logs = (each[np.argsort(logs)[:kept]] for each in (points, logs))
    ahead, share, log_scale, margin, log_left = points[0]
    print(f"drift {ahead + margin:.2f} and {share:.2f} of the luck, scale {np.exp(log_scale):.2f},", end=" ")
    print(f"margin {margin:.2f}, last_time {-np.expm1(log_left):.2f}")


def compare(group, seeds):
    makers = {name: lambda *_, loss=loss: loss for name, loss in (PEERS | {"ours": PotentialLoss()}).items()}
    for noise in ("flipped", "clean"):
        errors = {
            name_of(source): {
                name: np.mean([error(make, None, source, seed, noise) for seed in range(seeds)])
                for name, make in makers.items()
            }
            for source in GROUPS[group]
        }
        table = pd.DataFrame(errors).T
        table.loc["geometric mean"] = means = np.exp(np.log(table.clip(FLOOR)).mean())
        print(f"\n{group}, {noise}, {seeds} seeds\n{table.round(4).to_string()}")
        print(f"ours over the best peer: {means['ours'] / means[list(PEERS)].min():.3f}", flush=True)


def speed():
    random = np.random.default_rng(0)
    for classes in (10, 100, 1000):
        data = random.normal(size=(2000, 36)), random.integers(classes, size=2000)
        ours, theirs = (
            jax.jit(functools.partial(trained, loss, classes=classes, key=jax.random.key(0)))
            for loss in (PotentialLoss(), cross_entropy)
        )
        time, peers = in_turns(ours, theirs, *data)
        print(f"{classes} classes: {1e6 * time / STEPS:.0f} µs a step, {time / peers:.2f} times cross-entropy's")


if __name__ == "__main__":
    seeds = next((int(word.removeprefix("--seeds=")) for word in sys.argv if word.startswith("--seeds=")), 3)
    print(machine())
    for name in [word for word in sys.argv[1:] if not word.startswith("--")] or ["held-out", "speed"]:
        {"design": design, "speed": speed}.get(name, functools.partial(compare, name, seeds))()
