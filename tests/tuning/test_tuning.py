import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift.solvers import ExplicitUpwind, HighOrder, Recursion
from tests import oracles

GAME = jd.Game(loss=jd.losses.Interval(0.9), delta=2)


@pytest.mark.exhaustive
def test_the_tolerance_holds_over_the_region_and_the_times():
    solver = jd.tune(GAME, HighOrder(81), atol=1e-5, times=[0.9], region=2)
    s = np.linspace(-2, 2, 101)
    potential = jd.solve(GAME, solver, times=[0.9], region=2).potential(s, 0.9)
    assert solver.points > 81
    np.testing.assert_allclose(potential, oracles.interval(2, 0.9, s, 0.1), atol=1e-5, rtol=0)


@pytest.mark.exhaustive
def test_a_first_order_solver_stays_of_its_kind():
    solver = jd.tune(GAME, ExplicitUpwind(), atol=2e-3)
    assert isinstance(solver, ExplicitUpwind)
    assert jd.value(GAME, solver) == pytest.approx(oracles.interval(2, 0.9), abs=2e-3)


def test_a_recursion_gets_a_fixed_band():
    assert jd.tune(GAME.discretize(100), atol=1e-12) != Recursion()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("solver", "atol", "message"),
    [(ExplicitUpwind(), 1e-7, r"use solvers.HighOrder"), (None, 1e-20, "below the rounding")],
)
def test_a_tolerance_out_of_reach_says_why(solver, atol, message):
    with pytest.raises(ValueError, match=message):
        jd.tune(GAME, solver, atol=atol)
