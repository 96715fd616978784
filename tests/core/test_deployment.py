"""Scoring outside Spark: from containers in this process, and through ONNX."""

import dataclasses
import datetime
import decimal
import time

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.features.tables import encode
from sparkml_ext._core.predictor import PREDICTION, Asked
from sparkml_ext._export.onnx import to_onnx
from sparkml_ext.local import LocalModel
from tests import local
from tests.local import messy, output, predictions

FITS = {
    "forest": lambda x, y, classify: local.forest(x, y, classify),
    "linear": lambda x, y, classify: local.linear(
        x, y, loss="logistic" if classify else "huber", reg=0.01
    )[0],
    "hinge or poisson": lambda x, y, classify: local.linear(
        x, y if classify else np.exp(y / 3), loss="hinge" if classify else "poisson", reg=0.1
    )[0],
    "network": lambda x, y, classify: local.network(
        x, y, classify, hidden=(8,) * 4, activations=("relu", "tanh", "gelu", "sigmoid"), epochs=3
    )[0],
}
LABELS = {
    "numbers": lambda signal: signal,
    "booleans": lambda signal: signal > 0,
    "strings": lambda signal: np.array(["low", "mid", "high"])[np.digitize(signal, [-1, 1])],
    "gaps": lambda signal: np.where(signal > 0, 2.0, 5.0),
    "one class": lambda signal: np.full(len(signal), "only"),
}


def run_onnx(model, features, thresholds=None):
    graph = to_onnx(model, thresholds)
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    columns = (np.where(pd.isna(c), "", c) if c.dtype == object else c for c in features)
    return session.run(None, {f"f{at}": column for at, column in enumerate(columns)})


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("family", FITS)
def test_onnx_agrees_with_missing_values_and_categories(family, labels):
    features, signal = messy(1500)
    signal[np.isnan(features[0][:, 3])] += 2
    model = FITS[family](features, LABELS[labels](signal), labels != "numbers")
    unseen = messy(300, seed=1)[0]
    unseen[1][:5] = "new"
    predicted, *probabilities = run_onnx(model, unseen)
    assert len(probabilities) == model.has_probabilities
    tolerance = 1e-4 if family == "network" else 1e-9
    if labels == "numbers":
        np.testing.assert_allclose(predicted, predictions(model, unseen), atol=tolerance)
    else:
        assert list(predicted) == list(predictions(model, unseen))
    for found in probabilities:
        np.testing.assert_allclose(found, output(model, unseen), atol=tolerance)


