"""The reference cases: values computed without jaxdrift, each with its method and an error bound.

In a case, `steps` and `delta` are unscaled. `quantity` is phi, w or dphi_d<parameter>, at `s` and `tau`.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses

CASES = json.loads((Path(__file__).parent / "data" / "reference_cases.json").read_text())
CONTINUOUS = [case for case in CASES if case["kind"] == "continuous"]
DISCRETE = [case for case in CASES if case["kind"] == "discrete"]
PARAMETERS = {"a": "half_width", "c": "rate", "k": "rate"}


def double_well(s, tilt):
    return jnp.minimum((s - 1) ** 2, (s + 1) ** 2) + tilt * s


def bumpy(s):
    s = jnp.atleast_1d(s)
    return jnp.sin(jnp.array([2, -1, 0.5])[: len(s)] @ s + 0.3) + 0.25 * s @ s


def loss_of(case):
    makers = {
        "absolute": losses.Absolute,
        "ball": losses.Ball,
        "bbm": losses.ZeroOne,
        "bbm_closed": lambda threshold: losses.ZeroOne(threshold, tie=1),
        "box": lambda a: losses.Box(a),
        "bumpy": lambda: bumpy,
        "clipped_square": losses.ClippedSquare,
        "double_well": lambda tilt: losses.Custom(double_well, tilt),
        "exponential": lambda c: losses.Exponential(c),
        "half_space": lambda n, b: losses.HalfSpace(n, b),
        "hinge": losses.Hinge,
        "interval": lambda a: losses.Interval(a),
        "interval_closed": lambda a: losses.Interval(a, tie=1),
        "logistic": lambda k: losses.Logistic(k),
        "pinball": lambda q: losses.Pinball(q),
        "plurality": lambda: losses.Plurality(case["steps"]),
        "square": losses.Square,
        "squared_norm": losses.Square,
        "two_sided": lambda lo, hi, cost_lo, cost_hi: losses.PiecewiseConstant([lo, hi], [cost_lo, 0, cost_hi]),
    }
    return makers[case["loss"]](**case["loss_params"])


def game_of(case):
    shared = {"loss": loss_of(case), "norm": float(case["norm"])}
    if case["kind"] == "continuous":
        return jd.Game(delta=case["delta"], diffusion=case["D"], **shared)
    rounds = case["rounds"]
    steps = np.array(case["steps"]) / np.sqrt(rounds)
    return jd.DiscreteGame(delta=case["delta"] / rounds, rounds=rounds, steps=steps, **shared)


def request_of(case):
    """The `times` and the `region` that the case needs."""
    if case["kind"] == "discrete":
        return {"times": [round(case["tau"] * case["rounds"])], "region": 0}
    return {"times": [case["tau"]], "region": float(np.ceil((np.abs(case["s"]) / np.sqrt(np.diag(case["D"]))).max()))}


def error_of(case, solver=None):
    """The error of the case's quantity, relative to max(1, |value|), beyond the case's own bound."""
    game, quantity = game_of(case), case["quantity"]
    if quantity.startswith("dphi_d"):
        gradient, name = jax.grad(jd.value)(game, solver), quantity.removeprefix("dphi_d")
        answer = gradient.delta if name == "delta" else getattr(gradient.loss, PARAMETERS.get(name, name))
    else:
        request = request_of(case)
        solution = jd.solve(game, solver, **request)
        query = solution.potential if quantity == "phi" else solution.weights
        answer = query(np.squeeze(case["s"]), request["times"][0])
    error = np.abs(np.ravel(answer) - case["value"]).max()
    return float(np.maximum(error - case["abs_error_bound"], 0) / max(1, np.abs(case["value"]).max()))


def has_formula(case):
    return case["loss"] in ("exponential", "half_space") or (
        len(case["s"]) == 1 and case["loss"] not in ("two_sided", "pinball", "double_well", "bumpy")
    )


def tolerance_of(case):
    """What a tuned `HighOrder` must meet."""
    at_start = case["tau"] == 0 and not np.any(case["s"])
    allowance = 100 if case["quantity"] != "phi" else 1 if at_start else 10
    return {1: 1e-6, 2: 1e-4, 3: 1e-3}[len(case["s"])] * allowance * (100 if case["tau"] == 0.99 else 1)


def tuned(case):
    tolerance = tolerance_of(case) / (1 if case["quantity"] == "phi" else 10)
    # At the case's own point these add up to the tolerance, relative to max(1, |φ|).
    size = min(1, abs(np.ravel(case["value"])[0])) if case["quantity"] == "phi" else 1
    tolerances = {"atol": tolerance * (1 - size / 2), "rtol": tolerance / 2}
    return jd.tune(game_of(case), jd.solvers.HighOrder(), **tolerances, **request_of(case))


def each_of(cases, quick):
    """A test's parameters. A few from all through the list are `quick`, and the rest are exhaustive."""
    cases = list(cases)
    chosen = np.linspace(0, len(cases) - 1, quick).round()
    return [
        pytest.param(case, id=case["id"], marks=() if index in chosen else pytest.mark.exhaustive)
        for index, case in enumerate(cases)
    ]
