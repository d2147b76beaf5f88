"""The numbering of sorted states, against plain listings."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdrift.solvers._symmetric.states import Lags, Votes


def listed(length, largest):
    return [each[::-1] for each in itertools.combinations_with_replacement(range(largest + 1), length)]


@pytest.mark.parametrize(("kind", "size_of"), [(Lags, max), (Votes, sum)])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_the_lists_up_to_each_size_come_first_and_once(kind, size_of, length):
    states, lists = kind(length, 7), [each for each in listed(length, 7) if size_of(each) <= 7]

    @jax.jit
    def there_and_back(ranks):
        return jnp.stack(entries := states.entries(ranks), 1), states.rank(entries)

    entries, ranks = map(np.asarray, there_and_back(np.arange(len(lists), dtype=np.int32)))
    assert sorted(map(tuple, entries)) == sorted(lists)
    np.testing.assert_array_equal(ranks, np.arange(len(lists)))
    sizes = [size_of(each) for each in entries]
    assert sizes == sorted(sizes)
    assert [states.count(size) for size in range(8)] == np.searchsorted(sizes, range(8), "right").tolist()
