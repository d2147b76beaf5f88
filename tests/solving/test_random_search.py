import pytest

from tests import random_search


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", [2, 36, 75])
def test_a_slice_of_the_search_finds_nothing(seed):
    """The last two have float32 games whose rounding is most of their error."""
    counts, faults = random_search.search(seed, 12)
    assert not faults
    assert counts["right"] >= 10
