"""What MLlib's own models would store for a predictor, or why they cannot express it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparkml_ext._core.features.labels import listed
from sparkml_ext._core.features.onehot import MAX_DENSE_WEIGHTS, OneHot
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.neural.model import Network
from sparkml_ext._core.predictor import Predictor
from sparkml_ext._core.tree.forest import Forest

_DEEPEST = 500  # Java serialises a tree by recursion. A default stack lasts for about 1,000 levels.


class Native(NamedTuple):
    name: str  # of the class, in pyspark.ml.classification or pyspark.ml.regression
    params: dict[str, Any]
    row: dict[str, Any]  # of its data; an array is a vector or a matrix. A forest has none.


def native_of(
    predictor: Predictor, thresholds: Sequence[float] | None, features_with_missing: int
) -> Native:
    _check_features(predictor, features_with_missing)
    classes = predictor.classes
    params = {} if thresholds is None else {"thresholds": list(thresholds)}
    if classes is not None:
        if not (isinstance(classes.values[0], str) or classes.are_indices):
            raise _refusal(
                f"its classes are {listed(list(classes.values))}, and MLlib's are 0, 1, 2, ..."
            )
        if len(classes.seen) < (
            2 if isinstance(predictor, Forest) else max(2, len(classes.values))
        ):
            raise _refusal(f"training saw only the classes {listed(classes.seen_values)}")
    if isinstance(predictor, Forest):
        if (depth := max(predictor.depths)) > _DEEPEST:
            raise _refusal(
                f"a tree is {depth:,} levels deep, and MLlib may overflow its stack beyond "
                f"{_DEEPEST}. Set maxDepth"
            )
        task = "Classification" if classes else "Regression"
        return Native(f"RandomForest{task}Model", params | {"numTrees": len(predictor)}, {})
    if isinstance(predictor, Linear):
        return _linear(predictor, params)
    assert isinstance(predictor, Network)
    if classes is None or set(predictor.shape.activations) - {"sigmoid"}:
        raise _refusal("MLlib's only network is a classifier with activation='sigmoid'")
    first, *layers = predictor.in_input_units()
    first = np.vstack([_to_mllib_layout(predictor.one_hot, first[:-1]), first[-1]])
    weights = np.concatenate([layer.ravel() for layer in (first, *layers)])
    params["layers"] = list(predictor.nominal_shape.sizes)
    return Native("MultilayerPerceptronClassificationModel", params, {"weights": weights})


def _check_features(predictor: Predictor, with_missing: int) -> None:
    if with_missing:
        raise _refusal(
            f"it has learned what to do with missing values in {with_missing:,} of its features, "
            "and MLlib's models have no rule for them. Put an Imputer before the estimator"
        )
    for column in predictor.schema.columns:
        if column.kind == "time" or column.declared_categorical:
            kind = "dates or times" if column.kind == "time" else "category codes"
            raise _refusal(
                f"'{column.name}' holds {kind}, which MLlib would not read as the model does. "
                "Train on plain numbers or strings"
            )
        if "." in column.name:
            raise _refusal(f"MLlib's stages cannot name the column '{column.name}'. Rename it")
        if column.nominal_slots and not isinstance(predictor, Forest):
            raise _refusal(
                f"'{column.name}' has nominal features, which MLlib would multiply as numbers. "
                "Put a OneHotEncoder before the VectorAssembler"
            )


def _linear(model: Linear, params: dict[str, Any]) -> Native:
    coefficients = _to_mllib_layout(model.one_hot, model.coefficients).T
    intercepts = model.intercepts
    if model.loss == "logistic":
        row = {
            "numClasses": max(2, len(intercepts)),
            "numFeatures": coefficients.shape[1],
            "interceptVector": intercepts,
            "coefficientMatrix": coefficients,
            "isMultinomial": len(intercepts) > 1,
        }
        return Native("LogisticRegressionModel", params, row)
    if len(intercepts) > 1:
        raise _refusal("MLlib's LinearSVC has only two classes")
    row = {"intercept": float(intercepts[0]), "coefficients": coefficients[0]}
    if model.loss == "hinge":
        return Native("LinearSVCModel", params, dict(reversed(row.items())))
    if model.loss == "poisson":
        return Native("GeneralizedLinearRegressionModel", {"family": "poisson", "link": "log"}, row)
    return Native("LinearRegressionModel", params, row | {"scale": 1.0})


def _to_mllib_layout(one_hot: OneHot, weights: np.ndarray) -> np.ndarray:
    """Return a row for each nominal column."""
    if (count := one_hot.nominal_width * weights.shape[1]) > MAX_DENSE_WEIGHTS:
        raise _refusal(
            f"it would store {count:,} weights, and the limit is {MAX_DENSE_WEIGHTS:,}. "
            "Hash the features into fewer"
        )
    return one_hot.expand(_missing_last(one_hot, weights))


def _missing_last(one_hot: OneHot, weights: np.ndarray) -> np.ndarray:
    """A StringIndexer gives unknown values the last code."""
    weights = weights.copy()
    for feature in one_hot.schema.levels():
        own = one_hot.category_slices[feature]
        weights[own] = np.roll(weights[own], -1, axis=0)
    return weights


def _refusal(reason: str) -> ValueError:
    return ValueError(f"MLlib cannot express this model: {reason}.")
