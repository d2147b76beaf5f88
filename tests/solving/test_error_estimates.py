"""The estimates' constants were fitted with the seeds below 10."""

import numpy as np
import pytest

from jaxdrift import solvers
from tests import random_games


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("games", "slack"),
    [
        pytest.param(lambda: random_games.variance_games(100, 100, solvers.HighOrder(1793)), 200, id="variance"),
        pytest.param(
            lambda: random_games.plane_variance_games(100, 30, solvers.HighOrder(145)), 200, id="plane variance"
        ),
        pytest.param(lambda: random_games.scheduled_games(100, 100), 200, id="schedule"),
        pytest.param(lambda: random_games.games_with_terms(100, 50), 60, id="terms"),
        pytest.param(lambda: random_games.radial_games(100, 100), 60, id="radial"),
    ],
)
def test_the_estimate_covers_the_error_99_times_in_100(games, slack):
    errors, estimates = games()
    print(f"{(errors <= estimates).sum()} of {len(errors)}, median ratio {np.median(estimates / (errors + 1e-16)):.0f}")
    assert np.mean(errors <= estimates) >= 0.99
    assert np.median(estimates) < slack * np.median(errors)
