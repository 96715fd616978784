"""The template of `fit`."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import pyarrow as pa
from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from sparkml_ext._core.errors import counted
from sparkml_ext._core.features.dataset import Dataset, Problem
from sparkml_ext._core.features.faults import LABEL, WEIGHT
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.predictor import Predictor
from sparkml_ext._core.runner import Blocks
from sparkml_ext._display.progress import log, progress
from sparkml_ext._ml.model import BaseModel
from sparkml_ext._ml.shared import ClassifierParams, PredictorParams
from sparkml_ext._ml.summary import Summary
from sparkml_ext._spark import columns
from sparkml_ext._spark.fields import Fields, select
from sparkml_ext._spark.jobs import runner_for
from sparkml_ext._training.grids import grouped

M = TypeVar("M", bound=BaseModel)

Trained = tuple[Dataset, Sequence[tuple[Predictor, dict[str, Any]]]]


class BaseEstimator(PredictorParams, Estimator[M], Generic[M]):
    _model_class: ClassVar[type[BaseModel]]
    _several_outputs: ClassVar[bool] = False  # whether a label may be an array

    @abstractmethod
    def _train(
        self, batches: Blocks[pa.RecordBatch], problem: Problem, grid: Sequence[Self]
    ) -> Trained:
        """What the survey found; and for each estimator its predictor and facts for the summary."""

    def _fit(self, dataset: DataFrame) -> M:
        return self._fit_grid(dataset, [self])[0]

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[Any]) -> Iterator[tuple[int, M]]:
        """The index and the model of each param map. Spark's tuners call this once for each fold.

        All are fitted at once, on rows that are read once.
        """
        return iter(list(enumerate(self._fit_grid(dataset, list(map(self.copy, paramMaps))))))

    def _fit_grid(self, dataset: DataFrame, grid: list[Self]) -> list[M]:
        name, available, models = type(self).__name__, columns.Columns(dataset), {}
        readings = [(estimator, *estimator._problem(available)) for estimator in grid]
        for alike in grouped(readings, lambda reading: reading[1]):
            start, (_, problem, fields) = time.perf_counter(), alike[0]
            estimators = [reading[0] for reading in alike]
            with progress(name) as listener, runner_for(dataset, name, listener) as runner:
                batches = runner.read(select(dataset, fields), reuse=True)
                found, fitted = self._train(batches, problem, estimators)
            if found.skipped_rows:
                log.warning("%s: skipped %s.", name, counted(found.skipped_rows, "invalid row"))
            for column in found.schema.columns:
                if column.kind == "category" and not column.levels:
                    log.warning(
                        "%s: no level of column '%s' recurs, so none is learned.", name, column.name
                    )
            seconds = round(time.perf_counter() - start, 3)
            counts = {
                "numInstances": found.rows,
                "skippedRows": found.skipped_rows,
                "seconds": seconds,
            }
            for estimator, (predictor, facts) in zip(estimators, fitted, strict=True):
                models[id(estimator)] = estimator._model(predictor, counts | facts, dataset)
        return [models[id(estimator)] for estimator in grid]

    def _model(
        self, predictor: Predictor, facts: dict[str, Any], training: DataFrame | None = None
    ) -> M:
        model: Any = self._model_class()
        model._resetUid(self.uid)  # as in MLlib, so that a param map for one suits the other
        self._copyValues(model)
        model._predictor, model._facts = predictor, facts
        if training is not None:
            model._summary = Summary(facts, model.copy(), training)
        return model

    def _features(self, available: columns.Columns) -> tuple[FeatureSchema, list[columns.Found]]:
        names, role = self._feature_names()
        features = [available.find(name, role) for name in names]
        if role == "featuresCol" and columns.kind_of(features[0].type) != "vector":
            raise TypeError(
                f"featuresCol '{names[0]}' should hold vectors or arrays of numbers, but its type "
                f"is {features[0].type.simpleString()}. Pass plain columns as featuresCols=[...]."
            )
        used = {found.name for found in features}
        listed = self._get("categoricalCols") or ()
        codes = {available.find(name, "categoricalCols").name for name in listed}
        if len(used) < len(features):
            raise ValueError(f"featuresCols names a column twice: {names}.")
        if strays := sorted(codes - used):
            raise ValueError(f"categoricalCols lists {strays}, which featuresCols does not.")
        described = (
            columns.describe_feature(found, found.name in codes, available) for found in features
        )
        return FeatureSchema(tuple(described)), features

    def _problem(self, available: columns.Columns) -> tuple[Problem, Fields]:
        """Check the params against the schema, and choose the fields to read."""
        schema, features = self._features(available)
        label = available.find(self._get("labelCol"), "labelCol")
        if label.name in {found.name for found in features}:
            raise ValueError(f"labelCol '{label.name}' is among the features. Leave it out there.")
        for column in schema.columns:
            if available.fold(label.name) in (available.fold(n) for _, n in column.slot_names):
                raise ValueError(
                    f"labelCol '{label.name}' is among the features of column '{column.name}'. "
                    "Leave it out of the VectorAssembler's inputCols."
                )
        fields, weight = columns.feature_fields(schema, features), self._get("weightCol") or None
        if weight:
            fields[WEIGHT] = columns.as_double(available.find(weight, "weightCol"))
        problem = Problem(schema, label.name, False, weight, self._skips_invalid)
        if self._several_outputs and columns.kind_of(label.type) == "vector":
            return replace(problem, array_label=True), fields | columns.vector_columns(label, LABEL)
        if not isinstance(self, ClassifierParams):
            return problem, fields | {LABEL: columns.as_double(label)}
        problem = replace(
            problem,
            classification=True,
            indexed_classes=columns.indexed_classes(label),
            label_indexer_labels=columns.get_indexer_labels(label.ml_attribute),
            positive_label=self._get("positiveLabel"),
            class_weight=self._get("classWeight"),
        )
        return problem, fields | {LABEL: columns.as_class(label)}
