"""A predictor's outputs beside the true labels, as the evaluators' tallies read them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparkml_ext._core.features.columns import vector_arrays
from sparkml_ext._core.features.faults import LABEL, WEIGHT
from sparkml_ext._core.features.labels import Classes, Label
from sparkml_ext._core.metrics.tasks import EPS, SCORE, ClassificationTask, RegressionTask, Task
from sparkml_ext._core.predictor import PREDICTION, PROBABILITY, RAW, Arrays, Predictor, chosen
from sparkml_ext._reports.classification import ClassificationReport
from sparkml_ext._reports.regression import RegressionReport
from sparkml_ext._reports.report import Report


@dataclass(frozen=True)
class Judge:
    classes: Classes | None
    has_probabilities: bool
    weighted: bool
    thresholds: Sequence[float] | None = None
    with_curves: bool = True  # or for a regression, with the quantiles of its errors

    @classmethod
    def of(cls, predictor: Predictor, weighted: bool, **options: Any) -> "Judge":
        return cls(predictor.classes, predictor.has_probabilities, weighted, **options)

    @property
    def report_class(self) -> type[Report]:
        return ClassificationReport if self.classes else RegressionReport

    @property
    def task(self) -> Task:
        keys, classes = [LABEL, PREDICTION, *[WEIGHT] * self.weighted], self.classes
        if classes is None:
            return RegressionTask({key: key for key in keys}, self.with_curves)
        names = {key: key for key in (*keys, *[SCORE] * self.with_curves)}
        positive: Label | None = (
            None if classes.positive is None else classes.values[classes.positive]
        )
        eps = EPS if self.has_probabilities else None
        return ClassificationTask(
            names, classes.values, tuple(classes.seen_values), positive, eps, True
        )

    def batch(self, outputs: Arrays, truth: Mapping[str, pa.Array]) -> pa.RecordBatch:
        """`truth` has the fields of the label and any others, such as the weight."""
        if self.classes is None:
            predictions = outputs[PREDICTION]
            fields = vector_arrays(PREDICTION, predictions.reshape(len(predictions), -1))
        else:
            positions = chosen(outputs, self.thresholds)
            fields = {PREDICTION: pa.array(self.classes.values).take(positions)}
            if self.with_curves:
                fields |= vector_arrays(SCORE, outputs.get(PROBABILITY, outputs[RAW]))
        return pa.RecordBatch.from_pydict({**truth, **fields})


def truth_of(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    names = (name for name in batch.schema.names if name.startswith((LABEL, WEIGHT)))
    return {name: batch.column(name) for name in names}
