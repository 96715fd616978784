"""Stream checkpoints in format version 1 open, score as they did, and continue."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.store_models import outputs_of
from tests.write_stream_fixtures import (
    BATCH_ROW_COUNT,
    ESTIMATORS,
    compute_multilabel_report,
    create_learner,
    generate_batch,
    train_stream,
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "stored_streams_v1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


def compute_error(model):
    """Return the mean absolute error of the prediction or of P(yes) on held-out rows."""
    table = generate_batch(seed=9)
    rows = table[["age", "job"]].to_numpy().tolist()
    if hasattr(model, "classes"):
        index = model.classes.index("yes")
        return np.abs(table.label - [model.predictProbability(row)[index] for row in rows]).mean()
    return np.abs(table.score - [model.predict(row) for row in rows]).mean()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_version_1_stream_opens_and_continues(name, spark, tmp_path):
    learner = create_learner(name, shutil.copytree(FIXTURE_DIRECTORY / name, tmp_path / "state"))
    stored_model = learner.latestModel()
    np.testing.assert_allclose(outputs_of(stored_model), EXPECTED["outputs"][name], atol=1e-6)
    metrics = {key: learner.metrics()[key] for key in EXPECTED["metrics"][name]}
    assert metrics == pytest.approx(EXPECTED["metrics"][name], nan_ok=True)

    (tmp_path / "input").mkdir()
    train_stream(spark, learner, [3], tmp_path / "input")
    model = learner.latestModel()
    assert (model.summary.numBatches, model.summary.numInstances) == (4, 4 * BATCH_ROW_COUNT)
    assert learner.metrics().numInstances == 3 * BATCH_ROW_COUNT
    assert compute_error(model) < compute_error(stored_model)


def test_version_1_multilabel_report_merges_with_a_new_one(spark):
    report = compute_multilabel_report(spark)
    stored = type(report).fromJson((FIXTURE_DIRECTORY / "multilabel_report.json").read_text())
    merged, expected = stored.merge(report), EXPECTED["metrics"]["multilabel"]
    assert merged.numInstances == 2 * report.numInstances
    assert {key: merged[key] for key in expected} == pytest.approx(expected, nan_ok=True)
