"""MLlib's models from ours. They pass through its saved format, which Connect can too."""

import json
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from pyspark.ml import PipelineModel, classification, feature, regression
from pyspark.ml.linalg import DenseMatrix, DenseVector, MatrixUDT, VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema

from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.predictor import Predictor
from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._export import mllib_trees
from sparkml_ext._export.mllib import native_of
from sparkml_ext._export.mllib_trees import FIELDS, NODE_FIELDS, SPLIT_FIELDS
from sparkml_ext._spark import scoring, scratch
from sparkml_ext._spark.files import files_of
from sparkml_ext._spark.guard import Guarded

if TYPE_CHECKING:
    from sparkml_ext._ml.model import BaseModel

_SCALARS = {bool: T.BooleanType(), int: T.IntegerType(), float: T.DoubleType()}
_SHARED_PARAMS = ("labelCol", "predictionCol", "rawPredictionCol", "leafCol", "impurity")


def to_mllib(ours: "BaseModel") -> Any:
    predictor, asked = ours._predictor, ours._asked()
    predictor.check((), asked)
    native = native_of(predictor, asked.thresholds, ours._facts.get("numericFeaturesWithGaps", 0))
    session, tag = SparkSession.active(), uuid.uuid4().hex[:6]
    before, features = _preparing_stages(session, predictor, ours._feature_columns(str), tag)
    kept = [
        *filter(ours.hasParam, _SHARED_PARAMS),
        *["probabilityCol"] * predictor.has_probabilities,
    ]
    params = {name: ours._get(name) for name in kept} | native.params | {"featuresCol": features}
    after = []
    if predictor.classes and isinstance(predictor.classes.values[0], str):
        labels, output = list(map(str, predictor.classes.values)), params["predictionCol"]
        if output:
            params["predictionCol"] = f"{output}_{tag}"
            after = [
                feature.IndexToString(inputCol=f"{output}_{tag}", outputCol=output, labels=labels)
            ]
    module = classification if predictor.classes else regression
    with scratch.for_mllib(session) as path:
        if isinstance(predictor, Forest):
            _write_forest(session, path, predictor, native.name, params)
        else:
            files_of(session).write_metadata(session, path, _metadata(session, native.name, params))
            _row_frame(session, native.row).write.parquet(f"{path}/data")
        model = getattr(module, native.name).load(path)
    return PipelineModel([*before, model, *after]) if before or after else model


def _preparing_stages(
    session: SparkSession, predictor: Predictor, names: list[str], tag: str
) -> tuple[list[Any], str]:
    """MLlib's own transformers that make one vector of the columns, and its name."""
    if predictor.schema.kinds == ("vector",):
        return [], names[0]
    stages: list[Any] = []
    inputs = []
    for position, (name, column) in enumerate(zip(names, predictor.schema.columns, strict=True)):
        inputs.append(name)
        if column.kind == "category":
            inputs[-1] = code = f"code_{position}_{tag}"
            indexer = feature.StringIndexerModel.from_labels(
                list(column.levels), name, code, "keep"
            )
            stages.append(indexer)
            if not isinstance(predictor, Forest):
                inputs[-1] = hot = f"indicators_{position}_{tag}"
                no_rows = session.range(0).select(F.lit(0.0).alias(code, metadata=_nominal(column)))
                stages.append(
                    feature.OneHotEncoder(inputCol=code, outputCol=hot, dropLast=False).fit(no_rows)
                )
    output = f"features_{tag}"
    return [*stages, feature.VectorAssembler(inputCols=inputs, outputCol=output)], output


def _nominal(column: FeatureColumn) -> dict[str, Any]:
    return {"ml_attr": {"type": "nominal", "num_vals": len(column.levels) + 1}}


def _metadata(session: SparkSession, name: str, params: dict[str, Any]) -> dict[str, Any]:
    regresses = name.endswith("RegressionModel") and not name.startswith("Logistic")
    package = "regression" if regresses else "classification"
    return {
        "class": f"org.apache.spark.ml.{package}.{name}",
        "timestamp": 0,
        "sparkVersion": session.version,
        "uid": f"{name}_{uuid.uuid4().hex[:12]}",
        "paramMap": params,
        "defaultParamMap": {},
    }


def _row_frame(session: SparkSession, row: dict[str, Any]) -> DataFrame:
    schema, values = T.StructType(), []
    for name, value in row.items():
        if not isinstance(value, np.ndarray):
            schema.add(name, _SCALARS[type(value)])
        elif value.ndim == 1:
            schema.add(name, VectorUDT())
            value = DenseVector(value)
        else:
            schema.add(name, MatrixUDT())
            value = DenseMatrix(len(value), value.shape[1], value.ravel(), True)
        values.append(value)
    return session.createDataFrame([tuple(values)], schema).repartition(1)


def _write_forest(
    session: SparkSession, path: str, forest: Forest, name: str, params: dict[str, Any]
) -> None:
    sizes = {"numFeatures": forest.schema.width, "numTrees": len(forest)}
    sizes |= {"numClasses": len(forest.classes.values)} if forest.classes else {}
    files_of(session).write_metadata(session, path, _metadata(session, name, params) | sizes)
    of_tree = _metadata(
        session, name.replace("RandomForest", "DecisionTree"), {"impurity": params["impurity"]}
    )
    trees = session.range(0, len(forest), 1, 1).select(
        F.col("id").cast("int").alias("treeID"),
        F.lit(json.dumps(of_tree)).alias("metadata"),
        F.lit(1.0).alias("weights"),
    )
    trees.write.parquet(f"{path}/treesMetadata")

    fetch: Callable[[], Any] = scoring.shipped(session, forest)
    entropy = params["impurity"] == "entropy"

    def list_nodes(batches: Any) -> Iterator[pa.RecordBatch]:
        indices = (index for batch in batches for index in batch.column(0).to_pylist())
        return (mllib_trees.nodes_of(fetch(), index, entropy) for index in indices)

    guarded = Guarded(list_nodes)
    nodes = session.range(len(forest)).mapInArrow(
        lambda batches: guarded(batches), from_arrow_schema(FIELDS)
    )
    split = F.struct(*SPLIT_FIELDS.names).alias("split")
    nodes.select("treeID", F.struct(*NODE_FIELDS.names, split).alias("nodeData")).write.parquet(
        f"{path}/data"
    )
