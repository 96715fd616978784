"""Training rows as the tree kernels read them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sparkml_ext._core.arrays import ranges
from sparkml_ext._core.features.matrix import stacked
from sparkml_ext._core.features.repeats import RowIdentities
from sparkml_ext._core.hashing import combine_arrays

MAX_COPIES = 64


class Rows(NamedTuple):
    bins: Any  # (rows, row_bytes) uint8, or CSR: see `binning`
    labels: np.ndarray  # (rows,) float64: a class's rank, or a scaled value
    weights: np.ndarray  # (rows,) float64 holding integers; empty when all rows weigh the same

    def take(self, index: np.ndarray) -> "Rows":
        bins = self.bins[index] if sparse.issparse(self.bins) else self.bins.take(index, axis=0)
        return Rows(bins, *(array[index] if len(array) else array for array in self[1:]))

    @property
    def nbytes(self) -> int:
        stored = (self.bins.data, self.bins.indices) if sparse.issparse(self.bins) else (self.bins,)
        return sum(array.nbytes for array in (*stored, self.labels, self.weights))

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        bins, labels, weights = zip(*parts, strict=True)
        return cls(stacked(list(bins)), np.concatenate(labels), np.concatenate(weights))


class RowGroups(NamedTuple):
    """Rows, each standing for `copies` identical ones and known by a hash of its content."""

    rows: Rows
    keys: np.ndarray  # (rows,) uint64
    copies: np.ndarray  # (rows,)
    # uint32. Rows that share one enter or leave a bag together; 0 if copies are separate events.
    observation_keys: np.ndarray

    @classmethod
    def of(cls, rows: Rows, identities: RowIdentities, copies: np.ndarray) -> "RowGroups":
        keys = combine_arrays(identities.hashes, rows.labels.view(np.uint64))
        if len(rows.weights):
            keys = combine_arrays(keys, rows.weights.view(np.uint64))
        observation_keys = (identities.hashes.astype(np.uint32) | 1) * ~identities.are_events
        return cls(rows, keys, copies, observation_keys)

    @classmethod
    def join(cls, parts: Sequence["RowGroups"]) -> "RowGroups":
        rows, *arrays = zip(*parts, strict=True)
        return cls(Rows.join(rows), *map(np.concatenate, arrays))

    def take(self, index: np.ndarray) -> "RowGroups":
        return RowGroups(self.rows.take(index), *(array[index] for array in self[1:]))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)  # type: ignore[attr-defined]

    def merged(self) -> "RowGroups":
        """One group for each distinct row."""
        if np.diff(np.sort(self.keys)).all():
            return self
        _, first, group = np.unique(self.keys, return_index=True, return_inverse=True)
        return self.take(first)._replace(copies=np.bincount(group, self.copies).astype(np.int64))

    def ready_to_bag(self) -> "RowGroups":
        """Merge, then cut into groups of at most MAX_COPIES that each have a key of their own.

        All copies of a row must be here: two groups with one key would get the same draws.
        """
        groups = self.merged()
        if groups.copies.max(initial=0) > MAX_COPIES:
            pieces = -(-groups.copies.astype(np.int64) // MAX_COPIES)
            ordinal = ranges(0, pieces)
            groups = groups.take(np.repeat(np.arange(len(pieces)), pieces))
            groups = groups._replace(
                keys=np.where(ordinal > 0, combine_arrays(groups.keys, ordinal), groups.keys),
                copies=np.minimum(groups.copies - ordinal * MAX_COPIES, MAX_COPIES),
            )
        return groups._replace(copies=groups.copies.astype(np.uint8))
