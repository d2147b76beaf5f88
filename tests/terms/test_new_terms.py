"""A term that is added to the equation is refused by all that were not written for it."""

import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift._core.problem import Problem


def ball():
    return jd.Game(loss=jd.losses.Ball(1), delta=0.3, diffusion=np.eye(2))


@pytest.mark.parametrize("solver", [jd.solvers.Radial(), jd.solvers.Sampled()], ids=["Radial", "Sampled"])
def test_a_solver_refuses_it(solver, monkeypatch):
    monkeypatch.setattr(Problem, "terms", property(lambda _: ["running_cost", "a toll"]))
    with pytest.raises(ValueError, match="cannot take a toll"):
        jd.value(ball(), solver)


def test_discretize_refuses_it(monkeypatch):
    monkeypatch.setattr("jaxdrift.games._common.COEFFICIENTS", ("delta", "toll"))
    monkeypatch.setattr(jd.Game, "toll", np.ones(()), raising=False)
    with pytest.raises(ValueError, match="cannot take a toll"):
        ball().discretize(100)
