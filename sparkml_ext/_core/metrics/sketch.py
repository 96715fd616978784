"""Sums of weights by value: exact while the values are few, and in narrow buckets beyond.

Each value maps to a 64-bit key of the same order. When there are too many, all keys lose the
fewest trailing bits that will do. That number depends only on the set of values, so the result
does not depend on how they were partitioned.
"""

from dataclasses import dataclass

import numpy as np

_OCTAVE = 2**52
_HALF, _ONE = (int(np.float64(value).view(np.int64)) for value in (0.5, 1.0))
# Scores crowd near 1 as they do near 0, so between 0.5 and 1 a key follows the bits of 1 - value.
_KEY_OF_ONE = _HALF + 53 * _OCTAVE
# That takes extra keys. They come from the negative values above -1e-288, which count as equal.
_UNUSED = 64 * _OCTAVE
_CENTRE = np.uint64(2**63 - _UNUSED)


@dataclass(frozen=True)
class Sketch:
    keys: np.ndarray  # (buckets,) uint64, ascending, without their trailing bits
    sums: np.ndarray  # (channels, buckets)
    dropped_bits: int = 0

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray, budget: int) -> "Sketch":
        """`weights` is (channels, values)."""
        keys = _keys_of(values)
        order = np.argsort(keys)
        return cls(keys[order], weights.take(order, axis=1))._bucketed(budget)

    def merge(self, other: "Sketch", budget: int) -> "Sketch":
        bits = max(self.dropped_bits, other.dropped_bits)
        keys = np.concatenate([s.keys >> np.uint64(bits - s.dropped_bits) for s in (self, other)])
        order = np.argsort(keys, kind="stable")  # which finds the two sorted runs
        sums = np.concatenate([self.sums, other.sums], axis=1).take(order, axis=1)
        return Sketch(keys[order], sums, bits)._bucketed(budget)

    def within(self, budget: int) -> "Sketch":
        return self if len(self.keys) <= budget else self._bucketed(budget)

    def _bucketed(self, budget: int) -> "Sketch":
        changes = self.keys[1:] ^ self.keys[:-1]
        bits = 0
        if np.count_nonzero(changes) >= budget:
            bits = int(np.partition(changes, -budget)[-budget]).bit_length()
        starts = np.concatenate([[0], np.flatnonzero(changes >> np.uint64(bits)) + 1])
        sums = np.add.reduceat(self.sums, starts, axis=1)
        return Sketch(self.keys[starts] >> np.uint64(bits), sums, self.dropped_bits + bits)

    @property
    def is_exact(self) -> bool:
        return self.dropped_bits == 0

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value that each bucket can hold."""
        first = self.keys << np.uint64(self.dropped_bits)
        return _values_of(first), _values_of(first | np.uint64(2**self.dropped_bits - 1))


def _keys_of(values: np.ndarray) -> np.ndarray:
    bits = np.abs(values).view(np.int64)
    near_one = np.minimum(2 * _HALF - np.abs(1.0 - values).view(np.int64), _KEY_OF_ONE)
    keys = np.where(values > 0.5, near_one, bits)
    if values.min() < 0 or values.max() > 1:
        keys = np.where(values > 1, bits + (_KEY_OF_ONE - _ONE), keys)  # may wrap, as it should
        keys = np.where(values < 0, -np.maximum(bits - _UNUSED, 1), keys)
    return keys.view(np.uint64) + _CENTRE


def _values_of(keys: np.ndarray) -> np.ndarray:
    steps = (keys - _CENTRE).view(np.int64)
    negative, beyond_one = keys < _CENTRE, keys >= _CENTRE + np.uint64(_KEY_OF_ONE)
    near_one = ~negative & ~beyond_one & (steps > _HALF)
    choices = [_UNUSED - steps, steps - (_KEY_OF_ONE - _ONE), 2 * _HALF - steps]
    bits = np.select([negative, beyond_one, near_one], choices, steps).view(np.uint64)
    sizes = np.minimum(bits, np.float64(np.inf).view(np.uint64)).view(np.float64)
    return np.select([negative, near_one], [-sizes, 1.0 - sizes], sizes)
