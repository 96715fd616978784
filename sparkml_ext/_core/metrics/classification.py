"""The tally of a classifier's predictions and scores."""

from dataclasses import dataclass, replace

import numpy as np

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.labels import Label
from sparkml_ext._core.metrics.confusion import Confusion, positions
from sparkml_ext._core.metrics.sketch import Sketch

CALIBRATION_BINS = 10
MIN_BUCKETS = 32


@dataclass(frozen=True)
class Scores:
    """What probabilities or raw scores tell beyond the predicted class."""

    labels: tuple[Label, ...]  # the classes that have a curve: all, or only the positive one
    curves: tuple[Sketch, ...]  # by score: the weight of that class's rows, and of the others
    ranks: np.ndarray  # the weight of the rows whose true class came first, second, ...
    # Of probabilities only. Calibration is (curves + 1, 3, bins): by probability, the weight, the
    # expected weight of the class and its true weight. The last is of each row's likeliest class.
    calibration: np.ndarray | None = None
    log_loss: float = 0.0
    squared_error: float = 0.0
    eps: float | None = None

    @classmethod
    def of(
        cls,
        scores: np.ndarray,
        truth: np.ndarray,
        weights: np.ndarray,
        curves: dict[Label, int],
        eps: float | None,
        budget: int,
    ) -> "Scores":
        """`truth` is each row's column of `scores`, or -1. Raw scores have no `eps`."""
        known = truth >= 0
        own = np.where(known, np.take_along_axis(scores, truth[:, None], axis=1)[:, 0], 0.0)
        ahead, squares, best = np.zeros(len(own), np.int64), np.zeros(len(own)), scores[:, 0]
        columns = np.ascontiguousarray(scores.T)
        for at, column in enumerate(columns):
            ahead += (column > own) | ((column == own) & (truth < at))  # ties as in scikit-learn
            if eps is not None:
                squares, best = squares + column * column, np.maximum(best, column)
        ranks = np.bincount(ahead[known], weights[known], len(columns)).astype(np.float64)

        sketches, bins = [], []
        for at in curves.values():
            hits = weights * (truth == at)
            sums = np.stack([hits, weights - hits])
            sketches.append(Sketch.of(columns[at], sums, share(budget, len(curves))))
            bins += [] if eps is None else [_calibration(columns[at], weights, hits)]
        if eps is None:
            return cls(tuple(curves), tuple(sketches), ranks)
        bins.append(_calibration(best, weights, weights * (known & (ahead == 0))))
        log_loss = -float(weights @ np.log(np.clip(own, eps, 1 - eps)))
        squared_error = float(weights @ (squares - own * own + (1 - own) ** 2))
        return cls(
            tuple(curves), tuple(sketches), ranks, np.stack(bins), log_loss, squared_error, eps
        )

    def merge(self, other: "Scores", budget: int) -> "Scores":
        """Both must have curves for the same classes, in the same order."""
        pairs = zip(self.curves, other.curves, strict=True)
        ranks = np.zeros(max(len(self.ranks), len(other.ranks)))
        for own in (self.ranks, other.ranks):
            ranks[: len(own)] += own
        return replace(
            self,
            curves=tuple(a.merge(b, share(budget, len(self.labels))) for a, b in pairs),
            ranks=ranks,
            calibration=None if self.calibration is None else self.calibration + other.calibration,
            log_loss=self.log_loss + other.log_loss,
            squared_error=self.squared_error + other.squared_error,
        )

    def covering(self, labels: tuple[Label, ...], support: dict[Label, float]) -> "Scores":
        """With a curve for each of `labels`. A class that the model lacked had probability 0."""
        if labels == self.labels:
            return self
        total, curves, bins = sum(support.values()), [], []
        for label, at in zip(labels, positions(labels, self.labels), strict=True):
            hits = np.array([support.get(label, 0.0)])
            lowest = np.array([-np.inf if self.calibration is None else 0.0])
            absent = Sketch.of(lowest, np.stack([hits, total - hits]), MIN_BUCKETS)
            curves.append(self.curves[at] if at >= 0 else absent)
            if self.calibration is not None:
                absent_bins = _calibration(lowest, np.array([total]), hits)
                bins.append(self.calibration[at] if at >= 0 else absent_bins)
        calibration = None if self.calibration is None else np.stack([*bins, self.calibration[-1]])
        return replace(self, labels=labels, curves=tuple(curves), calibration=calibration)


@dataclass(frozen=True)
class ClassificationTally:
    rows: int
    confusion: Confusion  # without predictions, it pairs each label with itself
    predicted: bool
    scores: Scores | None
    declared: tuple[Label, ...] = ()  # the classes of the model or of the `classes` param
    positive: Label | None = None  # if the problem was known to be binary before it was read

    def merge(self, other: "ClassificationTally", budget: int) -> "ClassificationTally":
        if self._layout() != other._layout():
            raise DataError(
                "The reports were made from different kinds of columns, or with a different "
                "positive class or eps, so they cannot be merged."
            )
        scores = None
        if self.scores is not None and other.scores is not None:
            labels = tuple(dict.fromkeys(self.scores.labels + other.scores.labels))
            left = self.scores.covering(labels, self.confusion.support())
            scores = left.merge(other.scores.covering(labels, other.confusion.support()), budget)
        return replace(
            self,
            rows=self.rows + other.rows,
            confusion=self.confusion.merge(other.confusion),
            scores=scores,
            declared=tuple(dict.fromkeys(self.declared + other.declared)),
        )

    def _layout(self) -> tuple[object, ...]:
        return self.predicted, self.positive, self.scores and (self.scores.eps,)

    def within(self, budget: int) -> "ClassificationTally":
        if self.scores is None:
            return self
        each = share(budget, len(self.scores.labels))
        curves = tuple(curve.within(each) for curve in self.scores.curves)
        return replace(self, scores=replace(self.scores, curves=curves))


def share(budget: int, sketches: int) -> int:
    return max(MIN_BUCKETS, budget // sketches)


def _calibration(probabilities: np.ndarray, weights: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """A bin includes its upper edge, as in scikit-learn."""
    bins = np.zeros(len(probabilities), np.uint8)
    for edge in np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1]:
        bins += probabilities > edge
    places = bins.astype(np.intp)
    sums = (weights, weights * probabilities, hits)
    return np.stack([np.bincount(places, values, CALIBRATION_BINS) for values in sums])