def test_values_on_a_threshold_and_infinite_ones_take_the_same_side():
    x = np.array([-np.inf, 1.7e9, 1.7e9 + 1, 1.7e9 + 2, np.inf, np.nan])[:, None].repeat(20, 0)
    model = local.forest(x, np.arange(120) // 20 * 1.0, False)
    cuts = model.binning.thresholds
    probes = np.concatenate([x[::20, 0], cuts, np.nextafter(cuts, np.inf)])[:, None]
    expected = output(model, probes)
    np.testing.assert_allclose(run_onnx(model, [probes])[0], expected, atol=1e-12)
    assert [LocalModel(model, Asked()).predict(row) for row in probes] == list(expected)


def test_onnx_keeps_thresholds_and_several_outputs():
    features, signal = messy(500)
    model = local.forest(features, signal > 0)
    expected = output(model, features, PREDICTION, Asked([0.83, 0.17]))
    np.testing.assert_array_equal(run_onnx(model, features, [0.83, 0.17])[0], expected)
    network = local.network(features, np.column_stack([signal, -signal]), False, epochs=2)[0]
    np.testing.assert_allclose(run_onnx(network, features)[0], output(network, features), atol=1e-4)


@pytest.mark.parametrize("family", ["forest", "linear", "network"])
def test_every_container_gives_the_same_scores(family):
    features, signal = messy(300)
    predictor = FITS[family](features, LABELS["strings"](signal), True)
    model, expected = LocalModel(predictor, Asked()), output(predictor, features)
    columns = {"f0": list(features[0]), "f1": features[1], "f2": features[2]}
    frame = pd.DataFrame(columns)
    many = [
        frame,
        frame.astype({"f1": "category", "f2": "string"}).rename(columns=str.upper).iloc[:, ::-1],
        pa.Table.from_pandas(frame),
        pa.Table.from_pandas(frame).to_batches()[0],
        columns,
        columns | {"f0": features[0]},
        frame.to_dict("records"),
        frame.to_numpy().tolist(),
        frame.to_numpy(),
    ]
    for data in many:
        np.testing.assert_allclose(model.predictProbability(data), expected, atol=1e-6)
    assert list(model.predict(frame)) == list(predictions(predictor, features))
    for row in (
        frame.iloc[7],
        frame.iloc[7].to_dict(),
        frame.iloc[7].tolist(),
        frame.to_numpy()[7],
    ):
        np.testing.assert_allclose(model.predictProbability(row), expected[7], atol=1e-6)
        assert model.predict(row) == predictions(predictor, features)[7]
    assert model.predictProbability(frame[:0]).shape == (0, 3)


def test_matrices_of_every_kind():
    x = np.random.default_rng(0).integers(0, 3, (50, 4))
    predictor = local.forest(x * 1.0, x[:, 0] + x[:, 1] * 1.0, False)
    model, expected = LocalModel(predictor, Asked()), output(predictor, x * 1.0)
    for data in (x, np.asfortranarray(x, np.float32), sparse.coo_matrix(x), x.tolist(), {"f0": x}):
        np.testing.assert_array_equal(model.predict(data), expected)
    assert (
        model.predict(x[3])
        == model.predict(list(x[3]))
        == model.predict({"f0": x[3]})
        == expected[3]
    )
    with pytest.raises(ValueError, match="length 4, but one has length 3"):
        model.predict(x[:, :3])
    with pytest.raises(ValueError, match="gives no probabilities"):
        model.predictProbability(x)


def test_columns_of_every_type_are_read_as_single_rows_are():
    schema = FeatureSchema(
        (
            FeatureColumn("price", "number"),
            FeatureColumn("flag", "number"),
            FeatureColumn("day", "time", wall_clock=True),
            FeatureColumn("at", "time"),
            FeatureColumn("code", "category", levels=("1", "2.5"), declared_categorical=True),
        )
    )
    noon = datetime.datetime(1970, 1, 2, 12, tzinfo=datetime.UTC)
    rows = [[decimal.Decimal("1.5"), True, noon.date(), noon, 1.0], [None] * 5, [None] * 4 + [2.5]]
    expected = [[1.5, 1, 86400, 129600, 0], [np.nan] * 5, [np.nan] * 4 + [1]]
    frame = pd.DataFrame(rows, columns=[column.name for column in schema.columns])
    for data in (rows, frame, pa.Table.from_pandas(frame)):
        np.testing.assert_array_equal(encode(schema, data)[0], expected)
    with pytest.raises(TypeError, match=r"'price' should be a number, but got '1,5'"):
        encode(schema, frame.assign(price="1,5"))
    with pytest.raises(ValueError, match="one value named 'code'"):
        encode(schema, frame.drop(columns="code"))


def test_names_count_wherever_a_container_has_them():
    column = FeatureColumn("features", "vector", 2, slot_names=((0, "a"), (1, "b")))
    frame = pd.DataFrame({"B": [3.0, 4.0], "a": [1.0, 2.0]}, index=[7, 9])
    for schema in (
        FeatureSchema((column,)),
        FeatureSchema((FeatureColumn("a", "number"), FeatureColumn("b", "number"))),
    ):
        for data in (frame, frame.to_dict(), list(frame.itertuples()), frame.to_records()):
            np.testing.assert_array_equal(encode(schema, data)[0], [[1, 3], [2, 4]])
        for row in (frame.iloc[0], next(frame.itertuples(index=False))):
            np.testing.assert_array_equal(encode(schema, row)[0], [[1, 3]])
        with pytest.raises(ValueError, match="one value named 'b'"):
            encode(schema, frame[["a"]])
    with pytest.raises(ValueError, match="an indexer's codes"):
        encode(FeatureSchema((dataclasses.replace(column, nominal_slots=((1, 4),)),)), frame)


def test_times_without_a_zone_are_refused_where_that_matters(monkeypatch):
    schema, frame = (
        FeatureSchema((FeatureColumn("at", "time"),)),
        pd.DataFrame({"at": pd.to_datetime(["1970-01-02"])}),
    )
    monkeypatch.setattr(time, "timezone", -9 * 3600)
    for data in (frame, frame.iloc[0]):
        with pytest.raises(ValueError, match="tz_localize"):
            encode(schema, data)
    assert encode(schema, frame.assign(at=frame["at"].dt.tz_localize("UTC")))[0] == 86400


def test_codes_are_spelled_as_spark_spells_them():
    column = FeatureColumn(
        "code", "category", levels=("1.0E-4", "0.5", "1.25000005E7"), declared_categorical=True
    )
    assert encode(FeatureSchema((column,)), {"code": [1e-4, 0.5, 12500000.5]})[
        0
    ].ravel().tolist() == [0, 1, 2]
