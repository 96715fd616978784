"""Learning from Structured Streaming and DStreams, with each batch counted exactly once."""

import os

from sparkml_ext._ml.classic import schedule_of
from sparkml_ext._ml.classic_learner import ClassicLearner
from sparkml_ext._ml.learner import Learner
from sparkml_ext._training.stream.contract import StreamStateError

__all__ = [
    "StreamStateError",
    "StreamingLearner",
    "StreamingLinearRegressionWithSGD",
    "StreamingLogisticRegressionWithSGD",
]


class StreamingLearner(Learner):
    """Trains an SGD or network estimator on a stream. It needs no initial weights or scaling.

    Parameters
    ----------
    estimator : SGDRegressor, SGDClassifier or a MultilayerPerceptron estimator
        Its params name the columns, the loss and the penalty.
    checkpointLocation : required
        The directory for the model and for Spark's offsets. A learner on an existing one goes on
        from there. None is a temporary directory on the driver, so a restart loses the model.
    halfLife : default None
        A row's weight halves with every so many rows that follow. None forgets nothing.
    recentBatches : default 10
        The least number of batches in `metrics(recent=True)`.
    """


class StreamingLinearRegressionWithSGD(ClassicLearner):
    """Its namesake in `pyspark.mllib`, with L2, an intercept and stored state if wanted."""

    _logistic = False

    def __init__(
        self,
        stepSize: float = 0.1,
        numIterations: int = 50,
        miniBatchFraction: float = 1.0,
        convergenceTol: float = 0.001,
        *,
        regParam: float = 0.0,
        fitIntercept: bool = False,
        checkpointLocation: str | os.PathLike[str] | None = None,
    ) -> None:
        schedule = schedule_of(stepSize, numIterations, regParam, miniBatchFraction, convergenceTol)
        super().__init__(schedule, fitIntercept, checkpointLocation)


class StreamingLogisticRegressionWithSGD(ClassicLearner):
    """Its namesake in `pyspark.mllib`, with an intercept and stored state if wanted."""

    _logistic = True

    def __init__(
        self,
        stepSize: float = 0.1,
        numIterations: int = 50,
        miniBatchFraction: float = 1.0,
        regParam: float = 0.0,
        convergenceTol: float = 0.001,
        *,
        fitIntercept: bool = False,
        checkpointLocation: str | os.PathLike[str] | None = None,
    ) -> None:
        schedule = schedule_of(stepSize, numIterations, regParam, miniBatchFraction, convergenceTol)
        super().__init__(schedule, fitIntercept, checkpointLocation)
