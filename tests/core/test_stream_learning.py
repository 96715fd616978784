"""No single batch decides what a stream learns: levels, classes, outliers, warm starts."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse, special
from sklearn import metrics

from sparkml_ext._core import storage
from sparkml_ext._core.errors import DataError
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._training.stream import sampling
from tests import local
from tests.generated.fitting import fit_predictor
from tests.generated.tables import Table
from tests.streams import create_estimator, create_model, learn_batches, split_table, store_and_load


def name_levels(codes):
    return np.array([f"level {code}" for code in codes], object)


def generate_line(row_count, slope=2.0, seed=0, noise=1.0):
    random = np.random.default_rng(seed)
    x = random.normal(size=row_count)
    return Table([x], slope * x + 10 + noise * random.normal(size=row_count), None, False)


def generate_classes(row_count, slope=2.0, seed=0):
    random = np.random.default_rng(seed)
    x, z = random.normal(size=(2, row_count))
    return Table(
        [x, z], (random.random(row_count) < special.expit(slope * x + z)) * 1.0, None, True
    )


def learn_table(family, table, batch_size, progress=None, half_life=None, names=None, **params):
    estimator = create_estimator(family, table, **params)
    return learn_batches(estimator, split_table(table, batch_size), progress, half_life, names)


def predict(progress, features):
    return local.output(progress.knowledge.predictor, features)


def compute_loss(predictor, table):
    outputs = local.output(predictor, table.features)
    if table.is_classification:
        return metrics.log_loss(table.labels, outputs[:, np.argsort(predictor.classes.values)])
    return np.sqrt(np.mean((outputs - table.labels) ** 2))


@pytest.mark.parametrize("batch_size", [256, 100])
def test_levels_that_occur_once_in_each_batch_are_learned(batch_size):
    random, stores = np.random.default_rng(0), np.tile(np.arange(256), 20)
    labels = random.normal(size=256)[stores] + random.normal(size=len(stores))
    table = Table([name_levels(stores)], labels, None, False)
    expected = local.output(fit_predictor("linear", table, tol=1e-12)[0], table.features)
    actual = predict(learn_table("linear", table, batch_size), table.features)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("half_life", [None, 60])
def test_the_commonest_or_recent_levels_are_kept(half_life, monkeypatch):
    monkeypatch.setattr("sparkml_ext._core.features.levels.MAX_LEVELS", 50)
    # Early levels have 3 rows and later ones 2, but the last recurs once in each batch.
    codes = np.r_[np.repeat(np.arange(50), 3), np.repeat(np.arange(50, 350), 2)]
    codes[500::20] = 999
    table = Table([name_levels(codes)], (codes == 999) * 5.0, None, False)
    progress = learn_table("linear", table, 20, half_life=half_life)
    levels = progress.knowledge.predictor.schema.columns[0].levels
    assert len(levels) <= 50
    assert ("level 0" in levels, "level 349" in levels) == (not half_life, bool(half_life))
    assert predict(progress, [name_levels([999])]) == pytest.approx(5, abs=0.3)


def remove_history(model):
    model._predictor = model._predictor.drop_history()
    return model


@pytest.mark.parametrize("has_history", [True, False])
@pytest.mark.parametrize("loss", ["squaredError", "huber", "quantile"])
@pytest.mark.parametrize("batch_size", [1, 10])
def test_initial_model_outweighs_a_few_rows(loss, has_history, batch_size):
    model = create_model("linear", generate_line(100_000), loss=loss)
    model = model if has_history else remove_history(model)
    table = generate_line(10, slope=-5, seed=1)
    progress = learn_table("linear", table, batch_size, loss=loss, initialModel=model)
    assert predict(progress, [np.array([0.0, 1.0])]) == pytest.approx([10, 12], abs=0.05)
    assert progress.total.rows == 10


@pytest.mark.parametrize("has_history", [True, False])
@pytest.mark.parametrize("loss", ["squaredError", "huber", "quantile", "logistic", "hinge"])
def test_initial_model_counts_as_its_rows(loss, has_history):
    generate = generate_classes if loss in ("logistic", "hinge") else generate_line
    history, recent = generate(12_000, 2.0), generate(6000, 1.6, seed=1)
    params = {"loss": loss, "regParam": 0.01}
    model = create_model("linear", history, **params)
    model = model if has_history else remove_history(model)
    actual = learn_table("linear", recent, 1000, initialModel=model, **params).knowledge.predictor
    features = list(map(np.append, history.features, recent.features))
    both = replace(history, features=features, labels=np.append(history.labels, recent.labels))
    expected = fit_predictor("linear", both, **params)[0]
    tolerance = 1e-6 if loss == "squaredError" and has_history else 0.04
    assert actual.coefficients == pytest.approx(expected.coefficients, abs=tolerance)


@pytest.mark.parametrize("family", ["linear", "network"])
@pytest.mark.parametrize("has_history", [True, False])
def test_initial_model_keeps_levels_and_columns_that_the_stream_has_not_shown(family, has_history):
    random = np.random.default_rng(0)
    codes, x = random.integers(20, size=5000), random.normal(size=5000)
    table = Table(
        [name_levels(codes), x, (codes > 15) * x], codes + x + (codes > 15) * x, None, False
    )
    model = create_model(family, table)
    expected = local.output(model._predictor, table.features)
    model = model if has_history else remove_history(model)
    rows = table.take_rows(np.flatnonzero(codes == 3)[:4])
    actual = predict(learn_table(family, rows, 2, initialModel=model), table.features)
    np.testing.assert_allclose(actual, expected, atol=0.1)


def test_history_is_saved_with_the_model_and_checked():
    predictor = create_model("linear", generate_classes(500))._predictor
    arrays = storage.to_arrays(predictor)
    history = storage.from_arrays(Linear, arrays).history
    np.testing.assert_array_equal(
        history.memory.past.curvature, predictor.history.memory.past.curvature
    )
    name = next(name for name, array in arrays.items() if array.shape == (3, 3))
    with pytest.raises(ValueError, match="history does not match 2 columns"):
        storage.from_arrays(Linear, arrays | {name: np.eye(2)})


@pytest.mark.parametrize(
    ("row_count", "half_life", "expected_slope"),
    [(10, None, 2), (5000, None, -1.5), (5000, 300, -5)],
)
def test_initial_network_counts_as_its_rows(row_count, half_life, expected_slope):
    model = create_model("network", generate_line(5000))
    table = generate_line(row_count, slope=-5, seed=1)
    progress = learn_table("network", table, 200, half_life=half_life, initialModel=model)
    x = np.linspace(-1.5, 1.5, 20)
    slope = np.polyfit(x, predict(progress, [x]), 1)[0]
    assert slope == pytest.approx(expected_slope, abs=1.5 if expected_slope == -1.5 else 0.4)


@pytest.mark.parametrize("rows_per_class", [600, 6000])
def test_classes_may_arrive_one_after_another(rows_per_class):
    labels = np.repeat([0.0, 1.0, 2.0], rows_per_class)
    centers = np.array([[0, 0], [3, 0], [0, 3]])[labels.astype(int)]
    table = Table(
        [centers + np.random.default_rng(0).normal(size=centers.shape)], labels, None, True
    )
    actual = learn_table("linear", table, rows_per_class // 6).knowledge.predictor
    expected = fit_predictor("linear", table)[0]
    assert compute_loss(actual, table) < compute_loss(expected, table) + 0.005


def test_network_stays_bounded_while_a_flag_is_inactive():
    random = np.random.default_rng(0)
    x, flag = random.normal(size=8000), (random.random(8000) < 0.5) * (np.arange(8000) < 500) * 1.0
    table, progress = Table([x, flag], 10 + x + 5 * flag, None, False), None
    for batch in split_table(table, 1000):
        progress = learn_table("network", batch, 100, progress, half_life=200)
        assert predict(progress, [np.zeros(1), np.ones(1)]) == pytest.approx(15, abs=1.5)


@pytest.mark.parametrize("outlier_row", [3, 2000, 5500])  # in the sample for long, or perhaps never
@pytest.mark.parametrize(
    ("family", "params", "value", "target"),
    [
        ("linear", {}, 999_999_999, "feature"),
        ("linear", {}, -999_999_999, "feature"),
        ("linear", {"loss": "hinge"}, -999_999_999, "feature"),
        ("network", {}, 999_999_999, "feature"),
        ("linear", {"loss": "quantile"}, 1e8, "label"),
        ("linear", {"loss": "huber"}, 1e8, "label"),
        ("network", {}, 1e9, "label"),
    ],
)
def test_stream_recovers_from_an_outlier(family, params, value, target, outlier_row):
    generate = generate_classes if target == "feature" else generate_line
    clean, table, test_table = generate(7000), generate(7000), generate(2000, seed=1)
    (table.features[0] if target == "feature" else table.labels)[outlier_row] = value
    actual, expected = (
        learn_table(family, rows, 500, **params).knowledge for rows in (table, clean)
    )
    assert (actual.outlier_count, expected.outlier_count) == (1, 0)
    if params.get("loss") == "hinge":
        assert actual.predictor.coefficients == pytest.approx(
            expected.predictor.coefficients, abs=0.05
        )
    else:
        losses = [compute_loss(state.predictor, test_table) for state in (actual, expected)]
        assert losses[0] < 1.03 * losses[1]


@pytest.mark.parametrize(("value", "outlier_count"), [(3000, 0), (10_000, 1)])
def test_linear_stream_leaves_out_only_values_a_thousand_ranges_away(value, outlier_count):
    table = generate_classes(2000)
    table.features[0][1500] = value
    assert learn_table("linear", table, 500).knowledge.outlier_count == outlier_count


@pytest.mark.parametrize("factor", [5, 50, 1e9])
@pytest.mark.parametrize("target", ["feature", "label"])
def test_network_recovers_from_a_bad_batch(target, factor):
    table = generate_line(3000)
    (table.features[0] if target == "feature" else table.labels)[2000:2100] *= factor
    predictor = learn_table("network", table, 100).knowledge.predictor
    assert compute_loss(predictor, generate_line(2000, seed=1)) < 1.25


def test_network_follows_a_lasting_change_of_scale():
    table = generate_line(4000)
    table.labels[2000:] *= 1000
    predictor = learn_table("network", table, 100).knowledge.predictor
    assert compute_loss(predictor, table.take_rows(slice(2000, None))) < 1250


def test_a_small_batch_of_many_integer_classes_is_learned():
    labels = np.r_[np.arange(200), np.arange(900) % 300, np.arange(200)] * 1.0
    table = Table([np.random.default_rng(0).normal(size=len(labels))], labels, None, True)
    progress = learn_table("linear", table, 200, maxIter=3)
    assert (progress.rows, len(progress.knowledge.predictor.classes.seen)) == (1300, 300)


def test_measurements_are_refused_as_classes_even_in_small_batches():
    with pytest.raises(DataError, match="use the regressor"):
        learn_table("linear", replace(generate_line(40), is_classification=True), 2, maxIter=1)


@pytest.mark.parametrize("family", ["linear", "network"])
@pytest.mark.parametrize("row_count", [2000, 6000])
def test_columns_may_be_reordered_added_and_dropped(family, row_count):
    random = np.random.default_rng(0)
    codes, other_codes = random.integers(5, size=(2, 2 * row_count))
    x, noise, added, slot = random.normal(size=(4, 2 * row_count)) + 100
    columns = {
        "x": x,
        "noise": noise,
        "store": name_levels(codes),
        "added": added,
        "region": name_levels(other_codes),
        "vector": slot[:, None],
    }
    labels = 2 * x + codes + (added + slot - 200) / 2 + (other_codes - 2) / 2

    def learn_columns(names, rows, progress):
        table = Table([columns[name.lower()] for name in names], labels, None, False)
        progress = progress and store_and_load(progress)[0]
        progress = learn_table(family, table.take_rows(rows), 200, progress, names=names)
        return progress, compute_loss(progress.knowledge.predictor, table)

    progress, first_error = learn_columns(["x", "noise", "store"], slice(row_count), None)
    middle, last = slice(row_count, row_count + 100), slice(row_count + 100, None)
    assert learn_columns(["STORE", "x", "noise"], middle, progress)[1] < 1.1 * first_error
    names = ["region", "store", "vector", "added", "x"]
    progress, error = learn_columns(names, middle, progress)
    assert error < 1.1 * first_error
    assert learn_columns(names, last, progress)[1] < 0.2 * first_error


@pytest.mark.parametrize("row_count", [3000, 20_000])
def test_balanced_class_weights_follow_all_rows(row_count):
    table = generate_classes(row_count)
    table = replace(table, labels=table.labels * (table.features[1] > 1))
    table, params = table.take_rows(np.argsort(table.labels)), {"classWeight": "balanced"}
    actual = learn_table("linear", table, row_count // 20, **params).knowledge.predictor
    expected = create_model("linear", table, **params)._predictor
    outputs = [local.output(predictor, table.features) for predictor in (actual, expected)]
    assert np.abs(outputs[0] - outputs[1]).mean() < 0.01


@pytest.mark.parametrize("column_count", [1023, 1024, 40_000])
def test_wide_least_squares_is_close_to_the_batch_fit(column_count, monkeypatch):
    monkeypatch.setattr("sparkml_ext._training.stream.linear.MAX_SAMPLE_SIZE", 3000)
    random, row_count = np.random.default_rng(0), 6000
    indices = (random.random(row_count * 5) ** 3 * column_count).astype(int)
    offsets = np.arange(row_count + 1) * 5
    matrix = sparse.csr_matrix((np.ones(len(indices)), indices, offsets), (row_count, column_count))
    matrix.sum_duplicates()
    labels = matrix @ random.normal(size=column_count) + random.normal(size=row_count)
    table = Table([matrix], labels, None, False).take_rows(np.argsort(labels))
    params = {"regParam": 0.1, "tol": 1e-9}
    actual = learn_table("linear", table, 2000, **params).knowledge.predictor
    expected = fit_predictor("linear", table, **params)[0]
    deviations = np.sqrt(np.ravel(matrix.power(2).mean(axis=0) - np.square(matrix.mean(axis=0))))

    def compute_objective(predictor):
        sizes = predictor.one_hot.expand(predictor.coefficients)[:, 0] * deviations
        return compute_loss(predictor, table) ** 2 + 0.1 * sizes @ sizes / labels.std()

    excess = (compute_objective(actual) - compute_objective(expected)) / labels.var()
    assert excess < (1e-9 if column_count <= 1023 else 0.05)


@pytest.mark.parametrize("partition_count", [1, 5])
def test_sample_weights_estimate_totals_without_bias(partition_count):
    random, estimates = np.random.default_rng(0), []
    table = generate_classes(400, slope=3)
    table = replace(table, weights=random.lognormal(size=400))
    batch, problem = local.training_input(table.features, table.labels, False, table.weights)
    for seed in range(100):
        sample = None
        for start in range(0, 400, 100):
            batches = local.partitioned(batch.slice(start, 100), partition_count).transform(
                lambda *arguments, number=400 * seed + start: sampling.add_sampling_fields(
                    problem, number, *arguments
                )
            )
            sample = sampling.Sampler(50, None, {}).draw(sampling.include_rows(batches, sample))[0]
        assert sample.num_rows == 50
        estimates.append(sample["weight"].to_numpy() @ sample["label"].to_numpy())
    assert np.mean(estimates) == pytest.approx(table.weights @ table.labels, rel=0.04)


def test_numeric_least_squares_retains_no_rows():
    assert learn_table("linear", generate_line(100), 50).knowledge.sample is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "half_life", "has_identifiers", "batch_count"),
    [("linear", None, False, 10_000), ("linear", None, True, 500), ("network", 1000, True, 500)],
)
def test_state_is_bounded(family, half_life, has_identifiers, batch_count, monkeypatch):
    monkeypatch.setattr("sparkml_ext._core.features.levels.MAX_LEVELS", 200)
    monkeypatch.setattr(sampling, "MAX_SAMPLE_BYTES", 1)  # which leaves the least sample size
    progress, sizes, row_count = None, [], 10_000
    for part in range(10):
        table = generate_classes(row_count, seed=part)
        identifiers = [name_levels(np.arange(row_count) + row_count * (part + 10))]
        table = replace(table, features=table.features + identifiers * has_identifiers)
        batch_size = 10 * row_count // batch_count
        progress = learn_table(family, table, batch_size, progress, half_life, maxIter=1)
        sizes.append(store_and_load(progress)[1])
    assert progress.knowledge.batches == batch_count
    assert max(sizes[5:]) < 1.2 * max(sizes[:5])
