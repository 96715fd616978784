"""Mini-batch gradient descent as in MLlib's RDD API, with losses and updates written in numpy."""

from sparkml_ext._core.optim.classic import (
    Gradient,
    HingeGradient,
    L1Updater,
    LeastSquaresGradient,
    LogisticGradient,
    SimpleUpdater,
    SquaredL2Updater,
    Updater,
)
from sparkml_ext._ml.classic import runMiniBatchSGD

__all__ = [
    "Gradient",
    "HingeGradient",
    "L1Updater",
    "LeastSquaresGradient",
    "LogisticGradient",
    "SimpleUpdater",
    "SquaredL2Updater",
    "Updater",
    "runMiniBatchSGD",
]
