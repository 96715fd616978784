"""One class against the rest, at every threshold of its score."""

from functools import cached_property

import numpy as np

from sparkml_ext._core.metrics.sketch import Sketch
from sparkml_ext._reports.outcomes import Outcomes
from sparkml_ext._reports.report import UndefinedError

_MAX_SCORE = np.finfo(np.float64).max / 4  # sums and differences of two scores stay finite
# Relative. Closer scores differ by rounding only, which `probability / thresholds` may reverse.
_TIE_TOLERANCE = 1e-12


class Curve:
    """Point i calls a row positive if its score is at least `thresholds[i]`. Point 0 calls none."""

    def __init__(self, sketch: Sketch, bins: int = 0) -> None:
        """With `bins`, runs of neighbouring scores become one point, as in MLlib."""
        self._sketch, count = sketch, len(sketch.keys)
        run = count // bins if bins and count // bins > 1 else 1
        self._kept = np.minimum(np.arange(0, count + run, run), count)
        self._is_exact = sketch.is_exact and run == 1
        reached = np.cumsum(np.pad(sketch.sums[:, ::-1], ((0, 0), (1, 0))), axis=1)
        self.tp, self.fp = reached[:, self._kept]

    @property
    def is_defined(self) -> bool:
        return bool(self.tp[-1] > 0 and self.fp[-1] > 0)

    def defined(self) -> "Curve":
        if not self.is_defined:
            raise UndefinedError("the rows hold only one side of the curve, positive or negative")
        return self

    @cached_property
    def thresholds(self) -> np.ndarray:
        return np.concatenate([[np.inf], self._sketch.edges()[0][::-1]])[self._kept]

    def find_cutoffs(self, are_probabilities: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the points that a cutoff can select, and their cutoffs.

        A cutoff lies strictly between two scores, so `>`, `>=` and a model's `thresholds` agree.
        """
        limits = (0.0, 1.0) if are_probabilities else (-_MAX_SCORE, _MAX_SCORE)
        next_scores = np.append(self._sketch.edges()[1][::-1], -np.inf)[self._kept]
        upper, lower = self.thresholds.clip(*limits), next_scores.clip(*limits)
        tolerance = _TIE_TOLERANCE * np.abs(upper)
        if not self._sketch.is_exact:  # adjacent buckets have no gap, so cut just below the edge
            lower = np.minimum(lower, upper - 2 * tolerance)
        indices = np.flatnonzero(upper - lower > tolerance)
        return indices, (upper[indices] + lower[indices]) / 2

    @property
    def recall(self) -> np.ndarray:
        return self.tp / self.tp[-1]

    @property
    def false_positive_rate(self) -> np.ndarray:
        return self.fp / self.fp[-1]

    @property
    def share_called(self) -> np.ndarray:
        return (self.tp + self.fp) / (self.tp[-1] + self.fp[-1])

    @property
    def precision(self) -> np.ndarray:
        """As in MLlib, point 0 repeats the precision of point 1."""
        values = self.tp[1:] / (self.tp[1:] + self.fp[1:])
        return np.concatenate([values[:1], values])

    def outcomes(self) -> Outcomes:
        return Outcomes(self.tp, self.fp, self.fp[-1] - self.fp, self.tp[-1] - self.tp)

    def area_under_roc(self) -> float:
        return _area(self.false_positive_rate, self.recall)

    def area_under_pr(self) -> float:
        return _area(self.recall, self.precision)

    def average_precision(self) -> float:
        return float(np.diff(self.recall) @ self.precision[1:])

    def kolmogorov_smirnov(self) -> float:
        return float(np.abs(self.recall - self.false_positive_rate).max())

    def lift(self, fraction: float) -> float:
        return float(np.interp(fraction, self.share_called, self.recall)) / fraction

    def roc_error_bound(self) -> float:
        """Only pairs of rows in one bucket have an unknown order, and they count as half right."""
        unknown = np.diff(self.recall) @ np.diff(self.false_positive_rate)
        return 0.0 if self._is_exact else float(unknown) / 2

    def pr_error_bound(self) -> float:
        """Precision within a bucket is highest if its positives come first, and lowest if last."""
        best = self.tp[1:] / np.maximum(self.tp[1:] + self.fp[:-1], 1e-300)
        worst = self.tp[:-1] / np.maximum(self.tp[:-1] + self.fp[1:], 1e-300)
        return 0.0 if self._is_exact else float(np.diff(self.recall) @ (best - worst))


def _area(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.diff(x) @ (y[1:] + y[:-1])) / 2
