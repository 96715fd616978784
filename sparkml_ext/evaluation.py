"""Evaluators. Saved tuners name these classes, so they must stay in this module."""

from sparkml_ext._core.features.labels import Label
from sparkml_ext._ml.classification_evaluator import ClassificationBase
from sparkml_ext._ml.evaluators import MultilabelBase, RegressionBase
from sparkml_ext._ml.params import Setting, with_default
from sparkml_ext._reports.classification import ClassificationReport
from sparkml_ext._reports.multilabel import MultilabelReport
from sparkml_ext._reports.regression import RegressionReport
from sparkml_ext._reports.report import Report

__all__ = [
    "BinaryClassificationEvaluator",
    "ClassificationEvaluator",
    "ClassificationReport",
    "MulticlassClassificationEvaluator",
    "MultilabelClassificationEvaluator",
    "MultilabelReport",
    "RegressionEvaluator",
    "RegressionReport",
    "Report",
]


class ClassificationEvaluator(ClassificationBase):
    """Evaluates any classifier: `evaluate` gives one metric, and `report` all, from one pass."""


class BinaryClassificationEvaluator(ClassificationBase):
    """A ClassificationEvaluator whose default metric is, like MLlib's, the area under the ROC."""

    metricName: Setting[str] = with_default(ClassificationBase.metricName, "areaUnderROC")


class MulticlassClassificationEvaluator(ClassificationBase):
    """A ClassificationEvaluator whose metrics ...ByLabel are, like MLlib's, about class 0."""

    metricLabel: Setting[Label | None] = with_default(ClassificationBase.metricLabel, 0.0)


class RegressionEvaluator(RegressionBase):
    """Evaluates predicted numbers, or arrays of them with one place for each output."""


class MultilabelClassificationEvaluator(MultilabelBase):
    """Evaluates predicted sets of labels, given as arrays of numbers or strings."""
