"""Default networks: early stopping, the validation split, weights and outliers."""

import numpy as np
import pytest
from sklearn import linear_model, metrics

from sparkml_ext._core.features.dataset import Examples
from sparkml_ext._core.neural.recipe import NetworkSettings
from sparkml_ext._training.neural import fit
from sparkml_ext._training.neural.preparation import prepare_input
from sparkml_ext._training.neural.validation import plan_validation_split
from sparkml_ext.classification import MultilayerPerceptronClassifier
from sparkml_ext.streaming import StreamingLearner
from tests.local import network, output, partitioned, training_input


def generate_noisy_rows(row_count, seed, feature_count=2):
    """Return features, classes with log odds 2a + b, and 2a + b with noise of deviation 0.5."""
    random = np.random.default_rng(seed)
    features = random.normal(size=(row_count, feature_count))
    signal = 2 * features[:, 0] + features[:, 1]
    classes = signal + random.logistic(size=row_count) > 0
    return features, classes, signal + random.normal(0, 0.5, row_count)


def prepare_rows(features, labels, classify=True, weights=None):
    batch, problem = training_input(features, labels, classify, weights, finite=True)
    return prepare_input(partitioned(batch, 2), problem)


def plan_split(features, labels, weights=None, **settings):
    data = prepare_rows(features, labels, True, weights)
    moments = data.statistics.features
    return plan_validation_split(NetworkSettings(**settings), data.dataset, moments, data.rule)


@pytest.mark.parametrize("row_count", [300, 3000])
def test_log_loss_on_noisy_labels_is_near_logistic_regression(row_count):
    features, labels, _ = generate_noisy_rows(row_count, 0, 10)
    test_features, test_labels, _ = generate_noisy_rows(5000, 1, 10)
    model, facts = network(features, labels)
    reference = linear_model.LogisticRegression(C=1e6).fit(features, labels)
    expected = metrics.log_loss(test_labels, reference.predict_proba(test_features))
    assert metrics.log_loss(test_labels, output(model, test_features)) < 1.08 * expected
    assert facts["stoppedBy"] == "validation"
    assert facts["bestIteration"] == 1 + np.argmin(facts["validationHistory"])


@pytest.mark.parametrize("as_weights", [False, True])
def test_copies_of_continuous_rows_do_not_leak(as_weights):
    random = np.random.default_rng(0)
    features, labels = random.normal(size=(600, 5)), random.random(600) < 0.5
    if as_weights:
        model, facts = network(features, labels, weights=np.full(600, 6))
    else:
        model, facts = network(np.tile(features, (6, 1)), np.tile(labels, 6))
    probabilities = output(model, random.normal(size=(2000, 5)))
    assert -np.log(probabilities).mean() < 0.72
    assert min(facts["validationHistory"]) > 0.66


def test_split_keeps_copies_together_and_divides_events():
    random = np.random.default_rng(0)
    features, labels = np.tile(random.normal(size=(2000, 3)), (2, 1)), np.arange(4000) % 2
    split = plan_split(features, labels, validation_fraction=0.25)
    shares = split.compute_shares(Examples(features, labels, None), random)
    np.testing.assert_array_equal(shares[:2000], shares[2000:])
    assert shares.mean() == pytest.approx(0.25, abs=0.03)

    cells, labels, weights = np.arange(40.0)[:, None] // 2, labels[:40], np.full(40, 1000.0)
    shares = plan_split(cells, labels, weights).compute_shares(
        Examples(cells, labels, weights), random
    )
    np.testing.assert_allclose(shares, 0.1, atol=0.04)


@pytest.mark.parametrize(
    ("row_count", "settings", "expected"),
    [
        (19, {}, None),
        (20, {}, (0.1, 10)),
        (20, {"validation_fraction": 0.4}, (0.4, 2)),
        (500, {}, (0.1, 3)),
        (2000, {}, (0.1, 1)),
        (2000, {"validation_fraction": 0.0}, None),
        (2000, {"epochs": 1}, None),
        (625_000, {}, (0.08, 1)),
    ],
)
def test_fraction_and_fold_count(row_count, settings, expected):
    split = plan_split(*generate_noisy_rows(row_count, 0)[:2], **settings)
    assert (split and (split.fraction, split.fold_count)) == expected


def test_small_input_is_refitted_on_all_rows(monkeypatch):
    """With a constant step, the refit is the fit that validates on other rows for as long."""
    features, labels, _ = generate_noisy_rows(1400, 0)
    settings = {"step_size": 0.001, "epochs": 3}
    model, facts = network(features, labels, **settings)
    assert facts["bestIteration"] == 3
    held_out = np.arange(2800) >= 1400
    expected = network(np.tile(features, (2, 1)), np.tile(labels, 2), held_out=held_out, **settings)
    np.testing.assert_allclose(model.weights, expected[0].weights, atol=1e-5)

    monkeypatch.setattr(fit, "MAX_REFIT_ROWS", 1399)
    model, facts = network(features, labels, **settings)
    shares = plan_split(features, labels).compute_shares(Examples(features, labels * 1, None), None)
    loss = metrics.log_loss(labels, output(model, features), sample_weight=shares[:, 0])
    assert loss == pytest.approx(min(facts["validationHistory"]), rel=1e-4)


