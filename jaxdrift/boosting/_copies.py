"""Telling copies of a row from rows that are alike by chance."""

from typing import TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse

Features: TypeAlias = Float[np.ndarray, "rows columns"] | sparse.csr_matrix

# Rows are copies if there are this many times as many as independent columns would make alike.
_BEYOND_CHANCE = 20
# A row that is commoner than this share, and than this count, is a pattern that new data will have too.
_COMMON_SHARE, _COMMON_COUNT = 0.02, 12


def originals(X: Features, targets: np.ndarray) -> Int[np.ndarray, " rows"]:
    """For each row, the first of its copies. Rows with equal features whose targets differ are separate draws."""
    table, own = sparse.csr_matrix(X), np.arange(len(targets))
    values = np.nan_to_num(table.data.astype(float), nan=np.inf)
    entries = pd.util.hash_array(pd.util.hash_array(values) + table.indices.astype(np.uint64)) * (values != 0)

    def by_row(parts: np.ndarray) -> np.ndarray:
        return np.diff(np.concatenate([np.zeros(1, parts.dtype), np.cumsum(parts)])[table.indptr])

    _, first, group, sizes = np.unique(by_row(entries), return_index=True, return_inverse=True, return_counts=True)
    if len(first) == len(own):
        return own
    # How many rows would match each by chance: the product of its values' shares in their columns.
    zeros = np.log(np.maximum(1 - np.bincount(table.indices, values != 0, table.shape[1]) / len(own), 1 / len(own)))
    kinds = pd.factorize(entries)[0]
    shares = (np.log(np.bincount(kinds)[kinds] / len(own)) - zeros[table.indices]) * (values != 0)
    by_chance = len(own) * np.exp(zeros.sum() + by_row(shares))
    is_pure = np.bincount(group, targets != targets[first[group]]) == 0
    is_rare = sizes <= max(_COMMON_SHARE * len(own), _COMMON_COUNT)
    return np.where((is_pure & is_rare)[group] & (sizes[group] > _BEYOND_CHANCE * by_chance), first[group], own)
