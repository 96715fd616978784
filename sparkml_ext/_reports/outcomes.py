"""Rates that follow from true and false positives and negatives, for many classes at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from sparkml_ext._reports.report import LARGER, SMALLER


class Outcomes(NamedTuple):
    """Weights, with one place for each class or threshold."""

    tp: np.ndarray
    fp: np.ndarray
    tn: np.ndarray
    fn: np.ndarray

    @classmethod
    def of(
        cls, hits: np.ndarray, true: np.ndarray | float, said: np.ndarray, total: float
    ) -> "Outcomes":
        fp, fn = np.maximum(said - hits, 0), np.maximum(true - hits, 0)
        tn = total - hits - fp - fn
        return cls(hits, fp, np.where(tn > 1e-12 * total, tn, 0.0), fn)

    @property
    def support(self) -> np.ndarray:
        return self.tp + self.fn

    def take(self, index: np.ndarray | list[int]) -> "Outcomes":
        return Outcomes(*(counts[index] for counts in self))

    def pooled(self) -> "Outcomes":
        return Outcomes(*(counts.sum(keepdims=True) for counts in self))

    def table(self, beta: float, index: pd.Index) -> pd.DataFrame:
        counts = ("truePositives", "falsePositives", "trueNegatives", "falseNegatives")
        columns = {name: rate.compute(self, beta) for name, rate in RATES.items()}
        return pd.DataFrame(
            {"support": self.support, **dict(zip(counts, self, strict=True)), **columns}, index
        )


class Rate(NamedTuple):
    compute: Callable[[Outcomes, float], np.ndarray]  # the float is beta
    better: int = LARGER


def _share(part: np.ndarray, whole: np.ndarray, otherwise: float = 0.0) -> np.ndarray:
    """As in MLlib and scikit-learn, a precision or recall of 0 / 0 is 0."""
    return np.divide(part, whole, out=np.full(len(part), otherwise), where=whole > 0)


def _f_measure(o: Outcomes, beta: float) -> np.ndarray:
    return _share((1 + beta**2) * o.tp, (1 + beta**2) * o.tp + beta**2 * o.fn + o.fp)


def _false_positive_rate(o: Outcomes, _: float) -> np.ndarray:
    return _share(o.fp, o.fp + o.tn, np.nan)


def _matthews(o: Outcomes, _: float) -> np.ndarray:
    spread = np.sqrt((o.tp + o.fp) * o.support) * np.sqrt((o.tn + o.fp) * (o.tn + o.fn))
    return _share(o.tp * o.tn - o.fp * o.fn, spread)


RATES = {
    "precision": Rate(lambda o, _: _share(o.tp, o.tp + o.fp)),
    "recall": Rate(lambda o, _: _share(o.tp, o.support)),
    "f1": Rate(lambda o, _: _f_measure(o, 1.0)),
    "fMeasure": Rate(_f_measure),
    "gMeasure": Rate(lambda o, _: _share(o.tp, np.sqrt((o.tp + o.fp) * o.support))),
    "truePositiveRate": Rate(lambda o, _: _share(o.tp, o.support)),
    "falsePositiveRate": Rate(_false_positive_rate, SMALLER),
    "falseNegativeRate": Rate(lambda o, _: _share(o.fn, o.support), SMALLER),
    "falseAlarmRate": Rate(
        lambda o, b: (_false_positive_rate(o, b) + _share(o.fn, o.support)) / 2, SMALLER
    ),
    "matthewsCorrelation": Rate(_matthews),
    "accuracy": Rate(lambda o, _: _share(o.tp + o.tn, o.tp + o.fp + o.tn + o.fn)),
}
