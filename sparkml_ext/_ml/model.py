"""The template of a fitted model."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from pyspark.ml import Model
from pyspark.ml.linalg import DenseVector
from pyspark.sql import DataFrame

from sparkml_ext._core import storage
from sparkml_ext._core.features.labels import Classes, Label
from sparkml_ext._core.features.single import encode_row
from sparkml_ext._core.predictor import (
    CONTRIBUTIONS,
    PREDICTION,
    PROBABILITY,
    RAW,
    UNSEEN,
    Arrays,
    Asked,
    Predictor,
    Scoring,
)
from sparkml_ext._display import describing
from sparkml_ext._display.describing import OOB
from sparkml_ext._display.document import Document
from sparkml_ext._ml import importances
from sparkml_ext._ml.classification_evaluator import ClassificationBase
from sparkml_ext._ml.evaluators import RegressionBase
from sparkml_ext._ml.outputs import build_class_outputs, build_regression_outputs
from sparkml_ext._ml.shared import ClassifierParams, PredictorParams
from sparkml_ext._ml.summary import Summary
from sparkml_ext._ml.to_mllib import to_mllib
from sparkml_ext._reports.report import Report
from sparkml_ext._spark import columns, scoring
from sparkml_ext._spark.fields import Fields, temporary_name
from sparkml_ext._spark.scoring import DOUBLES, Output


class BaseModel(PredictorParams, Model):
    _fitted: ClassVar[bool] = True
    _predictor_class: ClassVar[type[Predictor]]
    _evaluator_class: ClassVar[Any] = RegressionBase
    _native_names: ClassVar[tuple[str, ...]] = ()  # the classes that `fromMLlib` takes

    def __init__(self) -> None:
        super().__init__()
        self._predictor: Any = None
        self._facts: dict[str, Any] = {}
        self._summary: Summary | None = None

    @property
    def numFeatures(self) -> int:
        return int(self._predictor.schema.width)

    @property
    def featureNames(self) -> list[str]:
        return list(self._predictor.feature_names())

    @property
    def hasSummary(self) -> bool:
        """Whether `summary` has metrics. That of a loaded model has only facts."""
        return self._summary is not None

    @property
    def summary(self) -> Summary:
        """Facts about the fit, and on request the metrics on its training rows."""
        return self._summary or Summary(self._facts)

    def predict(self, value: Any) -> Any:
        """The prediction for a vector, or for a Row, dict or list of the feature columns."""
        return float(self._predict_row(value, PREDICTION))

    def evaluate(self, dataset: DataFrame, by: str | Sequence[str] | None = None) -> Any:
        """A report of every metric on the dataset, or with `by`, a dict of reports by group."""
        available, weight = columns.Columns(dataset), self._get("weightCol")
        available.find(self._get("labelCol"), "labelCol")
        if weight and "." not in weight and weight not in available:
            raise ValueError(
                f"The model's weightCol '{weight}' is not among these columns. For unweighted "
                "metrics, call setWeightCol(None) first."
            )
        suffix = temporary_name()  # the dataset may hold outputs already
        outputs = [
            output._replace(name=f"{output.key}_{suffix}")
            for output in self._outputs()
            if output.key in (PREDICTION, RAW)
            or (output.key == PROBABILITY and self._predictor.has_probabilities)
        ]
        params = {name: self._get(name) for name in ("labelCol", "weightCol", "handleInvalid")}
        evaluator = self._evaluator_class(**params, **{f"{o.key}Col": o.name for o in outputs})
        flags = {
            column.name: Output(f"{UNSEEN}{position}", f"{UNSEEN}{position}_{suffix}", pa.bool_())
            for position, column in enumerate(self._predictor.schema.columns)
            if column.kind == "category"
        }
        evaluator._unseen_flags = [(name, flag.name) for name, flag in flags.items()]
        return evaluator.report(self._with_outputs(dataset, [*outputs, *flags.values()]), by)

    def permutationImportances(
        self, dataset: DataFrame, metricName: str | None = None
    ) -> dict[str, float]:
        """By feature, the most important first: how much worse a metric gets when it is scrambled.

        The metric is any of the evaluator's; by default `logLoss` (`areaUnderROC` for a model
        without probabilities) or `rmse`. One pass scores all the features.
        """
        return importances.by_permutation(self, dataset, metricName)

    def describe(self) -> Document:
        """The model's features, params and training. Print it, or show it in a notebook."""
        params = {s.name: value for s, value in self._paramMap.items() if s.name != "featuresCols"}
        return Document(repr(self), describing.sections(self._predictor, params, self._facts))

    def toOnnx(self) -> Any:
        """An `onnx.ModelProto` with an input for each feature column. Needs the extra [onnx]."""
        from sparkml_ext._export.onnx import to_onnx

        self._predictor.check((), self._asked())
        return to_onnx(self._predictor, self._asked().thresholds)

    def toMLlib(self) -> Any:
        """MLlib's own model with the same predictions, which Scala jobs can load once it is saved.

        For plain columns or string labels, it is a PipelineModel of MLlib's stages. A model that
        MLlib cannot express raises a ValueError with the reason.
        """
        return to_mllib(self)

    def _predict_row(self, value: Any, key: str) -> Any:
        features = encode_row(self._predictor.schema, value)
        return self._predictor.predict_all(features, key, self._asked())[0]

    def _asked(self) -> Asked:
        return Asked(*map(self._get_if_any, Asked._fields))

    def _outputs(self) -> list[Output]:
        is_array = getattr(self._predictor, "array_label", False)
        return [*build_regression_outputs(self, is_array), *self._explanations()]

    def _explanations(self) -> list[Output]:
        """The outputs that follow MLlib's."""
        if not self.hasParam("contributionsCol"):
            return []
        return [Output(CONTRIBUTIONS, self._get("contributionsCol"), DOUBLES)]

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self._with_outputs(dataset, [output for output in self._outputs() if output.name])

    def _with_outputs(self, dataset: DataFrame, outputs: list[Output]) -> DataFrame:
        available = columns.Columns(dataset)
        fields = self._feature_fields(available)
        self._predictor.check([output.key for output in outputs], self._asked())
        scoring.check_names(available, outputs)
        return self._scored(dataset, fields, outputs)

    def _feature_columns(self, fold: Callable[[str], str]) -> list[str]:
        """The columns to read, in the order of those that the model was trained on."""
        names, role = self._feature_names()
        trained_on = [column.name for column in self._predictor.schema.columns]
        if len(names) != len(trained_on):
            raise ValueError(
                f"The model was trained on the columns {trained_on}, but {role} is {names}."
            )
        return trained_on if sorted(map(fold, names)) == sorted(map(fold, trained_on)) else names

    def _feature_fields(self, available: columns.Columns) -> Fields:
        role = self._feature_names()[1]
        found = [available.find(name, role) for name in self._feature_columns(available.fold)]
        return columns.feature_fields(self._predictor.schema, found)

    def _scored(self, dataset: DataFrame, fields: Fields, outputs: list[Output]) -> DataFrame:
        predictor = scoring.shipped(dataset.sparkSession, self._predictor)
        score = Scoring(scoring.arrow_schema(outputs), self._asked())
        return scoring.with_outputs(dataset, fields, outputs, lambda rows: score(predictor(), rows))

    def _saved_state(self) -> tuple[dict[str, Any], Arrays]:
        facts, arrays = dict(self._facts), storage.to_arrays(self._predictor)
        if report := facts.pop(OOB, None):  # too long for the line of metadata
            arrays[OOB] = np.frombuffer(report.toJson().encode(), np.uint8)
        return facts, arrays

    def _restore_state(self, facts: dict[str, Any], arrays: Arrays) -> None:
        self._facts, self._predictor = facts, storage.from_arrays(self._predictor_class, arrays)
        if OOB in arrays:
            self._facts[OOB] = Report.fromJson(arrays[OOB].tobytes().decode())

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin._summary = self._summary
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_summary": None}

    def __repr__(self) -> str:
        sizes = (
            ", ".join(f"{name}={value}" for name, value in self._sizes().items())
            if self._predictor
            else ""
        )
        return f"{type(self).__name__}: uid={self.uid}, {sizes}"

    def _sizes(self) -> dict[str, Any]:
        return {"numFeatures": self.numFeatures}


class BaseClassificationModel(ClassifierParams, BaseModel):
    _evaluator_class: ClassVar[Any] = ClassificationBase

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of `probability`."""
        return list(self._classes.values)

    @property
    def numClasses(self) -> int:
        return len(self._classes.values)

    @property
    def _classes(self) -> Classes:
        classes: Classes = self._predictor.classes
        return classes

    def predict(self, value: Any) -> Label:
        """The class for a vector, or for a Row, dict or list of the feature columns."""
        return self._classes.values[self._predict_row(value, PREDICTION)]

    def predictRaw(self, value: Any) -> DenseVector:
        return DenseVector(self._predict_row(value, RAW))

    def predictProbability(self, value: Any) -> DenseVector:
        return DenseVector(self._predict_row(value, PROBABILITY))

    def _outputs(self) -> list[Output]:
        classes, has_probabilities = self._classes, self._predictor.has_probabilities
        label_type = pa.scalar(classes.values[0]).type
        outputs = build_class_outputs(self, label_type, has_probabilities, classes)
        return [*outputs, *self._explanations()]

    def _sizes(self) -> dict[str, Any]:
        return {"numClasses": self.numClasses} | super()._sizes()
