"""Mean error on clean test labels, with training labels flipped at random, beside scikit-learn's boosters.

Run it with no arguments for everything, or name rows, or `speed`. `--seeds=N` sets the number of seeds.
"""

import sys

import numpy as np
from joblib import Parallel, delayed
from measuring import machine, seconds
from sklearn import datasets
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingClassifier
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

from jaxdrift.boosting import DriftingBoostClassifier


def long_servedio(seed, count=8000):
    """Long and Servedio's problem, on which every convex booster fails under label noise."""
    random = np.random.default_rng(seed)
    labels, kind = random.choice([-1, 1], count), np.arange(count) % 4
    first, last = (random.permuted(np.tile(np.arange(n) < k, (count, 1)), axis=1) for n, k in ((11, 5), (10, 6)))
    agrees = np.select([kind[:, None] == 0, kind[:, None] == 1], [True, np.arange(21) < 11], np.hstack([first, last]))
    return np.where(agrees, 1, -1) * labels[:, None], (labels > 0).astype(int)


def bundled(load):
    return lambda seed: load(return_X_y=True)


def made(make, count, **settings):
    return lambda seed: make(count, **settings, random_state=seed)


def hastie(seed):
    X, y = datasets.make_hastie_10_2(4000, random_state=seed)
    return X, (y > 0).astype(int)


# The data, the share of it that tests, the depth of the trees, and the shares of flipped labels.
ROWS = {
    "long-servedio": (long_servedio, 0.5, 1, (0.1, 0.2)),
    "breast-cancer": (bundled(datasets.load_breast_cancer), 0.3, 1, (0, 0.2)),
    "digits-3": (bundled(datasets.load_digits), 0.3, 3, (0.2,)),
    "digits-8": (bundled(datasets.load_digits), 0.3, 8, (0.2,)),
    "wine": (bundled(datasets.load_wine), 0.3, 1, (0.1, 0.2)),
    "iris": (bundled(datasets.load_iris), 0.3, 1, (0.1, 0.2)),
    "circles": (made(datasets.make_circles, 2000, noise=0.15, factor=0.5), 0.5, 1, (0.1, 0.2)),
    "hastie": (hastie, 0.5, 1, (0.1, 0.2)),
}


def errors(name, noise, seed):
    load, test_share, depth, _ = ROWS[name]
    X, y = load(seed)
    X, test_X, y, test_y = train_test_split(X, y, test_size=test_share, stratify=y, random_state=seed)
    random, classes = np.random.default_rng([seed, 1]), y.max() + 1
    y = np.where(random.random(len(y)) < noise, (y + random.integers(1, classes, len(y))) % classes, y)
    tree = DecisionTreeClassifier(max_depth=depth)
    models = (
        DriftingBoostClassifier(tree if depth > 1 else None, random_state=seed),
        AdaBoostClassifier(tree, n_estimators=300, random_state=seed),
        GradientBoostingClassifier(max_depth=depth, n_estimators=300, random_state=seed),
    )
    return [1 - model.fit(X, y).score(test_X, test_y) for model in models]


def speed():
    X, y = datasets.make_classification(100_000, 20, n_informative=10, random_state=0)
    ours = DriftingBoostClassifier(rounds=300, margin=1, variance=1, subsample=1, random_state=0)
    time, theirs = (seconds(lambda m=m: m.fit(X, y), repeats=1) for m in (ours, AdaBoostClassifier(n_estimators=300)))
    assert len(ours.estimators_) == 300
    print(
        f"300 stumps on 100,000 × 20: {time:.1f} s; AdaBoost {theirs:.1f} s; we are {theirs / time:.0f} times as fast"
    )


if __name__ == "__main__":
    seeds = next((int(word.removeprefix("--seeds=")) for word in sys.argv if word.startswith("--seeds=")), 10)
    chosen = [word for word in sys.argv[1:] if not word.startswith("--")] or [*ROWS, "speed"]
    print(f"{machine()}\n{'data':16}{'noise':>6}{'ours':>8}{'AdaBoost':>10}{'gradient':>10}")
    for name in chosen:
        for noise in () if name == "speed" else ROWS[name][3]:
            ours, ada, gradient = np.mean(Parallel(-1)(delayed(errors)(name, noise, s) for s in range(seeds)), 0)
            print(f"{name:16}{noise:6.0%}{ours:8.1%}{ada:10.1%}{gradient:10.1%}", flush=True)
    if "speed" in chosen:
        speed()
