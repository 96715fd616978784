"""A stream ends near the batch fit of its rows, however they are ordered and cut into batches."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import optimize, special

from sparkml_ext._core.predictor import PREDICTION, RAW
from tests import local
from tests.generated.fitting import fit_predictor
from tests.generated.tables import TableSpec, any_table_specs, sample_from, seeds, table_specs
from tests.streams import create_estimator, learn_batches, store_and_load

ROW_COUNTS = (60, 1000, 12_000)  # the last exceeds the retained sample


def get_first_values(table):
    values = table.features[0].reshape(table.row_count, -1)[:, 0]
    return values.astype(str) if values.dtype == object else values


def rank_with_noise(values, random):
    return np.argsort(np.argsort(values)) + random.normal(size=len(values)) * len(values) / 4


# Each gives the keys by which the rows are sorted.
ORDERS = {
    "shuffled": lambda table, random: random.random(table.row_count),
    "by_label": lambda table, random: table.labels,
    "by_feature": lambda table, random: get_first_values(table),
    "drifting": lambda table, random: rank_with_noise(table.labels, random),
}


@dataclass(frozen=True)
class StreamSpec:
    seed: int
    order: str
    cut_count: int

    def split_table(self, table):
        """Return batches of random sizes, among them empty ones and single rows."""
        random = np.random.default_rng(self.seed)
        indices = np.argsort(ORDERS[self.order](table, random), kind="stable")
        cuts = random.integers(table.row_count, size=self.cut_count)
        cuts = np.sort([*cuts, cuts[0], cuts[0] + 1, *range(1, random.integers(4))])
        return [table.take_rows(part) for part in np.split(indices, cuts)]


stream_specs = st.builds(StreamSpec, seeds, sample_from(ORDERS), st.sampled_from([1, 4, 12]))


def fit_both(table, stream, **params):
    """Return the predictors of the stream and of the batch fit."""
    progress = learn_batches(create_estimator("linear", table, **params), stream.split_table(table))
    assert progress.rows == np.count_nonzero(table.row_weights)
    return progress.knowledge.predictor, fit_predictor("linear", table, **params)[0]


def remove_outliers(spec, table):
    """Return the rows of nonzero weight, without the inserted outliers."""
    kinds = (kind for kind, _ in spec.columns)
    pairs = [*zip(kinds, table.features, strict=True), (spec.label, table.labels)]
    flags = [np.abs(values) >= 1000 for kind, values in pairs if kind == "outlier"]
    return table.take_rows(~np.any([table.row_weights == 0, *flags], axis=0))


def compute_margins(predictor, table):
    """Return (row_count, output_count). Classes are in sorted order."""
    if predictor.classes is None:
        return local.output(predictor, table.features, PREDICTION)[:, None]
    classes = predictor.classes
    positions = [classes.values.index(label) for label in sorted(classes.seen_values)]
    return local.output(predictor, table.features, RAW)[:, positions]


def compute_objective(loss, margins, table, classes):
    labels, weights = table.labels, table.row_weights
    if loss in ("logistic", "hinge"):
        is_label = labels[:, None] == np.array(classes)
        if loss == "hinge":
            losses = np.maximum(1 - np.where(is_label, margins, -margins), 0).sum(axis=1)
        else:
            scale = 0.5 if len(classes) == 2 else 1.0
            losses = -special.log_softmax(margins * scale, axis=1)[is_label]
        return np.average(losses, weights=weights)
    errors = labels - margins[:, 0]
    if loss == "poisson":
        return np.average(special.kl_div(labels, margins[:, 0]), weights=weights)
    if loss == "quantile":
        return np.average(np.maximum(0.9 * errors, -0.1 * errors), weights=weights)

    def compute_huber(log_scale):
        scale = np.exp(log_scale) * np.abs(errors).mean()
        return scale * (0.5 + np.average(special.huber(1.35, errors / scale), weights=weights))

    return optimize.minimize_scalar(compute_huber, bounds=(-20, 2), method="bounded").fun


@settings(max_examples=30)
@given(
    spec=table_specs(False, row_counts=ROW_COUNTS),
    stream=stream_specs,
    reg=st.sampled_from([None, 0.0]),
)
def test_least_squares_equals_the_batch_fit(spec, stream, reg):
    table = spec.build_table()
    predictors = fit_both(table, stream, regParam=reg, tol=1e-12)
    assert predictors[0].schema.levels() == predictors[1].schema.levels()
    table = table.take_rows(table.row_weights > 0)
    actual, expected = (compute_margins(predictor, table)[:, 0] for predictor in predictors)
    variance = np.cov(table.labels - np.median(table.labels), aweights=table.row_weights)
    difference = np.average((actual - expected) ** 2, weights=table.row_weights)
    assert difference <= 1e-10 * variance


LOSSES = {
    "logistic": table_specs(True, row_counts=ROW_COUNTS),
    "hinge": table_specs(True, row_counts=ROW_COUNTS),
    "huber": table_specs(False, row_counts=ROW_COUNTS),
    "quantile": table_specs(False, row_counts=ROW_COUNTS),
    "poisson": table_specs(False, labels=["count", "mostly_zero"], row_counts=ROW_COUNTS),
}


def measure_excess(loss, spec, stream, reg):
    """Return the stream's objective above the batch fit's, as a share of the constant model's."""
    table = spec.build_table()
    params = {"loss": loss, "regParam": reg} | ({"quantile": 0.9} if loss == "quantile" else {})
    predictors = fit_both(table, stream, **params)
    constant_table = replace(table, features=[np.zeros(table.row_count)])
    constant = fit_predictor("linear", constant_table, **params)[0]
    classes = sorted(constant.classes.seen_values) if constant.classes else None
    assume(classes is None or len(classes) > 1)

    def compare_on(rows):
        margins = [compute_margins(predictor, rows) for predictor in predictors]
        margins.append(
            compute_margins(constant, replace(rows, features=[np.zeros(rows.row_count)]))
        )
        actual, expected, unit = (compute_objective(loss, each, rows, classes) for each in margins)
        return (actual - expected) / unit

    # A stream may leave an outlier out, and is then judged on the other rows.
    candidates = (table.take_rows(table.row_weights > 0), remove_outliers(spec, table))
    return np.nanmin(list(map(compare_on, candidates)))


