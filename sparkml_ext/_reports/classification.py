"""The report on a classification."""

from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from sparkml_ext._core.features.labels import Label
from sparkml_ext._core.metrics.classification import CALIBRATION_BINS
from sparkml_ext._display import plots
from sparkml_ext._display.document import Table, name_of
from sparkml_ext._reports.classification_metrics import (
    METRICS,
    PREDICTIONS,
    PROBABILITIES,
    SCORES,
    Results,
)
from sparkml_ext._reports.curves import Curve
from sparkml_ext._reports.outcomes import RATES
from sparkml_ext._reports.report import SMALLER, Report, tidy

_CLASSES_IN_TABLE, _CLASSES_IN_MATRIX, _CLASSES_IN_PLOT, _CURVES_IN_PLOT = 30, 12, 30, 8
_SHOWN_RATES = ("precision", "recall", "f1")


class Threshold(NamedTuple):
    """Call a row positive if its score exceeds `threshold`, and the metric is `value`.

    No evaluated score equals `threshold`, so the rule for ties does not matter.
    """

    threshold: float
    value: float


class ClassificationReport(Report):
    """A method with a `label` treats that class, by default the positive one, against the rest."""

    METRICS: ClassVar = METRICS
    _TITLE: ClassVar = "Classification"

    @cached_property
    def _subject(self) -> Results:
        return Results(self._tally, self._options)

    def _has(self, needed: str) -> bool:
        scores = self._tally.scores
        given = {
            PREDICTIONS: self._tally.predicted,
            SCORES: scores,
            PROBABILITIES: scores and scores.eps,
        }
        return bool(given[needed])

    @property
    def classes(self) -> list[Label]:
        """The model's classes, then any others that the rows hold."""
        return list(self._subject.classes)

    @property
    def positiveLabel(self) -> Label | None:
        """None unless the problem is binary."""
        return self._subject.positive

    @property
    def confusionMatrix(self) -> np.ndarray:
        """Rows are true classes and columns predicted ones, in the order of `classes`."""
        if not self._tally.predicted:
            raise ValueError("This needs predictions, which the evaluator was not given.")
        return self._subject.matrix.toarray()

    @property
    def byClass(self) -> pd.DataFrame:
        """The counts, rates and areas of each class."""
        results = self._subject
        table = results.outcomes.table(self._options.beta, pd.Index(self.classes, name="class"))
        table = table if self._tally.predicted else table[["support"]].copy()
        if self._has(SCORES):
            curves = zip(results.scores.labels, results.curves, strict=True)
            areas = {
                k: (c.area_under_roc(), c.average_precision()) for k, c in curves if c.is_defined
            }
            rows = [areas.get(label, (np.nan, np.nan)) for label in self.classes]
            table[["areaUnderROC", "averagePrecision"]] = rows
        return table

    def rocCurve(self, label: Label | None = None) -> pd.DataFrame:
        curve = self._subject.curve(label)
        rates = {"falsePositiveRate": curve.false_positive_rate, "truePositiveRate": curve.recall}
        return pd.DataFrame({"threshold": curve.thresholds, **rates})

    def prCurve(self, label: Label | None = None) -> pd.DataFrame:
        curve = self._subject.curve(label)
        rates = {"recall": curve.recall, "precision": curve.precision}
        return pd.DataFrame({"threshold": curve.thresholds, **rates})

    def liftCurve(self, label: Label | None = None) -> pd.DataFrame:
        """For each top `fraction` of the rows, the share of the class in it, and its lift."""
        curve = self._subject.curve(label)
        fraction, gain = curve.share_called[1:], curve.recall[1:]
        columns = {"fraction": fraction, "gain": gain, "lift": gain / fraction}
        return pd.DataFrame({"threshold": curve.thresholds[1:], **columns})

    def byThreshold(self, label: Label | None = None) -> pd.DataFrame:
        """The counts and rates if rows with a score of at least each threshold are positive."""
        curve = self._subject.curve(label)
        return curve.outcomes().table(
            self._options.beta, pd.Index(curve.thresholds, name="threshold")
        )

    def calibrationCurve(self, label: Label | None = None) -> pd.DataFrame:
        """Ten bins of probability, less the empty ones. With many classes and no `label`, it is
        about each row's likeliest class.
        """
        weight, expected, actual = self._subject.calibration(label)
        used = np.flatnonzero(weight)
        return pd.DataFrame(
            {
                "upTo": (used + 1) / CALIBRATION_BINS,
                "weight": weight[used],
                "meanProbability": expected[used] / weight[used],
                "observedShare": actual[used] / weight[used],
            }
        )

    def topAccuracy(self, k: int) -> float:
        """The share of the rows whose class is among the k with the highest scores."""
        return self._subject.top_accuracy(k)

    def bestThreshold(self, metric: str = "f1", label: Label | None = None) -> Threshold:
        """The threshold with the best value of a rate in `byThreshold`."""
        if metric not in RATES:
            raise ValueError(f"metric must be one of {list(RATES)}, but got {metric!r}.")
        curve, rate = self._subject.curve(label), RATES[metric]
        values = rate.compute(curve.outcomes(), self._options.beta)
        return self._select_threshold(curve, values, rate.better)

    def cheapestThreshold(
        self, falsePositiveCost: float, falseNegativeCost: float, label: Label | None = None
    ) -> Threshold:
        """The threshold with the lowest cost of mistakes, and that cost for each row."""
        if not (falsePositiveCost >= 0 and falseNegativeCost >= 0):
            raise ValueError("The costs must be numbers of at least 0.")
        curve = self._subject.curve(label)
        outcomes = curve.outcomes()
        costs = falsePositiveCost * outcomes.fp + falseNegativeCost * outcomes.fn
        return self._select_threshold(curve, costs / self._subject.total, SMALLER)

    def _select_threshold(self, curve: Curve, values: np.ndarray, direction: int) -> Threshold:
        """`values` has the metric at each point of `curve`; `direction` is LARGER or SMALLER."""
        indices, cutoffs = curve.find_cutoffs(self._has(PROBABILITIES))
        best = np.argmax(values[indices] * direction)
        return Threshold(float(cutoffs[best]), float(values[indices[best]]))

    def _name(self, label: Label) -> str:
        names = self._options.classNames
        return names[int(label)] if label in range(len(names)) else name_of(label)

    def _largest(self, count: int) -> np.ndarray:
        return np.sort(np.argsort(-self._subject.true, kind="stable")[:count])

    def _tables(self) -> list[Table]:
        positive = self.positiveLabel
        overall = [
            "accuracy",
            "balancedAccuracy",
            "f1",
            "macroF1",
            "matthewsCorrelation",
            "cohenKappa",
        ]
        scores = [
            "areaUnderROC",
            "areaUnderPR",
            "averagePrecision",
            "logLoss",
            "brierScore",
            "calibrationError",
        ]
        scores += ["topKAccuracy"] if positive is None else ["kolmogorovSmirnov", "lift"]
        about = (
            "each class against the rest"
            if positive is None
            else f"positive class {self._name(positive)}"
        )
        bound = self._has(SCORES) and self["areaUnderROCErrorBound"]
        note = f"areaUnderROC is within {bound:.1g} of exact." if bound > 0 else ""
        tables = [
            self._metric_table("Predictions", overall),
            self._metric_table(f"Scores ({about})", scores, note),
        ]
        return (
            [*tables, self._class_table(), self._confusion_table()]
            if self._tally.predicted
            else tables
        )

    def _class_table(self) -> Table:
        outcomes, shown = self._subject.outcomes, self._largest(_CLASSES_IN_TABLE)
        rates = [RATES[name].compute(outcomes, 1.0) for name in _SHOWN_RATES]
        classes = self.classes
        rows = [
            (self._name(classes[at]), *(r[at] for r in rates), tidy(outcomes.support[at]))
            for at in shown
        ]
        hidden = len(classes) - len(shown)
        note = f"and {hidden:,} smaller classes: see byClass" if hidden else ""
        return Table("By class", ("", *_SHOWN_RATES, "support"), rows, note)

    def _confusion_table(self) -> Table:
        names = list(map(self._name, self.classes))
        if len(names) <= _CLASSES_IN_MATRIX:
            rows = [
                (n, *map(tidy, row)) for n, row in zip(names, self.confusionMatrix, strict=True)
            ]
            return Table("Confusion (rows are true, columns predicted)", ("", *names), rows)
        cells = self._subject.matrix.tocoo()
        wrong = np.flatnonzero(cells.row != cells.col)
        worst = wrong[np.argsort(-cells.data[wrong], kind="stable")[:_CLASSES_IN_MATRIX]]
        rows = [(names[cells.row[at]], names[cells.col[at]], tidy(cells.data[at])) for at in worst]
        return Table("Commonest mistakes", ("true", "predicted", "weight"), rows)

    def plot(self) -> Any:
        """The confusion matrix, the ROC and precision-recall curves, and the calibration."""
        results, classes, panels = self._subject, self.classes, []
        if self._tally.predicted:
            shown = self._largest(_CLASSES_IN_PLOT)
            names = [self._name(classes[at]) for at in shown]
            matrix = results.matrix[shown][:, shown].toarray()
            panels.append(plots.confusion(matrix, results.true[shown], names, len(classes)))
        if self._has(SCORES):
            panels += self._curve_panels()
        if self._has(PROBABILITIES):
            bins = self.calibrationCurve()
            name = "likeliest class" if results.positive is None else self._name(results.positive)
            line = {name: (bins.meanProbability.to_numpy(), bins.observedShare.to_numpy())}
            panels.append(
                plots.unit_square("Calibration", "predicted probability", "observed share", line)
            )
        return plots.figure(panels)

    def _curve_panels(self) -> list[plots.Panel]:
        results = self._subject
        every = zip(results.scores.labels, results.curves, strict=True)
        curves = [
            (self._name(k), c) for k, c in every if c.is_defined and results.positive in (None, k)
        ]
        some = f", the worst {_CURVES_IN_PLOT} of {len(curves):,}" * (len(curves) > _CURVES_IN_PLOT)
        curves = sorted(curves, key=lambda pair: pair[1].area_under_roc())[:_CURVES_IN_PLOT]
        roc = {
            f"{k} ({c.area_under_roc():.3f})": (c.false_positive_rate, c.recall) for k, c in curves
        }
        pr = {f"{k} ({c.area_under_pr():.3f})": (c.recall, c.precision) for k, c in curves}
        return [
            plots.unit_square(
                f"ROC (area){some}", "false positive rate", "true positive rate", roc
            ),
            plots.unit_square(
                "Precision and recall (area)", "recall", "precision", pr, diagonal=False
            ),
        ]
