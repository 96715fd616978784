"""The output columns of a model, and of a stream's `predictOn`."""

import json
from typing import Any

import pyarrow as pa

from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.predictor import PREDICTION, PROBABILITY, RAW
from sparkml_ext._ml.shared import PredictorParams
from sparkml_ext._spark.scoring import DOUBLES, Output


def build_regression_outputs(params: PredictorParams, is_array: bool) -> list[Output]:
    return [Output(PREDICTION, params._get("predictionCol"), DOUBLES if is_array else pa.float64())]


def build_class_outputs(
    params: PredictorParams,
    label_type: pa.DataType,
    has_probabilities: bool,
    classes: Classes | None,
    are_final: bool = True,
) -> list[Output]:
    """The metadata states the number of classes only if they `are_final`. A stream's can grow."""
    vector: dict[str, Any] = {}
    nominal: dict[str, Any] = {}
    if classes:
        vector["sparkml_ext"] = nominal["sparkml_ext"] = {"classes": json.dumps(classes.to_json())}
    if classes and are_final:
        vector["ml_attr"] = {"num_attrs": len(classes.values)}
        if classes.are_indices:
            nominal["ml_attr"] = {"type": "nominal", "num_vals": len(classes.values)}
    probability = params._get("probabilityCol") if has_probabilities else ""
    return [
        Output(RAW, params._get("rawPredictionCol"), DOUBLES, True, vector),
        Output(PROBABILITY, probability, DOUBLES, True, vector),
        Output(PREDICTION, params._get("predictionCol"), label_type, False, nominal),
    ]