@pytest.mark.parametrize("loss", LOSSES)
@settings(max_examples=8)
@given(data=st.data(), stream=stream_specs, reg=st.sampled_from([None, 0.0]))
def test_objective_is_within_two_percent(loss, data, stream, reg):
    spec = data.draw(LOSSES[loss])
    # With about two rows a level, the shrinkage that these losses estimate has several solutions.
    if spec.row_count == 60 and loss in ("hinge", "huber", "quantile"):
        reg = 0.0
    assert measure_excess(loss, spec, stream, reg) <= 0.02


@settings(max_examples=1)
@given(st.none())
def test_separation_in_early_batches_does_not_stall_the_stream(_):
    columns = (("many_levels", 0.5), ("collinear", 0), ("mostly_zero", 0.05), ("near_constant", 0))
    spec = TableSpec(105, 1000, columns, "rare_positive", "from_one", "heavy_tail", True)
    assert measure_excess("logistic", spec, StreamSpec(105, "shuffled", 4), 0.0) <= 0.001


@settings(max_examples=1)
@given(st.none())
def test_rows_of_high_leverage_are_retained(_):
    spec = TableSpec(1, 12_000, (("heavy_tail", 0.5),), "count", None, "none", False)
    assert measure_excess("poisson", spec, StreamSpec(0, "by_feature", 4), None) <= 0.002


@pytest.mark.parametrize("family", ["linear", "network"])
@settings(max_examples=6)
@given(
    spec=any_table_specs(row_counts=(60, 6000)),
    stream=stream_specs,
    half_life=st.sampled_from([None, 3, 500]),
    data=st.data(),
)
def test_restart_and_replay_equal_the_unbroken_run(family, spec, stream, half_life, data):
    table = spec.build_table()
    estimator, batches = create_estimator(family, table), stream.split_table(table)
    restart = data.draw(st.integers(1, len(batches) - 1))
    stored = learn_batches(estimator, batches[:restart], half_life=half_life)
    loaded = store_and_load(stored)[0]
    unbroken = learn_batches(estimator, batches[restart:], stored, half_life)
    learn_batches(estimator, batches[restart : restart + 1], loaded, half_life)  # never committed
    restarted = learn_batches(estimator, batches[restart:], loaded, half_life)
    actual, expected = (
        local.output(progress.knowledge.predictor, table.features)
        for progress in (restarted, unbroken)
    )
    assert np.isfinite(actual).all()
    np.testing.assert_array_equal(actual, expected)
