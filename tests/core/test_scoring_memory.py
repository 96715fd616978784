"""Scoring takes memory in proportion to a block of rows, not to the whole input."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

from sparkml_ext._core import predictor as predictor_module
from sparkml_ext._core.predictor import CONTRIBUTIONS, DEFAULTS, PREDICTION, PROBABILITY, Scoring
from sparkml_ext._training.judging import Judge
from sparkml_ext._training.permutation import scrambled_reports
from sparkml_ext.local import LocalModel
from tests.local import (
    as_batch,
    as_fields,
    forest,
    linear,
    network,
    output,
    partitioned,
    training_input,
)

ROW_COUNT = 10_000
WIDTH = 200  # classes, features or hidden units
MAX_PEAK_BYTES = ROW_COUNT * WIDTH * 8 // 4
TRAINERS = {
    "linear": lambda x, y: linear(x, y, max_iter=1)[0],
    "network": lambda x, y: network(x, y, hidden=(4,), epochs=1)[0],
    "forest": lambda x, y: forest(x, y, trees=2),
}


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(predictor_module, "BLOCK_CELLS", 2**14)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def make_class_rows():
    labels = np.arange(ROW_COUNT) % WIDTH
    return np.random.default_rng(0).normal(labels[:, None], 1, (ROW_COUNT, 2)), labels


@pytest.fixture(scope="module", params=TRAINERS)
def classifier(request):
    features, labels = make_class_rows()
    return TRAINERS[request.param](features[:1000], labels[:1000])


def test_predictions_for_many_classes(classifier):
    features = make_class_rows()[0]
    expected = output(classifier, features, PROBABILITY).argmax(axis=1)
    actual, peak_bytes = measure_peak_bytes(
        lambda: LocalModel(classifier, DEFAULTS).predict(features)
    )
    assert (actual == expected).mean() > 0.999  # BLAS rounds by block size, which may flip a tie
    assert peak_bytes < MAX_PEAK_BYTES

    scoring = Scoring(pa.schema([(PREDICTION, pa.float64())]))
    batch = as_batch(as_fields(features)[1])
    blocks, peak_bytes = measure_peak_bytes(lambda: list(scoring(classifier, batch)))
    assert (np.concatenate([block.column(0) for block in blocks]) == expected).mean() > 0.999
    assert peak_bytes < MAX_PEAK_BYTES


def test_permutation_importances_for_many_classes(classifier):
    batch, problem = training_input(*make_class_rows(), classify=True)
    judge = Judge.of(classifier, weighted=False, with_curves=False)
    problem = replace(problem, schema=classifier.schema)
    scrambled_reports(partitioned(batch[:10], 1), problem, classifier, judge, 0)  # compiles kernels
    peak_bytes = measure_peak_bytes(
        lambda: scrambled_reports(partitioned(batch, 1), problem, classifier, judge, 0)
    )[1]
    assert peak_bytes < MAX_PEAK_BYTES


@pytest.mark.parametrize("family", ["linear", "forest"])
def test_contributions_come_in_blocks(family):
    features = sparse.random(ROW_COUNT, WIDTH, 0.02, "csr", random_state=0)
    model = TRAINERS[family](features[:100], features[:100].getnnz(axis=1) > 3)
    expected = output(model, features, CONTRIBUTIONS)
    scoring = Scoring(pa.schema([(CONTRIBUTIONS, pa.list_(pa.float64()))]))
    batch = as_batch(as_fields(features)[1])

    def compare_blocks():
        start = 0
        for block in scoring(model, batch):
            actual = block.column(0).flatten().to_numpy().reshape(len(block), -1)
            np.testing.assert_allclose(actual, expected[start : start + len(block)], atol=1e-12)
            start += len(block)
        return start

    row_count, peak_bytes = measure_peak_bytes(compare_blocks)
    assert row_count == ROW_COUNT
    assert peak_bytes < MAX_PEAK_BYTES


def test_network_with_wide_hidden_layer():
    features, labels = make_class_rows()
    model = network(features[:100], labels[:100], classify=False, hidden=(WIDTH,), epochs=1)[0]
    expected = output(model, features)
    actual, peak_bytes = measure_peak_bytes(
        lambda: model.predict_all(features, PREDICTION, DEFAULTS)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert peak_bytes < MAX_PEAK_BYTES
