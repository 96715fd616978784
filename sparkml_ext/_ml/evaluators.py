"""The regression and multi-label evaluators: their params, and the columns that they read."""

from typing import ClassVar

from sparkml_ext._core.features.faults import LABEL
from sparkml_ext._core.features.labels import Label
from sparkml_ext._core.metrics.tasks import MultilabelTask, RegressionTask
from sparkml_ext._core.predictor import PREDICTION
from sparkml_ext._ml import checks
from sparkml_ext._ml.checks import number
from sparkml_ext._ml.evaluator import METRIC_LABEL, BaseEvaluator, Plan, metric_param
from sparkml_ext._ml.params import Setting, param
from sparkml_ext._reports.multilabel import MultilabelReport
from sparkml_ext._reports.regression import QUANTILES, RegressionReport
from sparkml_ext._spark import evaluation
from sparkml_ext._spark.columns import Columns, Found


class RegressionBase(BaseEvaluator[RegressionReport]):
    _report_class: ClassVar = RegressionReport

    metricName: Setting[str] = metric_param("rmse", RegressionReport.METRICS)
    throughOrigin: Setting[bool] = param(
        False, "Whether r2 compares with predicting 0 instead of the mean.", checks.flag
    )
    quantile: Setting[float] = param(0.9, "The share in absoluteErrorQuantile.", number(0, 1))

    def _outputs(self, available: Columns, needs: str | None) -> dict[str, Found]:
        return {PREDICTION: self._find(available, "predictionCol")}

    def _task(self, found: dict[str, Found], names: dict[str, str], needs: str | None) -> Plan:
        fields = evaluation.numbers(found[LABEL], LABEL)
        fields |= evaluation.numbers(found[PREDICTION], PREDICTION)
        return RegressionTask(names, needs in (None, QUANTILES)), fields


class MultilabelBase(BaseEvaluator[MultilabelReport]):
    _report_class: ClassVar = MultilabelReport

    metricName: Setting[str] = metric_param("f1Measure", MultilabelReport.METRICS)
    metricLabel: Setting[Label] = param(0.0, f"{METRIC_LABEL}.", checks.label)

    def _outputs(self, available: Columns, needs: str | None) -> dict[str, Found]:
        return {PREDICTION: self._find(available, "predictionCol")}

    def _is_sequence(self, found: dict[str, Found]) -> bool:
        return evaluation.depth(found[LABEL].type) > 1

    def _task(self, found: dict[str, Found], names: dict[str, str], needs: str | None) -> Plan:
        fields = {key: evaluation.label_sets(found[key]) for key in (LABEL, PREDICTION)}
        evaluation.check_alike(found[PREDICTION], "string" in found[LABEL].type.simpleString())
        return MultilabelTask(names), fields
