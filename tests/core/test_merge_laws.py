"""Every state that crosses tasks gives the same result for any split of the rows and any order."""

import pickle
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest

from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.labels import ClassTotals
from sparkml_ext._core.features.levels import LevelCounts, RowKeys
from sparkml_ext._core.features.moments import Statistics
from sparkml_ext._core.local_runner import LocalRunner
from sparkml_ext._core.optim.sums import Sums
from sparkml_ext._core.tree.sample import ValueSample


def filled(state, *arguments):
    state.update(*arguments)
    return state


def moments_of(found):
    return [
        *found.features.compute_means_and_deviations(),
        *found.labels.compute_means_and_deviations(),
        found.products.about(np.full(4, 1e6)),
    ]


# For each: how a state is made of features and weights, and what is read from it.
STATES = {
    "statistics": (lambda x, w: filled(Statistics(True), x, w * 2, w), moments_of),
    "sample": (
        lambda x, w: filled(ValueSample(2, False), x, w, w),
        lambda s: list(s.distributions()),
    ),
    "classes": (
        lambda x, w: filled(ClassTotals("y"), pa.array(x[:, 1] > 0), w),
        lambda s: [[s.weights[False], s.weights[True]]],
    ),
    "levels": (
        lambda x, w: filled(
            LevelCounts("c"),
            pa.array((w * 5000).astype(int).astype(str)),
            RowKeys.from_rows([x], w, 3 * w),
        ),
        lambda s: [
            list(map(int, s.levels(FeatureColumn("c", "category", declared_categorical=True))))
        ],
    ),
    "sums": (lambda x, w: Sums(total=w @ x), lambda s: [s["total"]]),
}


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("seed", range(4))
def test_any_split_and_order(name, seed):
    (make, read), random = STATES[name], np.random.default_rng(seed)
    x = (random.normal(size=(12_000, 3)) + np.array([1e6, 0, 0])) * (
        random.random((12_000, 3)) < [1, 0.5, 0.001]
    )
    w = random.random(12_000)
    pieces = np.split(random.permutation(12_000), np.unique([1, *random.integers(2, 12_000, 9)]))
    for merge in (lambda a, b: a.merge(b), lambda a, b: b.merge(a)):
        states = (pickle.loads(pickle.dumps(make(x[own], w[own]))) for own in pieces)
        for found, expected in zip(read(reduce(merge, states)), read(make(x, w)), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-8)


def test_results_larger_than_a_job_may_return_come_in_pieces():
    runner, items = LocalRunner(), [[np.arange(n)] * 2 for n in (0, 500, 3)]
    runner.result_bytes = 1000
    found = runner.blocks(items).collect(at_most=10_000)
    assert [array.tolist() for array in found] == [array.tolist() for own in items for array in own]
