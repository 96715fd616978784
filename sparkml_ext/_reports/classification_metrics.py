"""The metrics of a classification, by name. docs/evaluation.md defines them."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from sparkml_ext._core.features.labels import Label, listed
from sparkml_ext._core.metrics.classification import ClassificationTally, Scores
from sparkml_ext._reports.curves import Curve
from sparkml_ext._reports.outcomes import RATES, Outcomes
from sparkml_ext._reports.report import (
    LARGER,
    NEITHER,
    SMALLER,
    Metric,
    Options,
    UndefinedError,
    metric_name,
    ratio,
)

PREDICTIONS, SCORES, PROBABILITIES = "predictions", "probabilities or raw scores", "probabilities"
_ONE_CLASS = "the labels or the predictions are all of one class"


class Results:
    """A tally, arranged by class."""

    def __init__(self, tally: ClassificationTally, options: Options) -> None:
        self.tally, self.options = tally, options
        curves = self.scores.labels if tally.scores else ()
        given_a_chance = {label for at, label in enumerate(curves) if self._was_possible(at)}
        met = {*tally.confusion.labels, *given_a_chance}
        self.classes = (*tally.declared, *sorted(met - {*tally.declared}))
        self.matrix = tally.confusion.matrix(self.classes)
        self.true, self.said = (np.asarray(self.matrix.sum(axis)).ravel() for axis in (1, 0))
        self.total = float(self.true.sum())
        self.outcomes = Outcomes.of(self.matrix.diagonal(), self.true, self.said, self.total)
        self.positive = tally.positive
        if self.positive is None and len(self.classes) == 2:
            self.positive = self.classes[1]

    def _was_possible(self, curve: int) -> bool:
        """MLlib gives a place, with next to no probability, to each index below the largest."""
        calibration = self.scores.calibration
        return (
            calibration is not None
            and calibration[curve, 1].sum() > 0.01 * calibration[curve, 0].sum()
        )

    @property
    def scores(self) -> Scores:
        if self.tally.scores is None:
            raise ValueError(f"This needs {SCORES}, which the evaluator was not given.")
        return self.tally.scores

    def chosen(self, label: Label | None = None) -> Label:
        """The class that a metric of one class is about."""
        for choice in (label, self.options.metricLabel, self.positive):
            if choice is not None:
                return choice
        raise UndefinedError("there is no positive class, and no metricLabel is set")

    def place(self, label: Label | None, among: tuple[Label, ...]) -> int:
        label = self.chosen(label)
        if label not in among:
            raise UndefinedError(f"class {label!r} is not among {listed(list(among))}")
        return among.index(label)

    @cached_property
    def curves(self) -> list[Curve]:
        return [Curve(sketch, self.options.numBins) for sketch in self.scores.curves]

    def curve(self, label: Label | None = None) -> Curve:
        return self.curves[self.place(label, self.scores.labels)].defined()

    def rate(self, name: str, mean: str) -> float:
        """Means cover the classes that occur as labels or as predictions."""
        outcomes = self.outcomes.take(np.flatnonzero(self.true + self.said))
        if mean == "ByLabel":
            outcomes = self.outcomes.take([self.place(None, self.classes)])
        elif mean == "micro":
            outcomes = outcomes.pooled()
        values = RATES[name].compute(outcomes, self.options.beta)
        if np.isnan(values).any():
            raise UndefinedError("the labels are all of one class")
        return float(np.average(values, weights=outcomes.support if mean == "weighted" else None))

    def over_curves(self, measure: Callable[[Curve], float], mean: str = "macro") -> float:
        """Of the positive class if there is one, else the mean of each class against the rest."""
        if mean == "ByLabel":
            return measure(self.curve())
        if self.positive is not None:
            return measure(self.curve(self.positive))
        curves = [curve for curve in self.curves if curve.is_defined] or [self.curves[0].defined()]
        weights = [curve.tp[-1] for curve in curves] if mean == "weighted" else None
        return float(np.average(list(map(measure, curves)), weights=weights))

    def calibration(self, label: Label | None = None) -> np.ndarray:
        """Of the class given or the positive one, or else of each row's likeliest class."""
        if self.scores.calibration is None:
            raise ValueError("Calibration needs probabilities, but the scores are raw.")
        label = self.positive if label is None else label
        return self.scores.calibration[
            -1 if label is None else self.place(label, self.scores.labels)
        ]

    def accuracy(self) -> float:
        return float(self.outcomes.tp.sum()) / self.total

    def balanced_accuracy(self) -> float:
        return float(np.mean(self.outcomes.tp[self.true > 0] / self.true[self.true > 0]))

    def _agreement_by_chance(self, left: np.ndarray, right: np.ndarray) -> float:
        return float((left / left.sum()) @ (right / right.sum()))

    def matthews(self) -> float:
        spreads = [1 - self._agreement_by_chance(own, own) for own in (self.true, self.said)]
        beyond_chance = self.accuracy() - self._agreement_by_chance(self.true, self.said)
        return float(ratio(beyond_chance, np.sqrt(spreads[0] * spreads[1]), _ONE_CLASS))

    def kappa(self) -> float:
        chance = self._agreement_by_chance(self.true, self.said)
        return float(ratio(self.accuracy() - chance, 1 - chance, _ONE_CLASS))

    def top_accuracy(self, k: int) -> float:
        return float(self.scores.ranks[:k].sum()) / self.total

    def brier_score(self) -> float:
        """Two classes mirror each other, and by custom only one counts."""
        return self.scores.squared_error / self.total / (1 if self.positive is None else 2)

    def calibration_error(self) -> float:
        _, expected, actual = self.calibration()
        return float(np.abs(expected - actual).sum()) / self.total


