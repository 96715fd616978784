"""Classifiers. Saved models name these classes, so they must stay in this module."""

from typing import ClassVar

from sparkml_ext._ml.forest import ForestClassifierParams, ForestEstimator, ForestModel
from sparkml_ext._ml.linear import (
    LinearClassificationModel,
    LinearClassifierParams,
    LinearEstimator,
)
from sparkml_ext._ml.model import BaseClassificationModel
from sparkml_ext._ml.network import NetworkEstimator, NetworkModel
from sparkml_ext._ml.shared import ClassifierParams

__all__ = [
    "MultilayerPerceptronClassificationModel",
    "MultilayerPerceptronClassifier",
    "RandomForestClassificationModel",
    "RandomForestClassifier",
    "SGDClassificationModel",
    "SGDClassifier",
]


class RandomForestClassificationModel(ForestClassifierParams, ForestModel, BaseClassificationModel):
    """A fitted RandomForestClassifier. `probability` is the mean of the leaves' class shares."""

    _native_names: ClassVar = ("RandomForestClassificationModel",)


class RandomForestClassifier(
    ForestClassifierParams, ForestEstimator[RandomForestClassificationModel]
):
    """A random forest for class labels that are numbers, booleans or strings.

    The same rows and seed give the same forest, however they are partitioned.
    """

    _model_class: ClassVar = RandomForestClassificationModel


class SGDClassificationModel(LinearClassificationModel):
    """A fitted SGDClassifier. `rawPrediction` holds the margins."""


class SGDClassifier(LinearClassifierParams, LinearEstimator[SGDClassificationModel]):
    """Logistic regression or a linear support vector machine, for two classes or many.

    It minimises the objective of MLlib's LogisticRegression or LinearSVC. Features need no
    scaling, rows no shuffling, and the step size no tuning.
    """

    _model_class: ClassVar = SGDClassificationModel


class MultilayerPerceptronClassificationModel(NetworkModel, BaseClassificationModel):
    """A fitted MultilayerPerceptronClassifier. `rawPrediction` holds the softmax's inputs."""


class MultilayerPerceptronClassifier(
    NetworkEstimator[MultilayerPerceptronClassificationModel], ClassifierParams
):
    """A dense network with a softmax output, trained by parameter averaging.

    Input and output sizes are inferred, and features are scaled inside the model.
    """

    _model_class: ClassVar = MultilayerPerceptronClassificationModel
