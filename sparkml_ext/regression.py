"""Regressors. Saved models name these classes, so they must stay in this module."""

from typing import ClassVar

from sparkml_ext._ml.forest import ForestEstimator, ForestModel, ForestRegressorParams
from sparkml_ext._ml.linear import LinearEstimator, LinearModel, LinearRegressorParams
from sparkml_ext._ml.network import NetworkEstimator, NetworkRegressionModel

__all__ = [
    "MultilayerPerceptronRegressionModel",
    "MultilayerPerceptronRegressor",
    "RandomForestRegressionModel",
    "RandomForestRegressor",
    "SGDRegressionModel",
    "SGDRegressor",
]


class RandomForestRegressionModel(ForestRegressorParams, ForestModel):
    """A fitted RandomForestRegressor. It predicts the mean of its trees."""

    _native_names: ClassVar = ("RandomForestRegressionModel",)


class RandomForestRegressor(ForestRegressorParams, ForestEstimator[RandomForestRegressionModel]):
    """A random forest for numeric labels.

    The same rows and seed give the same forest, however they are partitioned.
    """

    _model_class: ClassVar = RandomForestRegressionModel


class SGDRegressionModel(LinearRegressorParams, LinearModel):
    """A fitted SGDRegressor."""


class SGDRegressor(LinearRegressorParams, LinearEstimator[SGDRegressionModel]):
    """Linear regression with the squared, Huber, quantile or Poisson loss.

    With the first it minimises the objective of MLlib's LinearRegression. Features need no
    scaling, rows no shuffling, and the step size no tuning.
    """

    _model_class: ClassVar = SGDRegressionModel


class MultilayerPerceptronRegressionModel(NetworkRegressionModel):
    """A fitted MultilayerPerceptronRegressor. If its labels were arrays, its predictions are."""


class MultilayerPerceptronRegressor(NetworkEstimator[MultilayerPerceptronRegressionModel]):
    """A dense network with the squared loss, trained by parameter averaging.

    A label is a number, or an array or vector with one for each output. Features and labels are
    scaled inside the model.
    """

    _model_class: ClassVar = MultilayerPerceptronRegressionModel
    _several_outputs: ClassVar = True
