"""The streaming algorithms of `pyspark.mllib`, on top of a Learner."""

import dataclasses
import inspect
import os
from typing import Any, ClassVar, Self

from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._ml.classic import labelled_points, plain_vector, weights_of
from sparkml_ext._ml.learner import Learner
from sparkml_ext._ml.linear import LinearClassifierParams, LinearEstimator, LinearRegressorParams
from sparkml_ext._spark import columns, streams
from sparkml_ext._spark.fields import Fields
from sparkml_ext._training.linear.classic import Schedule
from sparkml_ext._training.stream.classic import ClassicMethod


class _Classic(LinearEstimator[Any]):
    """It lends a Learner the reading of `label` and `features`, and brings its own method."""

    method: ClassicMethod | Any = None

    def _stream_method(self) -> ClassicMethod:
        return self.method

    def _features(self, available: columns.Columns) -> tuple[FeatureSchema, list[columns.Found]]:
        found = super()._features(available)[1]
        return FeatureSchema((plain_vector(found[0]),)), found

    def _problem(self, available: columns.Columns) -> tuple[Problem, Fields]:
        problem, fields = labelled_points(available)
        return dataclasses.replace(problem, classification=self.method.logistic), fields


class _ClassicRegressor(LinearRegressorParams, _Classic):
    pass


class _ClassicClassifier(LinearClassifierParams, _Classic):
    pass


class ClassicLearner:
    """Parameters
    ----------
    stepSize : default 0.1
        The first step on each batch. Step i has stepSize / sqrt(i).
    numIterations : default 50
        The most steps on each batch.
    miniBatchFraction : default 1.0
        The share of a batch's rows in each step.
    convergenceTol : default 0.001
        A batch is done when a step is shorter than this share of the weights' norm.
    regParam : default 0.0
        The strength of the L2 penalty.
    fitIntercept : default False
        Whether there is an intercept. It is never penalised.
    checkpointLocation : default None
        As in StreamingLearner. None keeps no state over a restart, as in MLlib.
    """

    _logistic: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = f"{cls.__doc__}\n\n{inspect.getdoc(ClassicLearner)}"

    def __init__(
        self, schedule: Schedule, intercept: bool, location: str | os.PathLike[str] | None
    ) -> None:
        self.stepSize, self.numIterations = schedule.step_size, schedule.iterations
        self.miniBatchFraction, self.convergenceTol = schedule.fraction, schedule.tol
        self.regParam = schedule.reg
        estimator = _ClassicClassifier() if self._logistic else _ClassicRegressor()
        estimator.method = ClassicMethod(self._logistic, schedule, bool(intercept), None)
        self._learner = Learner(estimator, location)

    def setInitialWeights(self, initialWeights: Any) -> Self:
        """Where learning starts, unless a stored model is further on. The default is zeros."""
        estimator: Any = self._learner.estimator
        estimator.method = dataclasses.replace(
            estimator.method, initial_weights=weights_of(initialWeights)
        )
        return self

    def trainOn(self, dstream: Any, trigger: dict[str, Any] | None = None, **options: Any) -> Any:
        """Learn from a DStream of `LabeledPoint`, or a stream of label and features."""
        return self._learner.trainOn(dstream, trigger, **options)

    def latestModel(self) -> Any:
        """The model class of `pyspark.mllib`; None until there are weights."""
        from pyspark.mllib.classification import LogisticRegressionModel  # these need RDDs
        from pyspark.mllib.regression import LinearRegressionModel

        estimator: Any = self._learner.estimator
        weights, intercept = estimator.method.initial_weights, 0.0
        if knowledge := self._learner._stored()[0].knowledge:
            predictor: Any = knowledge.predictor
            weights, intercept = predictor.coefficients[:, 0], float(predictor.intercepts[0])
        if weights is None:
            return None
        if self._logistic:
            return LogisticRegressionModel(weights, intercept, len(weights), 2)
        return LinearRegressionModel(weights, intercept)

    def metrics(self, recent: bool = False) -> Any:
        """As `StreamingLearner.metrics`."""
        return self._learner.metrics(recent)

    def predictOn(self, dstream: Any) -> Any:
        """A DStream of vectors gives one of predictions. A DataFrame gains output columns."""
        if not streams.is_dstream(dstream):
            return self._learner.predictOn(dstream)
        return dstream.transform(lambda rdd: rdd.map(self._predict()))

    def predictOnValues(self, dstream: Any) -> Any:
        """A DStream of (key, vector) gives one of (key, prediction)."""
        return dstream.transform(lambda rdd: rdd.mapValues(self._predict()))

    def _predict(self) -> Any:
        model = self.latestModel()
        return model.predict if model else lambda _: None
