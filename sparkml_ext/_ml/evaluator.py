"""The template of an evaluator."""

import dataclasses
import reprlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar, overload

from pyspark.ml.evaluation import Evaluator
from pyspark.sql import DataFrame

from sparkml_ext._core.features.faults import LABEL, WEIGHT
from sparkml_ext._core.metrics.tasks import GROUP, MASK, Task
from sparkml_ext._core.predictor import UNSEEN
from sparkml_ext._display.progress import log
from sparkml_ext._ml import checks
from sparkml_ext._ml.params import Setting, param
from sparkml_ext._ml.shared import LabelledParams
from sparkml_ext._reports.report import LARGER, NEITHER, Metric, Options, Report
from sparkml_ext._reports.suggestions import format_suggestion
from sparkml_ext._spark import columns, evaluation
from sparkml_ext._spark.columns import Columns, Found
from sparkml_ext._spark.fields import Fields

R = TypeVar("R", bound=Report)
Plan = tuple[Task, Fields]

METRIC_LABEL = "The class that the metrics named ...ByLabel are about"


_NAMES = checks.list_of(checks.text)._replace(expected="the name of a column, or a list of names")


class _MetricNameCheck(checks.Check):
    """Its error suggests one metric, since the full list has up to 70 names."""

    metric_names: Sequence[str]

    def apply(self, name: str, value: Any) -> Any:
        try:
            return super().apply(name, value)
        except ValueError:
            raise ValueError(
                f"{name} cannot be {value!r}.{format_suggestion(value, self.metric_names)} "
                f'The evaluator\'s explainParam("{name}") lists the choices.'
            ) from None


def metric_param(default: str, metrics: Mapping[str, Metric]) -> Any:
    names = [name for name, metric in metrics.items() if metric.better != NEITHER]
    check = _MetricNameCheck(*checks.one_of(*names))
    check.metric_names = names
    return param(default, "The metric that `evaluate` returns.", check)


class BaseEvaluator(LabelledParams, Evaluator, Generic[R]):
    _report_class: ClassVar[type[Report]]
    # Set by `model.evaluate`: (category column, the column that flags its unseen levels).
    _unseen_flags: Sequence[tuple[str, str]] = ()

    predictionCol: Setting[str] = param("prediction", "The predictions.", checks.text)
    maskCol: Setting[str | None] = param(
        None,
        "Where this is 0 or false, a row does not count. If it holds arrays, labels and "
        "predictions are sequences, and each of their steps that is not masked counts as a row.",
        checks.text,
    )

    @abstractmethod
    def _outputs(self, available: Columns, needs: str | None) -> dict[str, Found]:
        """The model's columns to read: those that a metric `needs`, or with None, all."""

    @abstractmethod
    def _task(self, found: dict[str, Found], names: dict[str, str], needs: str | None) -> Plan:
        """How to tally the label and the outputs, and their fields."""

    def _is_sequence(self, found: dict[str, Found]) -> bool:
        return MASK in found and evaluation.depth(found[MASK].type) > 0

    def _verify(self, report: R, task: Task) -> None:
        """Raise what could be seen only in all rows together."""

    def isLargerBetter(self) -> bool:
        return self._report_class.METRICS[self._get("metricName")].better == LARGER

    def _evaluate(self, dataset: DataFrame) -> float:
        name = self._get("metricName")
        return self._reports(dataset, [], self._report_class.METRICS[name].needs)[()].defined(name)

    @overload
    def report(self, dataset: DataFrame) -> R: ...
    @overload
    def report(self, dataset: DataFrame, by: str | Sequence[str]) -> dict[Any, R]: ...

    def report(self, dataset: DataFrame, by: str | Sequence[str] | None = None) -> R | dict[Any, R]:
        """Every metric, from one pass over the rows.

        With `by`, a dict from each value of that column to its report; for a list of columns the
        keys are tuples.
        """
        if isinstance(by, str):
            return {key: report for (key,), report in self._reports(dataset, [by], None).items()}
        reports = self._reports(dataset, [] if by is None else _NAMES.apply("by", by), None)
        return reports[()] if by is None else reports

    def _reports(
        self, frame: DataFrame, by: list[str], needs: str | None
    ) -> dict[tuple[Any, ...], R]:
        available = Columns(frame)
        found = {LABEL: self._find(available, "labelCol"), **self._outputs(available, needs)}
        found |= {
            key: self._find(available, f"{key}Col")
            for key in (MASK, WEIGHT)
            if self._get(f"{key}Col")
        }
        steps = []
        if self._is_sequence(found):
            steps = [
                key
                for key in found
                if key not in (MASK, WEIGHT) or evaluation.depth(found[key].type)
            ]
        names = {
            key: own.name if key == WEIGHT else f"{own.role} '{own.name}'"
            for key, own in found.items()
        }
        found |= {f"{GROUP}{at}": available.find(name, "by") for at, name in enumerate(by)}
        unseen_names = {}
        for index, (name, flag) in enumerate(self._unseen_flags):
            field = f"{UNSEEN}{index}"
            found[field], unseen_names[field] = available.find(flag, UNSEEN), name
        frame, found = evaluation.unrolled(frame, found, steps)

        task, fields = self._task(found, names, needs)
        fields |= {key: columns.as_double(found[key]) for key in (MASK, WEIGHT) if key in found}
        fields |= {field: found[field].column for field in unseen_names}
        groups = evaluation.tally(
            frame, fields | evaluation.group_fields(found), task, type(self).__name__
        )
        shaping = (field.name for field in dataclasses.fields(Options))
        options = Options(
            **{name: self._get(name) for name in shaping if self.hasParam(name)},
            classNames=evaluation.class_names(found[LABEL]),
        )
        reports: dict[tuple[Any, ...], Any] = {}
        for key, tally in groups.conclude(self._skips_invalid).items():
            unseen = {
                name: groups.unseen_counts[key][field] for field, name in unseen_names.items()
            }
            reports[key] = self._report_class(tally, options, groups.skipped[key], unseen)
            self._verify(reports[key], task)
        decode_key = partial(evaluation.decode_group_key, found)
        if lost := {
            decode_key(key): rows
            for key, rows in groups.skipped.items()
            if key not in reports and rows
        }:
            log.warning(
                "No report for the groups whose rows were all skipped: %s", reprlib.repr(lost)
            )
        return {decode_key(key): report for key, report in reports.items()}

    def _find(self, available: Columns, role: str) -> Found:
        return available.find(self._get(role), role)
