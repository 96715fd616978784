"""Without Spark, the scoring kernel, `local`, a stored model and ONNX give the same outputs."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from sparkml_ext._core import storage
from sparkml_ext._core.predictor import Asked
from sparkml_ext.local import LocalModel
from tests import local
from tests.core.test_deployment import run_onnx
from tests.generated.fitting import fit_predictor
from tests.generated.tables import any_table_specs

# Networks score in float32, and their ONNX graphs in float64.
FAMILIES = {
    "forest": ({"numTrees": 5}, 1e-9),
    "linear": ({}, 1e-5),
    "network": ({"maxIter": 3}, 1e-4),
}


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(spec=any_table_specs(row_counts=(2, 10, 200)))
def test_every_interface_gives_equal_outputs(family, spec):
    params, tolerance = FAMILIES[family]
    table = spec.build_table()
    predictor = fit_predictor(family, table, **params)[0]
    # New rows, with unseen levels, and with nulls where training may have had none.
    columns = tuple((kind, 0.1) for kind, _ in spec.columns)
    features = (
        replace(spec, seed=spec.seed + 1, row_count=30, columns=columns).build_table().features
    )
    expected = local.output(predictor, features)
    assert np.isfinite(expected).all()

    restored = storage.from_arrays(type(predictor), storage.to_arrays(predictor))
    np.testing.assert_array_equal(local.output(restored, features), expected)

    model = LocalModel(restored, Asked())
    predict = model.predictProbability if table.is_classification else model.predict
    named_columns = dict(zip(model.featuresCols, map(list, features), strict=True))
    rows = [{name: values[index] for name, values in named_columns.items()} for index in range(5)]
    scale = 1.0 if table.is_classification else np.ptp(np.r_[table.labels, expected])
    for actual in (
        predict(named_columns),
        list(map(predict, rows)),
        run_onnx(predictor, features)[-1],
    ):
        np.testing.assert_allclose(actual, expected[: len(actual)], 1e-12, tolerance * scale)
