"""Training losses on real data: the test error of one small network, with a fifth of its labels flipped and with none.

    python scripts/benchmarks/training.py [seen] [held-out] [speed] [FOLDER] [--seeds=N]

real_data.py credits the data, and real_noise.py describes a FOLDER of sets whose labels are really wrong.
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from measuring import in_turns, machine
from real_data import SETS, name_of, split

from jaxdrift.training import PotentialLoss

# The default was chosen on all of the boosters' sets. Held out are KEEL's others of 400 rows or more, but for twins.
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


def generalised(q):
    """Zhang and Sabuncu's loss, (1 − p^q)/q. With q = 1 it is the absolute error."""
    return lambda logits, labels, t: (1 - jnp.exp(-q * cross_entropy(logits, labels, t))) / q


def cross_entropy(logits, labels, t):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def epsilon_softmax(logits, labels, t, alpha=0.01, beta=5.0, m=1e5):
    """Wang and others' loss of 2024: the absolute error, and cross-entropy after m is added to the largest chance."""
    chance = jnp.exp(-cross_entropy(logits, labels, t))
    raised = (chance + m * (logits.argmax(1) == labels)) / (m + 1)
    return -alpha * jnp.log(raised + 1e-30) + 2 * beta * (1 - chance)


PEERS = {"cross-entropy": cross_entropy, "generalised": generalised(0.7), "absolute": generalised(1.0)}
PEERS["ε-softmax"] = epsilon_softmax
LOSSES = PEERS | {"ours": PotentialLoss()}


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
def error(name, classes, X, y, test_X, test_y, seed):
    X, test_X = ((each - X.mean(0)) / (X.std(0) + 1e-9) for each in (X, test_X))
    weights = trained(LOSSES[name], X, y, classes, jax.random.key(seed))
    return (network(weights, test_X).argmax(1) != test_y).mean()


def report(title, sets):
    """`sets` has, for each name, the training and test data of each seed."""

    def mean_error(name, splits):
        return np.mean([error(name, int(data[-1].max()) + 1, *data, seed) for seed, data in enumerate(splits)])

    table = pd.DataFrame({data: {name: mean_error(name, splits) for name in LOSSES} for data, splits in sets.items()}).T
    table.loc["geometric mean"] = means = np.exp(np.log(table.clip(FLOOR)).mean())
    print(f"\n{title}\n{table.round(4).to_string()}")
    print(f"ours over the best peer: {means['ours'] / means[list(PEERS)].min():.3f}", flush=True)


def compare(group, seeds):
    for noise in ("flipped", "clean"):
        sets = {name_of(source): [split(source, seed, noise) for seed in range(seeds)] for source in GROUPS[group]}
        sets = {name: [(X, y, *test) for X, y, _, *test in splits] for name, splits in sets.items()}
        report(f"{group}, {noise}, {seeds} seeds", sets)


def on_real_noise(folder, seeds):
    files = {path.stem: np.load(path) for path in sorted(Path(folder).glob("*.npz"))}
    parts = "X", "noisy", "X_test", "y_test"
    report(
        f"real noise, {seeds} seeds", {name: [[each[part] for part in parts]] * seeds for name, each in files.items()}
    )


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
        if name == "speed":
            speed()
        else:
            (compare if name in GROUPS else on_real_noise)(name, seeds)
