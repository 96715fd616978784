"""Linear models: params, estimator and model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, Matrix
from pyspark.sql import DataFrame

from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.linear.recipe import LinearSettings
from sparkml_ext._core.runner import Blocks
from sparkml_ext._display.progress import log
from sparkml_ext._ml import checks, from_mllib
from sparkml_ext._ml.checks import flag, number, whole
from sparkml_ext._ml.estimator import M, Trained
from sparkml_ext._ml.gradient import GradientEstimator, GradientParams
from sparkml_ext._ml.model import BaseClassificationModel, BaseModel
from sparkml_ext._ml.params import Setting, param
from sparkml_ext._ml.shared import ExplainedClassifierParams, ExplainedParams
from sparkml_ext._ml.weight_layout import build_coefficient_matrix
from sparkml_ext._spark import expressions
from sparkml_ext._spark.columns import Columns
from sparkml_ext._spark.fields import Fields
from sparkml_ext._spark.scoring import Output
from sparkml_ext._training.linear.fit import fit_linear_models
from sparkml_ext._training.reading import survey_statistics
from sparkml_ext._training.stream.knowledge import Method
from sparkml_ext._training.stream.linear import LinearMethod

_NEEDED_LOSSES = {"epsilon": "huber", "quantile": "quantile", "thresholds": "logistic"}


class LinearParams(GradientParams, ExplainedParams):
    regParam: Setting[float | None] = param(  # type: ignore[assignment]
        None,
        "The strength of the penalty on the weights. None shrinks only the indicators of "
        "categories, by as much as their noise calls for; 0 shrinks nothing.",
        number(0),
    )
    maxIter: Setting[int] = param(
        100, "The most iterations: the epoch of SGD, and each step after it.", whole(0)
    )
    tol: Setting[float] = param(
        1e-4,
        "Training ends when the objective is within about this share of its minimum.",
        number(0),
    )
    stepSize: Setting[float] = param(
        0.1, "The size of SGD's first steps, on scaled features.", number(above=0)
    )
    batchSize: Setting[int] = param(64, "The rows in each step of SGD.", whole(1, 2**31))
    elasticNetParam: Setting[float] = param(
        0.0, "The share of the penalty that is L1; the rest is L2.", number(0, 1)
    )
    fitIntercept: Setting[bool] = param(
        True, "Whether there is an intercept. It is never penalised.", flag
    )
    standardization: Setting[bool] = param(
        True, "Whether the penalty applies to each coefficient times its feature's deviation.", flag
    )


class LinearClassifierParams(LinearParams, ExplainedClassifierParams):
    loss: Setting[str] = param(
        "logistic",
        "'hinge' gives a support vector machine, which has no probabilities.",
        checks.one_of("logistic", "hinge"),
    )


class LinearRegressorParams(LinearParams):
    loss: Setting[str] = param(
        "squaredError",
        "What is minimised.",
        checks.one_of("squaredError", "huber", "quantile", "poisson"),
    )
    epsilon: Setting[float] = param(
        1.35,
        "For 'huber': errors beyond this many of their fitted scales count linearly.",
        number(above=1),
    )
    quantile: Setting[float] = param(
        0.5, "For 'quantile': the one to predict.", number(above=0, below=1)
    )


class LinearEstimator(LinearParams, GradientEstimator[M], Generic[M]):
    def _linear_settings(self) -> LinearSettings:
        get, loss = self._get, self._get("loss")
        for name, needed in _NEEDED_LOSSES.items():
            given = self.hasParam(name) and get(name) != self._settings()[name].default
            if given and loss != needed:
                raise ValueError(
                    f"{name} has no effect with loss={loss!r}. It needs loss={needed!r}."
                )
        return LinearSettings(
            loss=loss,
            **{name: get(name) for name in ("epsilon", "quantile") if self.hasParam(name)},
            max_iter=get("maxIter"),
            tol=get("tol"),
            step_size=get("stepSize"),
            batch_size=get("batchSize"),
            reg=get("regParam"),
            l1_share=get("elasticNetParam"),
            intercept=get("fitIntercept"),
            standardization=get("standardization"),
            patience=get("patience"),
            depth=get("aggregationDepth"),
            seed=get("seed"),
        )

    def _problem(self, available: Columns) -> tuple[Problem, Fields]:
        self._linear_settings()  # which checks the params before any job starts
        problem, fields = super()._problem(available)
        return dataclasses.replace(problem, counts=self._get("loss") == "poisson"), fields

    def _train(
        self, batches: Blocks[pa.RecordBatch], problem: Problem, grid: Sequence[Self]
    ) -> Trained:
        plans = [(own._linear_settings(), own._initial_predictor()) for own in grid]
        data = survey_statistics(batches, problem, with_products=True, depth=plans[0][0].depth)
        fitted = fit_linear_models(data, plans)
        for own, (_, facts) in zip(grid, fitted, strict=True):
            own._warn_if_cut_short(facts["stoppedBy"], facts["totalIterations"])
        return data.dataset, fitted

    def _warn_if_cut_short(self, cause: str, iterations: int) -> None:
        if cause == "separation":
            log.warning(
                f"{type(self).__name__} has no finite optimum: the features predict some labels "
                "without error, so larger coefficients always fit better. Set regParam above 0."
            )
        elif cause in ("maxIter", "no progress"):
            log.warning(
                f"{type(self).__name__} stopped short of tol={self._get('tol'):g} after "
                f"{iterations} iterations ({cause}). Raise maxIter, regParam or tol."
            )

    def _stream_method(self) -> Method:
        return LinearMethod(self._linear_settings(), self._get_initial_model())


class LinearModel(LinearParams, BaseModel):
    _predictor_class: ClassVar[type[Linear]] = Linear
    _native_names: ClassVar[tuple[str, ...]] = ("LinearRegressionModel",)

    @classmethod
    def fromMLlib(cls, model: Any) -> Self:
        """From MLlib's LogisticRegressionModel or LinearSVCModel, or its LinearRegressionModel."""
        ours: Self = from_mllib.taken_over(cls, model, from_mllib.linear_from)
        loss = ours._predictor.loss
        if loss == "logistic" and model.numClasses == 2 and model.isSet("threshold"):
            ours._set(thresholds=[1 - model.getThreshold(), model.getThreshold()])
        return ours._set(loss=loss)

    @property
    def numFeatures(self) -> int:
        return int(self._predictor.one_hot.nominal_width)

    def _weights(self) -> tuple[np.ndarray, np.ndarray]:
        """(outputs, selected columns) and (outputs,)."""
        return self._predictor.coefficients.T.copy(), self._predictor.intercepts.copy()

    def _only_output(self) -> tuple[np.ndarray, float]:
        coefficients, intercepts = self._weights()
        if len(intercepts) > 1:
            raise ValueError(
                "This model has many classes. Use coefficientMatrix and interceptVector."
            )
        return coefficients[0], float(intercepts[0])

    @property
    def coefficients(self) -> DenseVector:
        """In the input's units, beside `featureNames`; of two classes, for the positive."""
        return DenseVector(self._predictor.one_hot.expand(self._only_output()[0]))

    @property
    def intercept(self) -> float:
        return self._only_output()[1]

    def _scored(self, dataset: DataFrame, fields: Fields, outputs: list[Output]) -> DataFrame:
        if expressions.suits(self._predictor, outputs, self._asked().thresholds):
            return expressions.with_outputs(dataset, fields, outputs, self._predictor)
        return super()._scored(dataset, fields, outputs)


class LinearClassificationModel(LinearClassifierParams, LinearModel, BaseClassificationModel):
    _native_names: ClassVar = ("LogisticRegressionModel", "LinearSVCModel")

    def _weights(self) -> tuple[np.ndarray, np.ndarray]:
        (coefficients, intercepts), classes = super()._weights(), self._classes
        if len(intercepts) > 1:
            return classes.widen(coefficients.T).T, classes.widen(intercepts[None], -np.inf)[0]
        sign = -1 if classes.positive == classes.seen[0] else 1
        return sign * coefficients, sign * intercepts

    @property
    def coefficientMatrix(self) -> Matrix:
        """A row for each of `classes`, or for two classes one row, that of the positive."""
        return build_coefficient_matrix(self._predictor.one_hot, self._weights()[0])

    @property
    def interceptVector(self) -> DenseVector:
        return DenseVector(self._weights()[1])
