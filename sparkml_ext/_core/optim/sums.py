"""Arrays that add up across partitions."""

from typing import Any

import numpy as np


class Sums(dict[str, Any]):
    """A mergeable state: numbers and arrays by name. A name that one side lacks counts as 0."""

    def merge(self, other: "Sums") -> "Sums":
        with np.errstate(over="ignore", invalid="ignore"):  # callers check for divergence
            return Sums({name: self[name] + other[name] for name in self | other})

    def __missing__(self, name: str) -> float:
        return 0.0
