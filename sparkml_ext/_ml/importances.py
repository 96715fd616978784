"""A model's permutation importances on a DataFrame."""

from typing import TYPE_CHECKING, Any

from pyspark.sql import DataFrame

from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.features.faults import LABEL, WEIGHT
from sparkml_ext._core.features.labels import Label, check_distinguishable, listed
from sparkml_ext._core.predictor import check_explainable
from sparkml_ext._display.progress import progress
from sparkml_ext._reports.classification import ClassificationReport
from sparkml_ext._reports.classification_metrics import PREDICTIONS
from sparkml_ext._spark import columns, evaluation
from sparkml_ext._spark.fields import Fields, select
from sparkml_ext._spark.jobs import runner_for
from sparkml_ext._training.judging import Judge
from sparkml_ext._training.permutation import get_default_metric, scrambled_reports

if TYPE_CHECKING:
    from sparkml_ext._ml.model import BaseModel


def by_permutation(model: "BaseModel", dataset: DataFrame, metric: str | None) -> dict[str, float]:
    predictor = model._predictor.drop_history()
    name = f"{type(model).__name__}.permutationImportances"
    check_explainable(predictor.schema.width)
    predictor.check((), model._asked())
    evaluator = model._evaluator_class(metricName=metric or get_default_metric(predictor))
    chosen, sign = evaluator.getMetricName(), 1 if evaluator.isLargerBetter() else -1
    if chosen.endswith("ByLabel") and predictor.classes and predictor.classes.positive is None:
        raise ValueError(f"{chosen} is about one class of two. Use its macro or weighted form.")
    problem, fields = _labelled(model, columns.Columns(dataset))
    curves = evaluator._report_class.METRICS[chosen].needs not in ("", PREDICTIONS)
    judge = Judge.of(
        predictor, bool(problem.weight), thresholds=model._asked().thresholds, with_curves=curves
    )
    with progress(name) as listener, runner_for(dataset, name, listener) as runner:
        batches, seed = runner.read(select(dataset, fields), reuse=True), model._get("seed") % 2**64
        intact, scrambled = scrambled_reports(batches, problem, predictor, judge, seed)
    if predictor.classes and not _rows_of(intact, predictor.classes.seen_values):
        raise ValueError(
            f"labelCol '{problem.label}' holds none of the model's classes, "
            f"{listed(predictor.classes.seen_values)}."
        )
    if isinstance(intact, ClassificationReport):
        check_distinguishable(f"The evaluation of labelCol '{problem.label}'", intact.classes)
    losses = [sign * (intact.defined(chosen) - own.defined(chosen)) + 0.0 for own in scrambled]
    pairs = zip(predictor.schema.feature_names(), losses, strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def _rows_of(report: Any, classes: list[Label]) -> float:
    return float(report.confusionMatrix[[label in classes for label in report.classes]].sum())


def _labelled(model: "BaseModel", available: columns.Columns) -> tuple[Problem, Fields]:
    predictor, weight = model._predictor, model._get("weightCol") or None
    label = available.find(model._get("labelCol"), "labelCol")
    columns.check_label_indexing(predictor.classes, label)
    fields = model._feature_fields(available)
    example = predictor.classes and predictor.classes.values[0]
    if predictor.classes is None:
        fields |= evaluation.numbers(label, LABEL)
    elif isinstance(example, float):
        fields[LABEL] = columns.as_double(label)
    elif label.type.typeName() == ("string" if isinstance(example, str) else "boolean"):
        fields[LABEL] = label.column
    else:
        raise label.refuse(f"classes such as {example!r}")
    if weight:
        fields[WEIGHT] = columns.as_double(available.find(weight, "weightCol"))
    classify, finite = predictor.classes is not None, not predictor.orders_infinities
    problem = Problem(
        predictor.schema, label.name, classify, weight, model._skips_invalid, finite=finite
    )
    return problem, fields
