"""Fits with the public estimators' params and defaults, on a runner that needs no JVM."""

import numpy as np

from sparkml_ext import classification, regression
from tests import local

# The regressor, then the classifier.
ESTIMATORS = {
    "forest": (regression.RandomForestRegressor, classification.RandomForestClassifier),
    "linear": (regression.SGDRegressor, classification.SGDClassifier),
    "network": (
        regression.MultilayerPerceptronRegressor,
        classification.MultilayerPerceptronClassifier,
    ),
}
# One tree that draws neither rows nor features.
PLAIN_TREE = {"numTrees": 1, "bootstrap": False, "featureSubsetStrategy": "all"}


def fit_predictor(family, table, partition_count=1, **params):
    """Return the predictor, and the facts of its summary."""
    estimator = ESTIMATORS[family][table.is_classification](**params)
    batch, problem = local.training_input(
        table.features,
        table.labels,
        table.is_classification,
        table.weights,
        finite=family != "forest",
    )
    _, (fitted,) = estimator._train(local.partitioned(batch, partition_count), problem, [estimator])
    return fitted


def fit_predict(family, table, partition_count=1, scored_table=None, **params):
    """Return predictions or probabilities, (row_count, output_count), by default for `table`."""
    predictor, _ = fit_predictor(family, table, partition_count, **params)
    outputs = local.output(predictor, (scored_table or table).features)
    assert np.isfinite(outputs).all()
    return outputs.reshape(len(outputs), -1)