_CURVE_MEASURES = {
    "areaUnderROC": Curve.area_under_roc,
    "areaUnderPR": Curve.area_under_pr,
    "averagePrecision": Curve.average_precision,
    "kolmogorovSmirnov": Curve.kolmogorov_smirnov,
}


def _over_curves(
    measure: Callable[[Curve], float], mean: str = "macro", better: int = LARGER
) -> Metric:
    return Metric(partial(Results.over_curves, measure=measure, mean=mean), better, SCORES)


METRICS = {
    "accuracy": Metric(Results.accuracy, LARGER, PREDICTIONS),
    "balancedAccuracy": Metric(Results.balanced_accuracy, LARGER, PREDICTIONS),
    "f1": Metric(lambda r: r.rate("f1", "weighted"), LARGER, PREDICTIONS),
    "matthewsCorrelation": Metric(Results.matthews, LARGER, PREDICTIONS),
    "cohenKappa": Metric(Results.kappa, LARGER, PREDICTIONS),
    "hammingLoss": Metric(lambda r: 1 - r.accuracy(), SMALLER, PREDICTIONS),
    **{
        metric_name(name, mean): Metric(
            partial(Results.rate, name=name, mean=mean), rate.better, PREDICTIONS
        )
        for name, rate in RATES.items()
        for mean in ("macro", "micro", "weighted", "ByLabel")
        if name != "accuracy"
    },
    **{name: _over_curves(measure) for name, measure in _CURVE_MEASURES.items()},
    **{
        metric_name(name, mean): _over_curves(measure, mean)
        for name, measure in _CURVE_MEASURES.items()
        for mean in ("weighted", "ByLabel")
    },
    "lift": Metric(
        lambda r: r.over_curves(lambda c: c.lift(r.options.liftFraction)), LARGER, SCORES
    ),
    "topKAccuracy": Metric(lambda r: r.top_accuracy(r.options.topK), LARGER, SCORES),
    "areaUnderROCErrorBound": _over_curves(Curve.roc_error_bound, better=NEITHER),
    "areaUnderPRErrorBound": _over_curves(Curve.pr_error_bound, better=NEITHER),
    "logLoss": Metric(lambda r: r.scores.log_loss / r.total, SMALLER, PROBABILITIES),
    "brierScore": Metric(Results.brier_score, SMALLER, PROBABILITIES),
    "calibrationError": Metric(Results.calibration_error, SMALLER, PROBABILITIES),
}