def test_one_mislabelled_validation_row_has_a_bounded_loss():
    features = np.random.default_rng(0).normal(size=(2000, 2))
    labels = features[:, 0] > 0
    split = plan_split(features, labels)
    held_out = split.compute_shares(Examples(features, labels * 1, None), None)[:, 0] > 0
    clean_loss = network(features, labels, epochs=10)[1]["validationHistory"][-1]
    labels[np.argmax(features[:, 0] * held_out)] = False
    loss = network(features, labels, epochs=10)[1]["validationHistory"][-1]
    assert (loss - clean_loss) * held_out.sum() == pytest.approx(5 + np.log(2), abs=0.1)


@pytest.mark.parametrize("copy_count", [1, 8])
def test_truth_table_is_learned(copy_count):
    features, labels = np.array([[0, 0], [0, 1], [1, 0], [1, 1.0]]), np.array([0, 1, 1, 0])
    model = network(np.tile(features, (copy_count, 1)), np.tile(labels, copy_count))[0]
    np.testing.assert_allclose(output(model, features)[:, 1], labels, atol=0.05)


@pytest.mark.parametrize("row_count", [1, 2])
def test_split_without_training_rows_is_not_used(row_count):
    features, labels = np.arange(row_count)[:, None] + 0.5, np.arange(row_count) + 3.0
    model = network(features, labels, False, validation_fraction=0.5, epochs=5)[0]
    assert np.isfinite(output(model, features)).all()


def test_aggregated_rows_fit_like_expanded_rows():
    rates, cells = np.linspace(0.01, 0.1, 20), np.arange(40) // 2
    labels = np.arange(40) % 2 == 0
    counts = np.rint(1000 * np.where(labels, rates[cells], 1 - rates[cells])).astype(int)
    levels = np.array([f"cell {cell}" for cell in cells], object)
    aggregated = network([levels], labels, weights=counts)[0]
    expanded = network([levels.repeat(counts)], labels.repeat(counts))[0]
    for model in (aggregated, expanded):
        np.testing.assert_allclose(output(model, [levels[::2]])[:, 1], rates, atol=0.015)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_rare_heavy_rows_keep_their_weight(solver):
    """With balanced classes, the optimum's weighted mean probability is one half."""
    features, labels = np.random.default_rng(0).normal(size=(9000, 1)), np.arange(9000) < 20
    features[labels] += 1
    weights = np.where(labels, 9000 / 40, 9000 / 17_960)
    model = network(features, labels, weights=weights, solver=solver, epochs=12)[0]
    mean = np.average(output(model, features)[:, 1], weights=weights)
    assert mean == pytest.approx(0.5, abs=0.05)


def test_rare_levels_of_noise_do_not_hide_a_signal():
    features, _, labels = generate_noisy_rows(6000, 0)
    levels = np.array([f"id {code}" for code in np.random.default_rng(1).integers(0, 600, 6000)])
    model = network([features[:3000], levels[:3000]], labels[:3000], False)[0]
    errors = output(model, [features[3000:], levels[3000:]]) - labels[3000:]
    assert np.sqrt(np.mean(errors**2)) < 0.6


@pytest.mark.parametrize("case", ["classifier", "regressor", "label", "zero timestamp"])
def test_one_outlier_is_left_out(case):
    features, classes, labels = generate_noisy_rows(1500, 0)
    test_features, _, test_labels = generate_noisy_rows(2000, 1)
    if case == "zero timestamp":
        features, test_features = features + 1.7e9, test_features + 1.7e9
        features[0, 0] = 0
    elif case == "label":
        labels[0] = 1e9
    else:
        features[0, 0] = 99_999
    classify = case == "classifier"
    model, facts = network(features, classes if classify else labels, classify, epochs=15)
    assert facts["outlierRows"] == 1
    if classify:
        assert metrics.r2_score(
            1 / (1 + np.exp(-test_features @ [2, 1])), output(model, test_features)[:, 1]
        ) == pytest.approx(1, abs=0.02)
    else:
        assert np.sqrt(np.mean((output(model, test_features) - test_labels) ** 2)) < 0.55


def test_rare_and_heavy_tailed_values_are_not_outliers():
    random, indices = np.random.default_rng(0), np.arange(20_000)
    sentinels = np.where(indices % 20 == 0, 99_999, random.normal(size=20_000))
    rare_values = np.where(indices < 3, 1e6, 1.0)
    features = np.column_stack([sentinels, rare_values, random.lognormal(size=20_000)])
    claims = np.where(indices % 25 == 0, random.lognormal(size=20_000), 0)
    assert prepare_rows(features, claims, False).outlier_count == 0


def test_outlier_in_a_label_array_beside_categories():
    features, classes, labels = generate_noisy_rows(500, 0)
    labels = np.column_stack([labels, labels + 1000])
    columns = [np.where(classes, "a", "b"), features]
    assert prepare_rows(columns, labels, False).outlier_count == 0
    labels[0, 1], features[1, 1] = 1e9, -1e9
    assert prepare_rows(columns, labels, False).outlier_count == 2


def test_validation_fraction_is_refused_where_it_has_no_effect(tmp_path):
    estimator = MultilayerPerceptronClassifier(validationFraction=0.2)
    with pytest.raises(ValueError, match="Unset validationFraction"):
        StreamingLearner(estimator, tmp_path)
    with pytest.raises(ValueError, match="validationFraction or validationIndicatorCol, not both"):
        estimator.setValidationIndicatorCol("held")._network_settings()
