"""Scales that turn weights and weighted labels into integers whose sums fit 64 bits.

Sums of integers do not depend on their order, so neither does a forest.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

_MAX_WEIGHT_BITS = 36
_TYPICAL_DEVIATION_BITS = 22  # the resolution that outliers must leave to the other labels
_MAX_SQUARED_DEVIATIONS = 2**10


@dataclass(frozen=True)
class FixedPoint:
    """A label further than `linear_limit` from the centre is compressed by a logarithm.

    Compression affects only which splits are chosen: leaves are then refitted to the labels.
    """

    most_rows: int  # more than any bag will hold
    weighted: bool
    heaviest: float  # a row's largest weight, in the user's units
    top_weight: float  # the same as an integer
    label_centre: float = 0.0
    label_scale: float = 1.0
    linear_limit: float = math.inf  # in the label's units
    square_limit: float = 1.0  # scaled labels are clipped to this where squares are summed

    @classmethod
    def for_weights(cls, max_events: int, heaviest: float, weighted: bool) -> "FixedPoint":
        most_rows = 4 * max_events + 256
        weight_bits = min(62 - most_rows.bit_length(), _MAX_WEIGHT_BITS) if weighted else 0
        return cls(most_rows, weighted, heaviest, 2.0**weight_bits)

    def fit_labels(self, distinct: np.ndarray, label_range: tuple[float, float]) -> "FixedPoint":
        """Return these scales with those of a regression. `distinct` is a sample of its labels."""
        bits = 62 - self.most_rows.bit_length()
        # A centre that is a label, and a power of two, leave integer labels exact.
        centre = _select_lower_median(distinct)
        reach = max(centre - label_range[0], label_range[1] - centre)
        deviations = np.abs(distinct[distinct != centre] - centre)
        typical = _select_lower_median(deviations) if len(deviations) else reach or 1.0
        limit = typical * 2.0 ** max(bits - _TYPICAL_DEVIATION_BITS, 4)
        if reach > limit:
            reach = limit * (1 + math.log(reach) - math.log(limit))
        else:
            limit = math.inf
        scale = 2.0 ** min(bits - math.frexp(reach)[1], 1000) / self.top_weight
        square_limit = min(reach or 1.0, typical * _MAX_SQUARED_DEVIATIONS) * scale
        return replace(
            self,
            label_centre=centre,
            label_scale=scale,
            linear_limit=limit,
            square_limit=square_limit,
        )

    @property
    def compresses_labels(self) -> bool:
        return self.linear_limit < math.inf

    def scale_weights(self, weights: np.ndarray | None) -> np.ndarray:
        if weights is None or not self.weighted:
            return np.empty(0)
        return np.clip(np.rint(weights / self.heaviest * self.top_weight), 1, self.top_weight)

    def scale_labels(self, labels: np.ndarray) -> np.ndarray:
        deviations, limit = labels - self.label_centre, self.linear_limit
        if self.compresses_labels:
            is_far = np.abs(deviations) > limit
            logs = np.log(np.abs(deviations[is_far])) - math.log(limit)
            deviations[is_far] = np.sign(deviations[is_far]) * limit * (1 + logs)
        return deviations * self.label_scale + 0.0  # adding 0.0 clears -0.0

    def restore_labels(self, scaled: np.ndarray) -> np.ndarray:
        deviations, limit = scaled / self.label_scale, self.linear_limit
        if self.compresses_labels:
            is_far = np.abs(deviations) > limit
            logs = np.abs(deviations[is_far]) / limit - 1 + math.log(limit)
            deviations[is_far] = np.sign(deviations[is_far]) * np.exp(logs)
        return deviations + self.label_centre

    def restore_weights(self, scaled: np.ndarray, row_count: int) -> np.ndarray:
        return (scaled / self.top_weight if self.weighted else np.ones(row_count)) * self.heaviest


def _select_lower_median(values: np.ndarray) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])
