"""Runs every reference case, and prints the worst error of each kind. Run it as `python -m scripts.check_reference`."""

import collections
import sys

import jax
import numpy as np

import jaxdrift as jd
from tests import random_games, reference

jax.config.update("jax_enable_x64", True)


def trials():
    for case in reference.DISCRETE:
        yield "Recursion", case, None, 1e-11
    for case in reference.CONTINUOUS:
        if reference.has_formula(case):
            yield "ClosedForm", case, jd.solvers.ClosedForm(), 1e-9
        yield f"tuned HighOrder, d={len(case['s'])}", case, reference.tuned(case), reference.tolerance_of(case)


shares = collections.defaultdict(list)
for kind, case, solver, tolerance in trials():
    shares[kind].append(reference.error_of(case, solver) / tolerance)
    verdict = "ok" if shares[kind][-1] <= 1 else "FAILED"
    print(f"{verdict} {case['id']}: {kind} uses {shares[kind][-1]:.2g} of its tolerance", flush=True)
    if len(shares[kind]) % 20 == 0:
        jax.clear_caches()
for kind, used in shares.items():
    print(f"{kind}: {len(used)} cases; the worst uses {np.max(used):.2g} of its tolerance")

deltas, errors, estimates = random_games.errors_and_estimates(seed=100)
print(
    f"error estimate on {len(errors)} random games: covers {np.mean(errors <= estimates):.1%}, worst error/estimate "
    f"{np.max(errors / estimates):.2g}, median estimate/error {np.median(estimates / errors):.3g}; "
    f"largest error for δ ≤ 3: {errors[deltas <= 3].max():.2g}"
)
for games, seed, count in (
    (random_games.variance_games, 100, 100),
    (random_games.scheduled_games, 100, 100),
    (random_games.radial_games, 100, 100),
    (random_games.games_with_terms, 101, 300),
):
    errors, estimates = games(seed, count)
    print(
        f"{games.__name__}: covers {np.sum(errors <= estimates)} of {count}, median estimate/error "
        f"{np.median(estimates / (errors + 1e-16)):.0f}, largest error {errors.max():.2g}"
    )
sys.exit(not all(np.max(used) <= 1 for used in shares.values()))
