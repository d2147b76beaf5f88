import pytest

from tests import exact_search, random_search


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", [2, 36, 75])
def test_a_slice_of_the_search_finds_nothing(seed):
    """The last two have float32 games whose rounding is most of their error."""
    counts, faults = random_search.search(seed, 12)
    assert not faults
    assert counts["right"] >= 10


@pytest.mark.parametrize("seed", [3, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (0, 5, 13, 17))])
def test_a_slice_of_the_games_with_exact_answers_is_right(seed):
    counts, faults = exact_search.search(seed, 6)
    assert not faults
    assert counts["value", "right"] >= 5
