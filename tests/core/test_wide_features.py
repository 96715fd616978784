"""Linear models and networks on wide sparse vectors keep weights only for columns that occur."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from scipy import sparse

from sparkml_ext._core import records, storage
from sparkml_ext._core.features import selection
from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.moments import Statistics
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._display import describing
from sparkml_ext._export.mllib import native_of
from sparkml_ext._export.onnx import to_onnx
from sparkml_ext._ml import weight_layout
from tests.core.test_streams import course, streamed
from tests.local import linear, network, output

WIDTH = 2**15
USED_COUNT = 120


def make_rows(row_count, seed=0):
    """Return a compact matrix and labels. Later rows bring new columns, and column 0 occurs."""
    random = np.random.default_rng(seed)
    is_available = np.arange(USED_COUNT) < np.linspace(20, 2 * USED_COUNT, row_count)[:, None]
    values = random.uniform(1, 2, is_available.shape) * (random.random(is_available.shape) < 0.1)
    compact = sparse.csr_matrix(values * is_available)
    return compact, compact @ np.cos(np.arange(USED_COUNT)) + 0.1 * random.normal(size=row_count)


def get_used_columns(width):
    return np.arange(USED_COUNT) * ((width - 1) // (USED_COUNT - 1))


def spread_columns(compact, width=WIDTH):
    columns = get_used_columns(width)[compact.indices]
    return sparse.csr_matrix((compact.data, columns, compact.indptr), (compact.shape[0], width))


def make_levels(row_count):
    return np.array([f"level{row % (2 + row // 100)}" for row in range(row_count)], object)


def fit_linear(features, labels, **settings):
    return linear(features, labels, loss="squaredError", partitions=3, **settings)[0]


def fit_network(features, labels, **settings):
    settings = {"hidden": (8,), "epochs": 3} | settings
    return network(features, labels, classify=False, partitions=3, **settings)[0]


def fit_linear_stream(features, labels):
    return streamed(course(), features, labels, 150).knowledge.predictor


def fit_network_stream(features, labels):
    return streamed(course("network"), features, labels, 150).knowledge.predictor


BATCH_TRAINERS = [fit_linear, fit_network]
TRAINERS = [*BATCH_TRAINERS, fit_linear_stream, fit_network_stream]


@pytest.mark.parametrize("width", [WIDTH + 5, 2**24])
def test_selector_matches_scipy_indexing(width):
    random = np.random.default_rng(0)
    columns = np.unique([*range(100), *random.integers(0, width, 200), width - 1])
    compact = sparse.random(50, len(columns), 0.2, "csr", random_state=0)
    matrix = sparse.csr_matrix(
        (compact.data, columns[compact.indices], compact.indptr), (50, width)
    )
    is_kept = random.random(len(columns)) < 0.8
    actual = selection.ColumnSelector(columns[is_kept], width).apply(matrix)
    np.testing.assert_array_equal(actual.toarray(), compact.toarray()[:, is_kept])


@pytest.mark.parametrize("density", [1e-4, 0.02])
def test_statistics_match_scipy_for_any_batching(density):
    random = np.random.default_rng(0)
    entry_count = int(density * 200 * WIDTH)
    coordinates = (random.integers(0, 200, entry_count), random.integers(0, WIDTH, entry_count))
    matrix = sparse.csr_matrix((random.normal(size=entry_count), coordinates), (200, WIDTH))
    parts = [Statistics(True), Statistics(True)]
    for index in range(20):
        parts[index % 2].update(matrix[10 * index : 10 * index + 10], None, None)
    merged = pickle.loads(pickle.dumps(parts[0])).merge(parts[1])
    moments = merged.conclude(FeatureSchema((FeatureColumn("x", "vector", WIDTH),))).features
    assert (moments.selected_columns is None) == (density == 0.02)
    np.testing.assert_array_equal(moments.nonzero_columns, np.unique(matrix.indices))
    expected = matrix[:, selection.list_columns(moments.selected_columns, WIDTH)].toarray()
    np.testing.assert_allclose(
        moments.summarize_features(), [expected.mean(0), expected.std(0)], atol=1e-12
    )


@pytest.mark.parametrize("fit", BATCH_TRAINERS)
def test_wide_fit_equals_fit_on_the_used_columns(fit):
    (compact, labels), levels = make_rows(600), make_levels(600)
    wide_features = [levels, spread_columns(compact), levels]
    model = fit(wide_features, labels)
    expected = output(fit([levels, compact, levels], labels), [levels, compact, levels])
    np.testing.assert_allclose(output(model, wide_features), expected, atol=1e-5)
    assert model.one_hot.width == USED_COUNT + 2 * (len(set(levels)) + 1)
    all_names = model.one_hot.select(None).names()
    assert model.one_hot.names() == [all_names[column] for column in model.selected_columns]


def test_wide_linear_stream_with_growing_levels_matches_least_squares():
    (compact, labels), levels = make_rows(1500), make_levels(1500)
    labels, features = labels + 3 * (levels == "level5"), [levels, spread_columns(compact)]
    actual = output(fit_linear_stream(features, labels), features)
    design = np.column_stack([compact.toarray(), levels[:, None] == np.unique(levels)])
    expected = design @ np.linalg.lstsq(design, labels, rcond=None)[0]
    assert np.sqrt(np.mean((actual - expected) ** 2)) < 0.02


@pytest.mark.parametrize("loss", ["squaredError", "network"])
@pytest.mark.parametrize("starts_unselected", [False, True])
def test_wide_stream_continues_from_its_record(loss, starts_unselected, monkeypatch):
    compact, labels = make_rows(900)
    matrix, arrays = spread_columns(compact), {}
    with monkeypatch.context() as patch:
        if starts_unselected:  # as in a version 1 record
            patch.setattr(selection, "MAX_UNSELECTED_WIDTH", WIDTH)
        progress = streamed(course(loss), [matrix[:150]], labels[:150], 150)
    progress = records.unpack(records.pack(progress, arrays), arrays)
    progress = streamed(course(loss), [matrix[150:]], labels[150:], 150, progress=progress)
    model = progress.knowledge.predictor
    assert model.one_hot.width == USED_COUNT
    assert np.mean((output(model, matrix) - labels) ** 2) < 0.3 * labels.var()


@pytest.mark.parametrize("fit", TRAINERS)
def test_memory_does_not_depend_on_nominal_width(fit):
    compact, labels = make_rows(300)
    fit([make_levels(300), spread_columns(compact)], labels)  # compiles the kernels
    features = [make_levels(300), spread_columns(compact, 2**24)]
    tracemalloc.start()
    model = fit(features, labels)
    output(model, features)
    describing.sections(model, {}, {})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**24 * 4  # half of one float64 array of the nominal width
    assert len(pickle.dumps(model.drop_history())) < 100_000


@pytest.mark.parametrize("fit", BATCH_TRAINERS)
def test_loaded_dense_and_onnx_scores_agree_and_ignore_unseen_columns(fit):
    (compact, labels), levels = make_rows(300), make_levels(300)
    matrix = spread_columns(compact)
    model = fit([matrix, levels], labels)
    expected, rows = output(model, [matrix[:20], levels[:20]]), matrix[:20].toarray()
    rows[:, 1], rows[:, -2] = 5, np.nan
    loaded = storage.from_arrays(type(model), storage.to_arrays(model))
    for variant in (rows, sparse.csr_matrix(rows)):
        np.testing.assert_allclose(output(loaded, [variant, levels[:20]]), expected, atol=1e-5)
    session = onnxruntime.InferenceSession(to_onnx(model, None).SerializeToString())
    np.testing.assert_allclose(
        session.run(None, {"f0": rows, "f1": levels[:20]})[0], expected, atol=1e-4
    )


@pytest.mark.parametrize("fit", BATCH_TRAINERS)
def test_dense_rows_give_the_model_of_sparse_rows(fit):
    compact, labels = make_rows(60)
    matrix = spread_columns(compact)
    expected = output(fit(matrix, labels), matrix)
    np.testing.assert_allclose(output(fit(matrix.toarray(), labels), matrix), expected, atol=1e-4)


@pytest.mark.parametrize("fit", BATCH_TRAINERS)
def test_all_zero_vectors_predict_a_constant(fit):
    matrix = sparse.csr_matrix((50, WIDTH))
    assert output(fit(matrix, np.full(50, 7.0)), matrix) == pytest.approx(7)


@pytest.mark.parametrize("columns", [[5, 3], [0, WIDTH], [-1, 3]])
def test_invalid_stored_selection_is_rejected(columns):
    matrix = sparse.csr_matrix(([1.0, 2.0], [0, 9], [0, 1, 2]), (2, WIDTH))
    model = replace(fit_linear(matrix, np.arange(2.0)), selected_columns=np.array(columns))
    with pytest.raises(ValueError, match="selected_columns"):
        storage.from_arrays(type(model), storage.to_arrays(model))


def test_initial_linear_model_maps_to_new_columns():
    compact, labels = make_rows(600)
    matrix = spread_columns(compact)
    initial = fit_linear(matrix[:100], labels[:100])
    resumed = fit_linear(matrix, labels, initial=initial, max_iter=0)
    assert initial.one_hot.width < resumed.one_hot.width
    np.testing.assert_allclose(output(resumed, matrix), output(initial, matrix), atol=1e-8)


@pytest.mark.parametrize("from_weights", [False, True])
def test_initial_network_keeps_columns_that_the_new_rows_lack(from_weights):
    compact, labels = make_rows(600)
    matrix = spread_columns(compact)
    model = fit_network(matrix, labels)
    initial = weight_layout.build_weight_vector(model).toArray() if from_weights else model
    resumed = fit_network(matrix[:100], labels[:100], initial=initial, epochs=0)
    np.testing.assert_allclose(output(resumed, matrix), output(model, matrix), atol=1e-4)
    assert resumed.one_hot.width == USED_COUNT


@pytest.mark.parametrize("is_sparse", [False, True])
def test_public_weights_have_the_nominal_layout(is_sparse, monkeypatch):
    if is_sparse:
        monkeypatch.setattr(weight_layout, "MAX_DENSE_WEIGHTS", WIDTH)
    compact, labels = make_rows(300)
    matrix = spread_columns(compact)
    model = linear(matrix, np.digitize(labels, [-1, 1]), reg=0.1)[0]
    coefficients = weight_layout.build_coefficient_matrix(model.one_hot, model.coefficients.T)
    margins = matrix @ coefficients.toArray().T + model.intercepts
    np.testing.assert_allclose(margins, output(model, matrix, "rawPrediction"), atol=1e-12)
    exported = native_of(model, None, 0).row["coefficientMatrix"]
    np.testing.assert_array_equal(exported, coefficients.toArray())

    model = fit_network(matrix, labels)
    weights = weight_layout.build_weight_vector(model)
    first, last = model.nominal_shape.layers(weights.toArray())
    actual = np.maximum(matrix @ first[:-1] + first[-1], 0) @ last[:-1] + last[-1]
    np.testing.assert_allclose(actual[:, 0], output(model, matrix), atol=1e-4)
    assert hasattr(weights, "indices") == hasattr(coefficients, "rowIndices") == is_sparse


def test_nominal_layouts_beyond_the_limits_raise():
    compact, labels = make_rows(300)
    matrix = spread_columns(compact, 2**24)
    with pytest.raises(ValueError, match="weights would have length"):
        weight_layout.build_weight_vector(fit_network(matrix, labels, hidden=(128,), epochs=0))
    with pytest.raises(ValueError, match="MLlib cannot express this model: it would store"):
        native_of(linear(matrix, np.arange(300) % 9, max_iter=0)[0], None, 0)
