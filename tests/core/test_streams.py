"""Learning from batches, and the records that make each count once, without a JVM."""

import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.linear.recipe import LinearSettings
from sparkml_ext._core.neural.recipe import NetworkSettings
from sparkml_ext._reports.classification import ClassificationReport
from sparkml_ext._reports.regression import RegressionReport
from sparkml_ext._training.stream.contract import StreamStateError
from sparkml_ext._training.stream.learn import Course, Progress
from sparkml_ext._training.stream.lease import Lease
from sparkml_ext._training.stream.linear import LinearMethod
from sparkml_ext._training.stream.network import NetworkMethod
from sparkml_ext._training.stream.store import KEPT_RECORDS, Store
from sparkml_ext._training.stream.writer import DSTREAM, QUERY, Writer
from tests.local import linear, messy, output, partitioned, predictions, take, training_input


def course(loss="squaredError", half_life=None, **settings):
    method = (
        NetworkMethod(NetworkSettings())
        if loss == "network"
        else LinearMethod(LinearSettings(loss, **settings))
    )
    return Course(method, half_life, window=5)


def advancer(course, features, labels, classify=False, **problem):
    batch, problem = training_input(features, labels, classify, finite=True, **problem)
    return lambda progress: course.advance(progress, partitioned(batch, 2), problem)


def streamed(course, features, labels, size, classify=False, progress=None):
    progress = progress or Progress()
    for start in range(0, len(labels), size):
        own = slice(start, start + size)
        progress = advancer(course, take(features, own), labels[own], classify)(progress)
    return progress


def line(rows, seed=0):
    return np.random.default_rng(seed).uniform(0, 10, rows)


def test_slope_and_intercept_need_no_initial_weights():
    x = line(200)
    model = streamed(course(), [x], 2 * x + 10, 20).knowledge.predictor
    assert (model.coefficients.item(), model.intercepts.item()) == pytest.approx((2, 10), abs=0.01)


def test_a_half_life_follows_a_flipped_slope():
    x = line(2000)
    y = np.where(np.arange(2000) < 1000, 2, -2) * x
    slopes = [
        streamed(course(half_life=h), [x], y, 50).knowledge.predictor.coefficients.item()
        for h in (100, None)
    ]
    assert slopes == pytest.approx([-2, np.polyfit(x, y, 1)[0]], abs=0.02)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    "loss", ["squaredError", "huber", "quantile", "poisson", "logistic", "hinge"]
)
def test_a_stream_ends_close_to_a_batch_fit(loss, wide, monkeypatch):
    for module in ("_training.linear.objective", "_training.stream.quadratics")[: 2 * wide]:
        monkeypatch.setattr(f"sparkml_ext.{module}.MAX_NEWTON_WEIGHTS", 0)
    features, signal = messy(6000)
    classify = loss in ("logistic", "hinge")
    features = [features[0] * 100 + 1e4, features[1]]
    y = np.digitize(signal, [0, 1]) if classify else np.exp(signal / 4) * 1000
    settings = {"loss": loss, "reg": 1e-4 * classify, "quantile": 0.9}
    model = streamed(course(**settings), features, y, 100, classify).knowledge.predictor
    reached, best = (
        linear(features, y, **settings, **s)[1]["objectiveHistory"][-1]
        for s in ({"initial": model, "max_iter": 0}, {})
    )
    if loss == "huber":  # whose objective depends on a scale that is not in the model
        reached, best = (
            abs(output(m, features) - y).mean() for m in (model, linear(features, y, **settings)[0])
        )
    assert reached == pytest.approx(best, rel=1e-4 if loss == "squaredError" and not wide else 0.02)


@pytest.mark.parametrize("loss", ["logistic", "hinge", "network"])
def test_late_categories_and_classes_are_learned_and_appended(loss):
    random = np.random.default_rng(0)
    early, late = random.choice(["m", "n"], 1000), random.choice(["a", "m", "n"], 600)
    names = np.concatenate([["n"] * 20, early, late])
    progress = streamed(course(loss), [names, line(len(names))], np.char.upper(names), 20, True)
    model = progress.knowledge.predictor
    assert model.classes.values == ("N", "M", "A")
    assert predictions(model, [np.array(list("amn")), np.ones(3)]).tolist() == list("AMN")
    total, recent = ClassificationReport(progress.total), ClassificationReport(progress.recent)
    assert (total.numInstances, recent.accuracy) == (1600, 1)
    assert 100 <= recent.numInstances <= 200
    assert 0.9 < total.accuracy < 1
    assert total.areaUnderROC > 0.9


