"""Networks: their gradients, their update rules, and the arithmetic of averaging."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets, metrics, model_selection, neural_network, preprocessing

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.encoder import Block
from sparkml_ext._core.neural.layers import ACTIVATIONS, Shape
from sparkml_ext._core.neural.optimizer import SOLVERS, Optimizer
from sparkml_ext._core.neural.worker import Worker
from sparkml_ext._training.neural.shards import Deal
from tests.local import messy, network, output, predictions, take

PLAIN = {"hidden": (5,), "solver": "sgd", "step_size": 0.3}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("classify", [True, False])
@pytest.mark.parametrize("dropout", [False, True])
def test_gradients_match_finite_differences(activation, classify, dropout):
    random, shape = np.random.default_rng(0), Shape((4, 5, 3, 3), (activation, "tanh"))
    labels = random.integers(0, 3, 9) if classify else random.normal(size=(9, 3))
    block, worker = (
        Block(random.normal(size=(9, 4)), labels, random.random(9)),
        Worker(shape, classify, None, 0, 9, True),
    )
    thin = (lambda size: np.random.default_rng(1).integers(0, 2, size) * 2.0) if dropout else None

    def at(weights):
        margins, backward = shape.forward(shape.layers(weights), block.features, thin)
        loss, slopes = worker.loss(margins, block)
        return loss, np.concatenate([gradient.ravel() for gradient in backward(slopes)])

    weights = random.normal(size=shape.size)
    differences = [
        (at(weights + h)[0] - at(weights - h)[0]) / 2e-6 for h in np.eye(shape.size) * 1e-6
    ]
    np.testing.assert_allclose(at(weights)[1], differences, atol=1e-6)


@pytest.mark.parametrize("solver", ["sgd", "nesterov", "adam"])
def test_update_rules_equal_scikit_learns(solver):
    random, rules = np.random.default_rng(0), neural_network._stochastic_optimizers
    expected = [random.normal(size=(3, 2))]
    peer = (
        rules.AdamOptimizer(expected, 0.1)
        if solver == "adam"
        else rules.SGDOptimizer(expected, 0.1, momentum=0.9 * (solver != "sgd"))
    )
    layer = [expected[0].astype(np.float32), *np.zeros((SOLVERS[solver], 3, 2), np.float32)]
    for step in range(1, 6):
        gradient = random.normal(size=(3, 2))
        Optimizer(SOLVERS[solver], 0.1, 0.9, 0.5).update(
            layer, np.arange(3), gradient.astype(np.float32), step * 1.0
        )
        peer.update_params(
            expected, [gradient + 0.5 * expected[0] * [[1], [1], [0]]]
        )  # the bias is spared
    np.testing.assert_allclose(layer[0], expected[0], atol=1e-5)


@pytest.mark.parametrize(("workers", "batch_size"), [(4, 250), (8, 5), (3, 7)])
def test_averaging_after_every_step_equals_one_machines_steps(workers, batch_size):
    features, signal = messy(1000)
    arguments = (features[:2], signal > 0, True, np.random.default_rng(0).random(1000) ** 4)
    settings = PLAIN | {"epochs": 2, "frequency": 1, "reg": 0.01, "validation_fraction": 0}
    one = network(*arguments, workers=1, batch_size=workers * batch_size, **settings)[0]
    many, facts = network(
        *arguments, [0, 3, 997], workers=workers, batch_size=batch_size, **settings
    )
    np.testing.assert_allclose(many.weights, one.weights, atol=1e-5)
    assert facts["rowsSeen"] == 2000
    assert (
        len(facts["computeSeconds"])
        == len(facts["exchangeSeconds"])
        == 2 * -(-1000 // (workers * batch_size))
    )


@pytest.mark.parametrize("rows", [1, 2, 150, 1000, 4096])
def test_a_deal_uses_each_row_once_and_fills_whole_batches(rows):
    deal = Deal.of(rows, 100, 3, 8, 2)
    places = np.concatenate([deal.places(0, rows // 3), deal.places(rows // 3, rows - rows // 3)])
    assert sorted(places) == list(range(rows))
    assert set(np.bincount(deal.pieces(places))[: -deal.workers]) <= {16}


def test_a_default_network_learns_a_large_sine():
    x = np.random.default_rng(0).uniform(-6, 6, (2000, 1))
    y = 1000 * np.sin(x[:, 0]) + 5000
    assert metrics.r2_score(y, predictions(network(x, y, False)[0], x)) > 0.95


def test_several_outputs():
    x = np.random.default_rng(0).normal(size=(1000, 2))
    y = np.c_[x[:, 0] * x[:, 1] * 1e6, abs(x[:, 0]) * 1e-3, np.full(1000, 7.0)]
    fitted = output(network(x, y, False)[0], x)
    assert metrics.r2_score(y[:, :2], fitted[:, :2]) > 0.97
    np.testing.assert_allclose(fitted[:, 2], 7)


@pytest.mark.parametrize(
    "settings",
    [
        {"workers": 2},
        {"workers": 8},
        {"solver": "nesterov", "dropout": 0.2},
        {"average_moments": False},
    ],
)
def test_accuracy_on_rows_sorted_by_label_matches_scikit_learn(settings):
    x, held_out, y, truth = model_selection.train_test_split(
        *datasets.load_digits(return_X_y=True), random_state=0
    )
    scale, order = preprocessing.StandardScaler().fit(x).transform, np.argsort(y)
    peer = (
        neural_network.MLPClassifier(random_state=0).fit(scale(x), y).score(scale(held_out), truth)
    )
    model = network(x[order], y[order], partitions=8, **settings)[0]
    assert (predictions(model, held_out) == truth).mean() > peer - 0.015


@pytest.mark.parametrize("classify", [True, False])
@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_divergence_raises(classify, solver):
    features, signal = messy(500)
    with pytest.raises(DataError, match=r"diverged.*stepSize=1e\+06"):
        network(features[:1], (signal > 0) * 1.0, classify, solver=solver, step_size=1e6, epochs=5)


def test_early_stopping_keeps_the_best_weights():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 20))
    y, held_out = x[:, 0] + random.normal(size=400) > 0, np.arange(400) % 2 == 0
    model, facts = network(x, y, held_out=held_out)
    assert facts["stoppedBy"] == "validation"
    assert metrics.log_loss(y[held_out], output(model, x[held_out])) == pytest.approx(
        min(facts["validationHistory"]), rel=1e-4
    )


def test_a_warm_start_is_the_same_function_on_other_rows():
    features, signal = messy(1500)
    first = network(features, signal, False, epochs=3)[0]
    complete = np.flatnonzero(~np.isnan(features[0]).any(axis=1))[:200]
    some = take(features, complete)
    again = network(some, signal[complete] * 3 + 5, False, initial=first, epochs=0)[0]
    np.testing.assert_allclose(output(again, some), output(first, some), atol=1e-3)


def test_wide_sparse_rows():
    columns = np.random.default_rng(0).integers(0, 50, 2000) * 20_000
    x = sparse.csr_matrix((np.ones(2000), columns, np.arange(2001)), (2000, 2**20))
    y = columns % 60_000 == 0
    assert (predictions(network(x, y, hidden=(8,), epochs=5)[0], x) == y).all()
