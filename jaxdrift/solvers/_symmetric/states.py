"""Sorted lists of whole numbers, numbered so that the lists up to any size come first.

A round then works on the first so many states, and one table of neighbours serves every round. A list is given as an
array for each of its entries, from the largest to the least.

`Lags` and `Votes` each number the lists of one `length`, up to the size `largest`. `count` says how many lists have at
most a given size, `rank` gives the number of a list, and `entries` is its inverse.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._numerics.arrays import Count, Tree
from jaxdrift._numerics.linear import total
from jaxdrift._numerics.platforms import in_blocks_of

Ranks = Int[Array, "*states"]
Entries = list[Int[Array, "*states"]]

# Ranks are counted in 32 bits.
MOST_STATES = 2**31 - 2


def look_up(table: Array | np.ndarray, index: Array) -> Array:
    """Along the first axis. An index beyond the table is of a state that no sheep reaches."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


def descending(entries: Entries) -> Entries:
    """By comparisons of neighbours, which fuse, where XLA's sort takes each list on its own."""
    entries = list(entries)
    for turn in range(len(entries)):
        for k in range(turn % 2, len(entries) - 1, 2):
            entries[k : k + 2] = jnp.maximum(entries[k], entries[k + 1]), jnp.minimum(entries[k], entries[k + 1])
    return entries


def in_blocks(function: Callable[[Ranks], Tree], count: int, width: int = 1) -> Tree:
    """A function of the first `count` ranks, with the states along a first axis. It takes `width` numbers for each."""

    def of_size(size: int) -> Tree:
        if size == count:
            return function(jnp.arange(count, dtype=jnp.int32))

        def block(first: Array) -> Tree:
            return function(jnp.minimum(first + jnp.arange(size, dtype=jnp.int32), count - 1))

        results = jax.lax.map(jax.checkpoint(block), jnp.arange(0, count, size, dtype=jnp.int32))
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)

    # The ranks of the neighbours take as much room again.
    return in_blocks_of(of_size, count, 2 * width)


def _last_within(table: Callable[[Array], Array], ranks: Ranks, most: int) -> Ranks:
    """The last of 0 to `most` at which an ascending function is at most the rank."""

    def narrow(done: Array, found: Array) -> Array:
        tried = jnp.minimum(found + (np.int32(1) << (most.bit_length() - 1 - done).astype(jnp.int32)), most)
        return jnp.where(table(tried) <= ranks, tried, found)

    return jax.lax.fori_loop(0, most.bit_length(), narrow, jnp.zeros_like(ranks))


@dataclasses.dataclass(frozen=True)
class Lags:
    """How far each player but the leader lies behind. The size is the largest lag, and a rank is a sum of binomials."""

    length: int
    largest: int

    def count(self, size: int) -> int:
        return math.comb(size + self.length, self.length)

    def _below(self, place: int) -> Int[np.ndarray, " lags"]:
        """How many lists from this place on begin with less than each lag."""
        rest = self.length - place
        return np.array([math.comb(lag + rest - 1, rest) for lag in range(self.largest + 1)], np.int32)

    def rank(self, entries: Entries) -> Ranks:
        if not entries:
            return jnp.zeros((), jnp.int32)
        return total([*(look_up(self._below(place), lag) for place, lag in enumerate(entries[:-1])), entries[-1]])

    def entries(self, ranks: Ranks) -> Entries:
        lags = []
        for place in range(self.length - 1):
            below = functools.partial(look_up, self._below(place))
            lags.append(_last_within(below, ranks, self.largest))
            ranks -= below(lags[-1])
        return [*lags, ranks]

    def of_scores(self, scores: Entries) -> Entries:
        leader = functools.reduce(jnp.maximum, scores)
        return descending([leader - score for score in scores])[:-1]


@dataclasses.dataclass(frozen=True)
class Votes:
    """The votes of each rival. The size is their sum."""

    length: int
    largest: int

    @functools.cached_property
    @np.errstate(over="ignore")
    def _counts(self) -> np.ndarray:
        """Too many to count is infinitely many, and is refused."""
        ways = np.ones(self.largest + 1)
        for part in range(2, self.length + 1):
            ways = np.pad(ways, (0, -len(ways) % part)).reshape(-1, part).cumsum(0).ravel()[: self.largest + 1]
        return ways.cumsum()

    def count(self, size: int) -> float:
        return float(self._counts[size])

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The first rank with each sum; and for each place but the last two, how many lists from there on have each
        sum and begin with less than each number of votes."""
        sums, tables = np.arange(self.largest + 1 if self.length > 2 else 0), []
        below = np.maximum(np.minimum(sums[None], sums[:, None] + 1) - (sums[:, None] + 1) // 2, 0)
        for _ in range(self.length - 2):
            # With v votes here, the rest has the sum less v, and begins with at most v.
            at_most = np.column_stack([below[:, 1:], below[:, -1:] + (sums == self.largest)[:, None]])
            exactly = np.where(
                sums[None] <= sums[:, None], at_most[np.maximum(sums[:, None] - sums[None], 0), sums[None]], 0
            )
            below = exactly.cumsum(1) - exactly
            tables.append(below.ravel().astype(np.int32))
        return np.append(0, self._counts[:-1]).astype(np.int32), tables[::-1]

    def _terms(self, entries: Entries, more: int = 0, here: int = 0) -> Entries:
        """What each place adds to the rank, were there `more` votes from that place on, of which `here` are its own."""
        tables, left, terms = self._tables[1], total(entries) + more, []
        for place, votes in enumerate(entries[:-1]):
            if place < len(tables):
                terms.append(look_up(tables[place], left * (self.largest + 1) + votes + here))
            else:
                terms.append(votes + here - (left + 1) // 2)
            left -= votes
        return [*terms, 0 * left]

    def rank(self, entries: Entries) -> Ranks:
        return total([look_up(self._tables[0], total(entries)), *self._terms(entries)])

    def entries(self, ranks: Ranks) -> Entries:
        firsts, tables = self._tables
        left, votes = _last_within(functools.partial(look_up, firsts), ranks, self.largest), []
        ranks -= look_up(firsts, left)
        for table in tables:
            # Beyond the sum itself the table stays at the number of all lists, which no rank reaches.
            def below(tried: Array, table: np.ndarray = table, row: Array = left * (self.largest + 1)) -> Array:
                return look_up(table, row + tried)

            votes.append(_last_within(below, ranks, self.largest))
            ranks, left = ranks - below(votes[-1]), left - votes[-1]
        return [left] if self.length == 1 else [*votes, ranks + (left + 1) // 2, left // 2 - ranks]

    def after_a_vote(self, entries: Entries) -> Entries:
        """The rank once each rival has one more. The first of those that tie stands for them all."""
        before, own, after = self._terms(entries, 1), self._terms(entries, 1, 1), self._terms(entries)
        rank = look_up(self._tables[0], total(entries) + 1) + total(after)
        ranks: Entries = []
        for place, votes in enumerate(entries):
            found = rank - after[place] + own[place]
            ranks.append(found if place == 0 else jnp.where(votes == entries[place - 1], ranks[-1], found))
            rank += before[place] - after[place]
        return ranks


Potentials = Float[Array, " states"]


def scores_of(lags: Entries) -> Entries:
    """From the leader's, which is 0, down."""
    return [0 * lags[0], *(-lag for lag in reversed(lags))]


def within(states: Lags, lags: Entries, most: Count) -> Ranks:
    """The states in which no expert lags by more than this."""
    return states.rank([jnp.minimum(lag, most) for lag in lags])
