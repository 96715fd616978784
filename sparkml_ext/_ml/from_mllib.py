"""Our models from MLlib's. A forest passes through its saved format, which Connect can too."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.predictor import Predictor
from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._export import mllib_trees
from sparkml_ext._export.mllib_trees import NODE_FIELDS
from sparkml_ext._spark import scratch
from sparkml_ext._spark.jobs import runner_for

_LOSSES = {"LogisticRegressionModel": "logistic", "LinearSVCModel": "hinge"}


def taken_over(kind: Any, native: Any, convert: Callable[[Any], Predictor]) -> Any:
    """Our model of this kind, with those params of MLlib's that matter once it is fitted."""
    given = type(native)
    if not given.__module__.startswith("pyspark.ml") or given.__name__ not in kind._native_names:
        raise TypeError(
            f"{kind.__name__}.fromMLlib takes a {' or '.join(kind._native_names)} of pyspark.ml, "
            f"not a {given.__module__}.{given.__name__}."
        )
    ours = kind()
    ours._predictor = convert(native)
    for name, setting in kind._settings().items():
        if setting.scoring and native.hasParam(name) and native.isDefined(name):
            ours._set(**{name: native.getOrDefault(name)})
    return ours


def forest_from(model: Any) -> Forest:
    session = SparkSession.active()
    with scratch.for_mllib(session) as path:
        model.write().save(path)
        nodes = session.read.parquet(f"{path}/data").select("treeID", "nodeData.*")
        nodes = nodes.select("treeID", *NODE_FIELDS.names, "split.*")
        with runner_for(nodes, "fromMLlib") as runner:
            batches = runner.read(nodes, reuse=False).collect(200.0 * model.totalNumNodes)
    return mllib_trees.forest_of(
        pa.Table.from_batches(batches), _features_of(model), _classes_of(model)
    )


def linear_from(model: Any) -> Linear:
    """MLlib keeps no means, so 0 stands in for a missing value."""
    name = type(model).__name__
    if name == "LogisticRegressionModel":
        coefficients = model.coefficientMatrix.toArray().T
        intercepts = model.interceptVector.toArray()
        if len(intercepts) == 2:
            coefficients, intercepts = np.diff(coefficients), np.diff(intercepts)
    else:
        coefficients = model.coefficients.toArray()[:, None]
        intercepts = np.array([model.intercept])
    if name == "LinearSVCModel" and model.getThreshold() != 0:
        raise ValueError("A LinearSVCModel with a threshold other than 0 has no counterpart here.")
    loss = _LOSSES.get(name) or model.getLoss()
    schema, means = FeatureSchema((_features_of(model),)), np.zeros(model.numFeatures)
    return Linear(
        schema, _classes_of(model), loss, np.ascontiguousarray(coefficients), intercepts, means
    )


def _features_of(model: Any) -> FeatureColumn:
    return FeatureColumn(model.getFeaturesCol(), "vector", model.numFeatures)


def _classes_of(model: Any) -> Classes | None:
    if not hasattr(model, "numClasses"):
        return None
    return Classes.of([float(label) for label in range(model.numClasses)], model.numClasses, None)
