"""Columns that are constant up to rounding, columns with large offsets, and tiny magnitudes."""

import numpy as np
import pytest

from sparkml_ext._core.features.moments import Moments, Statistics
from sparkml_ext._core.features.scaling import Scaling
from tests.core.test_streams import course, streamed
from tests.local import linear, network, output

ROW_COUNT = 1000
TRAINERS = {
    "linear": lambda x, y: linear(x, y, loss="squaredError", partitions=2)[0],
    "huber": lambda x, y: linear(x, y, loss="huber", partitions=2)[0],
    "network": lambda x, y: network(x, y, classify=False, partitions=2, epochs=30)[0],
    "linear stream": lambda x, y: streamed(course(), x, y, 100).knowledge.predictor,
    "network stream": lambda x, y: streamed(course("network"), x, y, 100).knowledge.predictor,
}


def make_rounded_constant(value, dtype=np.float64):
    quantities = np.random.default_rng(1).uniform(1, 100, ROW_COUNT).astype(dtype)
    column = (quantities * dtype(value) / quantities).astype(np.float64)
    assert len(np.unique(column)) > 1
    return column


def make_line():
    random = np.random.default_rng(0)
    x = random.normal(size=ROW_COUNT)
    return x, 3 * x + 10 + 0.1 * random.normal(size=ROW_COUNT)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    ("value", "dtype"), [(0.19, np.float64), (0.19, np.float32), (1.9e17, np.float64)]
)
def test_column_constant_up_to_rounding_has_no_effect(trainer, value, dtype):
    x, y = make_line()
    model = TRAINERS[trainer]([x, make_rounded_constant(value, dtype)], y)
    scored_values = np.array([value, value * 0.2 / 0.19, np.float32(value)])
    actual = output(model, [np.zeros(3), scored_values])
    assert actual == pytest.approx(10, abs=0.4)
    assert np.ptp(actual) < 1e-2


@pytest.mark.parametrize("is_stream", [False, True])
def test_rounded_constant_acts_as_exact_constant_without_intercept(is_stream):
    x, y = make_line()
    coefficients = []
    for column in (make_rounded_constant(0.19), np.full(ROW_COUNT, 0.19)):
        if is_stream:
            model = streamed(course(intercept=False), [x, column], y, 100).knowledge.predictor
        else:
            model = linear([x, column], y, loss="squaredError", intercept=False)[0]
        coefficients.append(model.coefficients.ravel())
    np.testing.assert_allclose(*coefficients, rtol=1e-6)
    assert coefficients[0] == pytest.approx([3, 10 / 0.19], rel=0.01)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    ("offset", "step"), [(1.7e9, 1e-3), (1.7e9, 128), (1.7e12, 1), (1.7e15, 1), (1.7e18, 1e5)]
)
def test_epoch_times_with_small_variation_are_learned(trainer, offset, step):
    steps = np.random.default_rng(0).integers(0, 10, ROW_COUNT).astype(float)
    times = offset + step * steps
    errors = output(TRAINERS[trainer]([times], steps), [times]) - steps
    assert np.sqrt(np.mean(errors**2)) < 0.4


@pytest.mark.parametrize("value_scale", [1, 1e-200, 1e140])
@pytest.mark.parametrize("weight_scale", [1, 1e-200, 1e200])
def test_moments_match_numpy_at_extreme_magnitudes(value_scale, weight_scale):
    random = np.random.default_rng(0)
    values = random.normal(3, size=(300, 2)) * (random.random((300, 2)) < [1, 0.3])
    weights, parts = random.uniform(0.5, 2, 300), [Moments(), Moments()]
    for index, rows in enumerate(np.split(np.arange(300), 4)):
        parts[index % 2].update(values[rows] * value_scale, weights[rows] * weight_scale)
    moments = parts[0].merge(parts[1])
    means, deviations = moments.summarize_features()
    np.testing.assert_allclose(means / value_scale, np.average(values, 0, weights))
    variances = np.diag(np.cov(values.T, aweights=weights))
    np.testing.assert_allclose(
        (deviations / value_scale) ** 2 * moments.sample_correction, variances
    )
    scaled = Scaling.of(moments, centre=True).apply(values * value_scale)
    np.testing.assert_allclose(np.average(scaled**2, 0, weights), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("feature_scale", "label_scale", "weight_scale", "has_products"),
    [(1, 1, 1e-200, True), (1e-200, 1, 1, False), (1, 1e-200, 1, False), (1e-80, 1, 1e-200, False)],
)
def test_underflowed_products_are_discarded(feature_scale, label_scale, weight_scale, has_products):
    (x, y), statistics = make_line(), Statistics(with_products=True)
    statistics.update(x[:, None] * feature_scale, y * label_scale, np.full(len(y), weight_scale))
    assert (statistics.products is not None) == has_products


@pytest.mark.parametrize("trainer", TRAINERS)
def test_tiny_features_are_learned(trainer):
    x, y = make_line()
    errors = output(TRAINERS[trainer]([x * 1e-200], y), [x * 1e-200]) - y
    assert np.sqrt(np.mean(errors**2)) < 0.4


def test_network_learns_tiny_labels_with_tiny_weights():
    x, y = make_line()
    model = network([x], y * 1e-200, False, np.full(ROW_COUNT, 1e-200), epochs=30)[0]
    assert np.sqrt(np.mean((output(model, [x]) * 1e200 - y) ** 2)) < 0.4


def test_stored_moments_without_ranges_continue():
    old_values, new_values = np.array([5.0, 7, 12]), np.array([1.0, 20])
    table = np.array([[5.0, 3, 3, 2 + 7, 4 + 49, 0], [2, 3, 3, 0, 0, 0]])
    moments = Moments(rows=3, weight=3.0, weight_squares=3.0, table=table)
    moments.update(np.column_stack([new_values, [2, 2]]), np.ones(2))
    values = np.append(old_values, new_values)
    np.testing.assert_allclose(
        moments.summarize_features(), [[values.mean(), 2], [values.std(), 0]]
    )
    assert moments.sample_correction == pytest.approx(5 / 4)
