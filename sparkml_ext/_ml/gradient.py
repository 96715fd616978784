"""What the estimators that learn by gradients share."""

import dataclasses
from abc import abstractmethod
from typing import Any, Generic

from pyspark.sql.types import BooleanType

from sparkml_ext._core.features.compatibility import check_same_features
from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.features.faults import HELD_OUT
from sparkml_ext._ml import checks
from sparkml_ext._ml.checks import number, whole
from sparkml_ext._ml.estimator import BaseEstimator, M
from sparkml_ext._ml.model import BaseModel
from sparkml_ext._ml.params import Setting, param
from sparkml_ext._ml.shared import PredictorParams
from sparkml_ext._spark import columns
from sparkml_ext._spark.fields import Fields
from sparkml_ext._training.stream.knowledge import InitialModel, Method

UNKNOWN_INITIAL_ROW_COUNT = 10_000  # what an imported model counts as in a stream


def _fitted_model(value: Any) -> BaseModel:
    if not isinstance(value, BaseModel):
        raise TypeError
    return value


class GradientParams(PredictorParams):
    regParam: Setting[float] = param(0.0, "The strength of the penalty on the weights.", number(0))
    aggregationDepth: Setting[int | None] = param(
        None,
        "The depth of the tree in which partitions' results merge; None to suit their number.",
        whole(1),
    )
    validationIndicatorCol: Setting[str | None] = param(
        None,
        "A boolean column. Rows where it is true are not trained on: training stops when their "
        "loss no longer falls, and keeps the weights that were best for them.",
        checks.text,
    )
    patience: Setting[int] = param(
        3, "How many iterations without progress end training.", whole(1)
    )


class GradientEstimator(GradientParams, BaseEstimator[M], Generic[M]):
    initialModel: Setting[BaseModel | None] = param(
        None,
        "A fitted model of this estimator to go on from.",
        checks.Check("a fitted model", _fitted_model),
    )

    @abstractmethod
    def _stream_method(self) -> Method:
        """How it learns from a stream."""

    def _problem(self, available: columns.Columns) -> tuple[Problem, Fields]:
        problem, fields = super()._problem(available)
        indicator = self._get("validationIndicatorCol")
        if indicator:
            found = available.find(indicator, "validationIndicatorCol")
            if not isinstance(found.type, BooleanType):
                raise found.refuse("booleans")
            fields[HELD_OUT] = found.column.within("{0} <=> true")
        if initial := self._initial_predictor():
            ours, theirs = ([c.name for c in s.columns] for s in (problem.schema, initial.schema))
            if len(ours) > 1 and [*map(available.fold, ours)] != [*map(available.fold, theirs)]:
                raise ValueError(f"initialModel has the features {theirs}, but these are {ours}.")
            check_same_features(initial.schema, problem.schema)
            problem = dataclasses.replace(problem, initial_schema=initial.schema)
        return dataclasses.replace(problem, held_out=indicator or None, finite=True), fields

    def _get_initial_model(self) -> InitialModel | None:
        if (predictor := self._initial_predictor()) is None:
            return None
        summary = self._get("initialModel")._facts
        row_count = summary.get("numInstances", UNKNOWN_INITIAL_ROW_COUNT)
        return InitialModel(predictor, row_count + summary.get("initialInstances", 0))

    def _initial_predictor(self) -> Any:
        model = self._get("initialModel")
        if model is not None and not isinstance(model, self._model_class):
            raise TypeError(
                f"initialModel must be a {self._model_class.__name__}, not a "
                f"{type(model).__name__}."
            )
        return model and model._predictor