def test_whole_labels_keep_indexing_the_probabilities():
    labels = np.array([2, 2, 0, 2, 5, 0, 200, 1])
    classes = streamed(course("logistic"), [line(8)], labels, 2, True).knowledge.predictor.classes
    assert classes.values == (0, 1, 2, 3, 4, 5, 200)


@pytest.mark.parametrize("loss", ["logistic", "hinge", "network"])
@pytest.mark.parametrize("classes", [2, 3])
def test_whole_labels_may_arrive_in_any_order(loss, classes):
    x = line(1000)
    x[:20] = 9.9
    y = (x * classes // 10).astype(int)
    model = streamed(course(loss), [x], y, 20, True).knowledge.predictor
    # Against the rest, a line cannot single out the middle class.
    assert (predictions(model, [x]) == y).mean() > (0.65 if loss == "hinge" else 0.9)


def test_a_feature_that_is_missing_at_first_is_learned():
    x = line(2000)
    late = np.where(np.arange(2000) < 50, np.nan, x + 1000)
    model = streamed(course(), [late], 2 * x, 50).knowledge.predictor
    assert model.coefficients.item() == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
@pytest.mark.parametrize("first", [1, 2, 50])
def test_a_first_batch_that_is_fitted_exactly_does_not_freeze_the_model(loss, first):
    x = line(3000)
    y = 10 + 2 * x + np.random.default_rng(1).normal(size=3000)
    start = streamed(course(loss), [x[:first]], y[:first] * (first < 50), first)
    model = streamed(course(loss), [x], y, 50, progress=start).knowledge.predictor
    assert model.coefficients.item() == pytest.approx(2, abs=0.15)


def test_an_outlying_label_does_not_stop_a_network():
    x = line(10_000)
    y = np.where(np.arange(10_000) == 9000, 1e4, x)
    assert streamed(course("network"), [x], y, 50).rows == 10_000


def test_a_network_learns_a_curve():
    x = line(8000)
    progress = streamed(course("network"), [x], 1000 * np.sin(x / 2) + 5000, 100)
    assert RegressionReport(progress.recent).r2 > 0.95


def test_each_batch_is_scored_before_it_is_learned():
    x, y = line(60), line(60, 1)
    first = streamed(course(), [x[:30]], y[:30], 30)
    expected = metrics.mean_absolute_error(y[30:], output(first.knowledge.predictor, [x[30:]]))
    assert first.total is None
    assert RegressionReport(streamed(course(), [x], y, 30).total).mae == pytest.approx(expected)


def test_an_empty_or_skipped_batch_changes_nothing():
    before = streamed(course(), [line(9)], line(9, 1), 9)
    assert advancer(course(), [np.empty(0)], np.empty(0))(before) == before
    skipped = advancer(course(), [np.ones(1)], np.array([np.nan]), skip_invalid=True)(before)
    assert skipped == replace(before, skipped_rows=1)


class Driver:
    """Stands in for Spark: it logs a batch's offsets, then hands the batch to a writer."""

    def __init__(self, path, loss="squaredError", source=QUERY, new_stream=False, contract=None):
        self.store, self.course, self.contract = (
            Store(str(path)),
            course(loss),
            contract or {"features": ["x"]},
        )
        self.writer = Writer.begin(self.store, source, new_stream, self.contract)

    def run(self, *batches, spoil=0.0):
        for batch in batches:
            self.store.write(f"offsets/offsets/{batch}", b"")
            advance = advancer(self.course, [line(20, batch)], line(20, batch + 100) + spoil)
            self.writer.learn(batch, self.contract, advance)
        return self.store.latest().progress


def weights_of(progress):
    return np.concatenate(
        [array.ravel() for array in progress.knowledge.predictor.state()[1].values()]
    )


@pytest.mark.parametrize("loss", ["squaredError", "quantile", "network"])
@pytest.mark.parametrize("cut", [0, 10, -1, None])
def test_a_crash_while_storing_or_before_the_commit(tmp_path, loss, cut):
    unbroken = Driver(tmp_path / "a", loss).run(*range(6))
    Driver(tmp_path / "b", loss).run(*range(4))
    newest = max((tmp_path / "b/model").iterdir())
    newest.write_bytes(newest.read_bytes()[:cut])
    recovered = Driver(tmp_path / "b", loss).run(3, 4, 5)
    np.testing.assert_array_equal(weights_of(recovered), weights_of(unbroken))
    assert (recovered.rows, recovered.total.rows) == (120, 100)
    assert len(list((tmp_path / "b/model").iterdir())) == KEPT_RECORDS


def test_a_recovered_dstream_replays_several_batches(tmp_path):
    assert Driver(tmp_path, source=DSTREAM).run(10, 20, 30, 20, 30, 50).rows == 80


def test_a_new_dstream_learns_batches_at_earlier_times(tmp_path):
    Driver(tmp_path, source=DSTREAM).run(10, 20, 30)
    assert Driver(tmp_path, source=DSTREAM).run(20, 30).rows == 100


def test_a_recovered_dstream_refuses_an_earlier_clock(tmp_path):
    driver, future = Driver(tmp_path, source=DSTREAM), round(1000 * (time.time() + 3600))
    driver.run(future)
    with pytest.raises(StreamStateError, match=r"The clock is 3\d+ s earlier"):
        driver.run(future - 3_600_000)


def test_a_slow_writer_replaces_no_newer_record(tmp_path):
    driver = Driver(tmp_path)
    driver.run(0)
    stale = driver.store.latest()
    driver.run(1, 2)
    with pytest.raises(StreamStateError, match="Another stream has begun"):
        driver.store.append(replace(stale, number=stale.number + 1))
    assert (driver.store.numbers(), driver.run().rows) == ([3, 2, 1], 60)


def test_columns_may_be_reordered_but_change_only_with_a_new_stream(tmp_path):
    def start(kinds, **options):
        contract = {"features": list(kinds), "kinds of features": list(kinds.values())}
        return Driver(tmp_path, contract=contract, **options)

    start({"x": "number", "y": "category"}).run(0)
    start({"y": "category", "x": "number"})
    with pytest.raises(StreamStateError, match=r"add or drop columns .* newStream=True"):
        start({"x": "number", "z": "number"})
    with pytest.raises(StreamStateError, match=r"column 'y' of the kind category, but .* number"):
        start({"x": "number", "y": "number"}, new_stream=True)
    start({"x": "number", "z": "number"}, new_stream=True)
    assert start({"x": "number", "z": "number"}).run(0, 1).rows == 40


@pytest.mark.parametrize("target", ["feature", "label"])
def test_a_huge_value_is_an_invalid_row(target):
    x, y = line(20), line(20, 1)
    (x if target == "feature" else y)[3] = -1e200
    with pytest.raises(DataError, match=r"'(f0|y)' has 1 huge \(beyond 1e150\) value"):
        advancer(course(), [x], y)(Progress())
    progress = advancer(course(), [x], y, skip_invalid=True)(Progress())
    assert (progress.rows, progress.skipped_rows) == (19, 1)


def test_lost_offsets_are_never_passed_over(tmp_path):
    Driver(tmp_path).run(0)
    shutil.rmtree(tmp_path / "offsets")
    with pytest.raises(StreamStateError, match="newStream=True"):
        Driver(tmp_path)
    assert Driver(tmp_path, new_stream=True).run(0, 1).rows == 60
    assert Driver(tmp_path, new_stream=True).run(1).rows == 60
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(StreamStateError, match="Spark is at batch 2"):
        Driver(tmp_path).run(2)


def test_a_bad_batch_spares_the_stored_model(tmp_path):
    driver = Driver(tmp_path)
    before = driver.run(0)
    for spoil, message in [(np.nan, "20 NaN"), (np.arange(20) * 1e200, "beyond 1e150")]:
        with pytest.raises(DataError, match=message):
            driver.run(1, spoil=spoil)
    np.testing.assert_array_equal(weights_of(driver.run()), weights_of(before))


def test_other_features_and_second_writers_are_refused(tmp_path):
    first = Driver(tmp_path)
    first.run(0)
    with pytest.raises(
        StreamStateError, match=r"trained with features \['x'\], but this stream has \['y'\]"
    ):
        Driver(tmp_path, contract={"features": ["y"]})
    lease = Lease(first.store)
    for spelling in (str(tmp_path), f"{tmp_path}/."):
        with pytest.raises(StreamStateError, match="Another stream is training"):
            Lease(Store(spelling))
    lease.release()
    Driver(tmp_path)
    with pytest.raises(StreamStateError, match="Another stream has begun"):
        first.run(1)


def test_least_squares_remembers_a_large_batch_exactly():
    x, noise = line(40_000), np.random.default_rng(1).normal(size=40_000)
    x[1::3] *= 5  # which a sample of every third row would misjudge
    y = np.where(np.arange(40_000) < 20_000, 2, -1) * x + noise
    model = streamed(course(), [x], y, 20_000).knowledge.predictor
    assert model.coefficients.item() == pytest.approx(np.polyfit(x, y, 1)[0], rel=1e-5)
