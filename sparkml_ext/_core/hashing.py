"""Randomness as a pure function of its inputs, so that partitioning cannot affect it."""

from typing import Any

import numpy as np

from sparkml_ext._core.jit import helper


def _combine(key: Any, value: Any) -> Any:
    """A well-mixed unsigned 64-bit hash of a key and an integer (SplitMix64's finaliser)."""
    bits = np.uint64(key) + (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


combine = helper(_combine)


def combine_arrays(keys: Any, values: Any) -> np.ndarray:
    """`combine` for Python callers, element by element."""
    with np.errstate(over="ignore"):
        return np.atleast_1d(_combine(np.asarray(keys, np.uint64), np.asarray(values, np.uint64)))


def seed_key(seed: int) -> np.uint64:
    return combine_arrays([seed % 2**64], 0)[0]
