"""The classification evaluator: its params, the columns that it reads, and its classes."""

from collections.abc import Sequence
from typing import ClassVar

from pyspark.sql.types import BooleanType, StructField

from sparkml_ext._core.features.faults import LABEL
from sparkml_ext._core.features.labels import Classes, Label, check_distinguishable, listed
from sparkml_ext._core.metrics.tasks import EPS, SCORE, ClassificationTask, Task
from sparkml_ext._core.predictor import PREDICTION, PROBABILITY, RAW
from sparkml_ext._ml import checks
from sparkml_ext._ml.checks import number, whole
from sparkml_ext._ml.evaluator import METRIC_LABEL, BaseEvaluator, Plan, metric_param
from sparkml_ext._ml.params import Setting, param
from sparkml_ext._reports.classification import ClassificationReport
from sparkml_ext._reports.classification_metrics import METRICS, PREDICTIONS, PROBABILITIES
from sparkml_ext._spark import columns, evaluation
from sparkml_ext._spark.columns import Columns, Found


class ClassificationBase(BaseEvaluator[ClassificationReport]):
    _report_class: ClassVar = ClassificationReport

    metricName: Setting[str] = metric_param("f1", METRICS)
    probabilityCol: Setting[str] = param(
        "probability",
        "A probability for each class, or that of the positive one; '' for none.",
        checks.text,
    )
    rawPredictionCol: Setting[str] = param(
        "rawPrediction",
        "A score for each class, or that of the positive one. Curves use it if there are no "
        "probabilities, or if it names another column than 'rawPrediction' and probabilityCol is "
        "not set.",
        checks.text,
    )
    classes: Setting[Sequence[Label] | None] = param(
        None,
        "The classes in the order of the scores. By default the column's metadata gives them, or "
        "else they are 0, 1, 2, ... as in MLlib.",
        checks.list_of(checks.label),
    )
    positiveLabel: Setting[Label | None] = param(
        None, "The positive one of two classes; by default the model's, or the later.", checks.label
    )
    metricLabel: Setting[Label | None] = param(
        None, f"{METRIC_LABEL}; by default the positive one.", checks.label
    )
    beta: Setting[float] = param(1.0, "The weight of recall in the F-measures.", number(above=0))
    eps: Setting[float] = param(
        EPS, "Log loss clips probabilities to eps and 1 - eps.", number(above=0, below=0.5)
    )
    topK: Setting[int] = param(2, "The k of topKAccuracy.", whole(1))
    liftFraction: Setting[float] = param(
        0.1,
        "The share of the rows, from the top score down, that lift is about.",
        number(0, 1, above=0),
    )
    numBins: Setting[int] = param(
        0, "Thins the curves to about this many points; 0 keeps all.", whole(0)
    )

    def _outputs(self, available: Columns, needs: str | None) -> dict[str, Found]:
        def offered(role: str) -> bool:
            return bool(self._get(role)) and (self.isSet(role) or self._get(role) in available)

        sources = ["probabilityCol", "rawPredictionCol"]
        # Raw scores have no common scale (logits, votes, counts), so only probabilities rank the
        # rows of every model correctly.
        is_custom_score = self._get("rawPredictionCol") not in (RAW, PROBABILITY)
        if is_custom_score and not self.isSet("probabilityCol"):
            sources.reverse()
        scores = (
            "probabilityCol" if needs == PROBABILITIES else next(filter(offered, sources), None)
        )
        roles = {}
        if needs == PREDICTIONS or (needs is None and (offered("predictionCol") or not scores)):
            roles[PREDICTION] = "predictionCol"
        if needs != PREDICTIONS and (scores or needs):
            roles[SCORE] = scores or "rawPredictionCol"
        found = {key: self._find(available, role) for key, role in roles.items()}
        # A score derived from a model's has lost its metadata. Every metric must see the same.
        if SCORE in found and not evaluation.classes_of(found[SCORE]) and offered("predictionCol"):
            score, metadata = found[SCORE], self._find(available, "predictionCol").field.metadata
            found[SCORE] = score._replace(field=StructField(score.name, score.type, True, metadata))
        return found

    def _is_sequence(self, found: dict[str, Found]) -> bool:
        if PREDICTION in found:
            return evaluation.depth(found[PREDICTION].type) > 0
        return super()._is_sequence(found) or evaluation.depth(found[SCORE].type) > 1

    def _task(self, found: dict[str, Found], names: dict[str, str], needs: str | None) -> Plan:
        label, score = found[LABEL], found.get(SCORE)
        model = evaluation.classes_of(score or found[PREDICTION])
        columns.check_label_indexing(model, label)
        order, declared, positive = self._classes(model)
        one_hot = evaluation.depth(label.type) > 0
        strings = isinstance(order[0], str) if one_hot and order else columns.is_string(label.type)
        is_scalar_score = score is not None and evaluation.depth(score.type) == 0
        if score and model and is_scalar_score:
            self._check_scalar_score(score, model)
        if positive is None and score and is_scalar_score:
            if strings:
                raise ValueError(f"'{score.name}' scores one class. Say which with positiveLabel.")
            positive = 1.0
        named = [*declared, *[positive] * (positive is not None)]
        if any(isinstance(value, str) != strings for value in named):
            raise label.refuse(f"classes such as {named[-1]!r}")

        fields = (
            evaluation.numbers(label, LABEL) if one_hot else {LABEL: evaluation.read_class(label)}
        )
        if PREDICTION in found:
            evaluation.check_alike(found[PREDICTION], strings)
            fields[PREDICTION] = evaluation.read_class(found[PREDICTION])
            flags = [key for key in (LABEL, PREDICTION) if found[key].type == BooleanType()]
            fields |= {key: columns.as_double(found[key]) for key in flags if len(flags) == 1}
        if score:
            fields |= evaluation.numbers(score, SCORE)
        eps = self._get("eps") if score and score.role == "probabilityCol" else None
        from_model = model is not None and not self._get("classes")
        return ClassificationTask(names, order, declared, positive, eps, from_model), fields

    def _check_scalar_score(self, score: Found, model: Classes) -> None:
        """Raise if `score` may be either `probability[1]` or the score of the positive class."""
        if model.positive in (None, 1) or self._get("positiveLabel") is not None:
            return
        assert model.positive is not None
        raise ValueError(
            f"{score.role} '{score.name}' holds the score of one class. Set positiveLabel to that "
            f"class: the model's positive class {model.values[model.positive]!r} is at index "
            f"{model.positive} of its probability vector, and index 1 is class {model.values[1]!r}."
        )

    def _classes(
        self, model: Classes | None
    ) -> tuple[tuple[Label, ...] | None, tuple[Label, ...], Label | None]:
        """The order of the scores, the classes to report on, and the positive one, where known."""
        declared, positive = tuple(self._get("classes") or ()), self._get("positiveLabel")
        if len(set(declared)) < len(declared):
            raise ValueError(f"classes lists a class twice: {listed(list(declared))}.")
        order = declared or None
        if model and not declared:
            order, declared = model.values, tuple(model.seen_values)
            if positive is None and model.positive is not None:
                positive = model.values[model.positive]
        return order, declared, declared[1] if positive is None and len(declared) == 2 else positive

    def _verify(self, report: ClassificationReport, task: Task) -> None:
        assert isinstance(task, ClassificationTask)
        check_distinguishable(f"The evaluation of {task.names[LABEL]}", report.classes)
        if task.positive is None or (task.admits_unknown and not self.isSet("positiveLabel")):
            return
        classes = set(report.classes) | {task.positive}
        stated = task.declared or self._get("positiveLabel") is not None
        if len(classes) > 2 or not (stated or classes <= {-1, 0, 1}):
            raise ValueError(
                f"The positive class is taken to be {task.positive!r}, one of two, but the classes "
                f"are {listed(report.classes)}. For two classes, set positiveLabel; for more, give "
                "a score for each class and no positiveLabel."
            )
