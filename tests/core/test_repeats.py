"""Which identical rows count as separate events."""

from functools import partial

import numpy as np
import pytest
from scipy import sparse

from sparkml_ext._core.features.repeats import RepeatRule
from sparkml_ext._core.features.row_sample import RowSample
from sparkml_ext._training.reading import survey
from tests.local import partitioned, training_input


def flag_events(features, labels, classify=True, weights=None):
    batch, problem = training_input(features, labels, classify, weights)
    data = survey(partitioned(batch, 3), problem, partial(RowSample, classify))
    examples = data.dataset.examples(batch)
    rule = RepeatRule.from_sample(data.features, data.dataset)
    return rule.identify_rows(examples.features, examples.labels).are_events


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("copies", [3, 12])
@pytest.mark.parametrize("classify", [True, False])
def test_copies_of_continuous_rows_are_one_observation(width, copies, classify):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(1000, width)), random.normal(size=1000)
    labels = y > 0 if classify else y
    assert flag_events(x.repeat(copies, 0), labels.repeat(copies), classify).mean() < 0.01
    assert flag_events(x, labels, classify, np.full(1000, copies)).mean() < 0.01


@pytest.mark.parametrize("encoding", ["codes", "strings", "one-hot", "measurements"])
@pytest.mark.parametrize("noisy", [True, False])
@pytest.mark.parametrize("cell_count", [20, 200])
def test_rows_in_discrete_cells_are_events(encoding, noisy, cell_count):
    random = np.random.default_rng(0)
    cells = np.arange(20_000) % cell_count
    features = {
        "codes": [cells],
        "strings": [cells.astype(str).astype(object) + "x"],
        "one-hot": sparse.identity(cell_count, format="csr")[cells],
        "measurements": random.normal(size=(cell_count, 4))[cells],
    }[encoding]
    labels = random.random(len(cells)) < 0.1 if noisy else cells % 2
    assert flag_events(features, labels).all()


def test_each_row_is_judged_by_its_own_values():
    random = np.random.default_rng(0)
    amounts = random.normal(size=5000) * (np.arange(5000) < 1000)
    are_events = flag_events([amounts, random.integers(0, 4, 5000)], random.random(5000) < 0.3)
    assert are_events[1000:].all() and are_events[:1000].mean() < 0.01


def test_a_continuous_label_identifies_copies_in_discrete_cells():
    random = np.random.default_rng(0)
    x, y = random.integers(0, 100, 1000), random.normal(size=1000) * (np.arange(1000) >= 100)
    are_events = flag_events([x.repeat(3)], y.repeat(3), False)
    assert are_events[:300].all() and are_events[300:].mean() < 0.01


@pytest.mark.parametrize("row_count", [60, 600])
@pytest.mark.parametrize("classify", [True, False])
def test_events_do_not_depend_on_offsets_level_names_or_sparsity(row_count, classify):
    random = np.random.default_rng(0)
    numbers = np.round(random.normal(size=(row_count, 2)) * [3, row_count / 60])
    codes = random.geometric(0.15, row_count)
    labels = random.normal(size=row_count) > 1.5 if classify else random.normal(size=row_count)
    expected = flag_events([numbers, codes.astype(str).astype(object) + "x"], labels, classify)
    assert 0 < expected.mean() < 1
    for offset in (0, 1, -2, 1000):
        names = random.permutation(1000)[codes].astype(str).astype(object) + "x"
        for matrix in (numbers + offset, sparse.csr_matrix(numbers + offset)):
            np.testing.assert_array_equal(flag_events([matrix, names], labels, classify), expected)


@pytest.mark.parametrize("common", [0, -1, np.nan])
@pytest.mark.parametrize(("cell_rows", "is_mixed"), [(20, True), (150, False)])
def test_mixed_or_dominant_cell_holds_events(common, cell_rows, is_mixed):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(300, 3)), random.normal(size=300)
    x[:cell_rows] = common
    y[:cell_rows] *= is_mixed
    are_events = flag_events(x, y, False)
    assert are_events[:cell_rows].all() and not are_events[cell_rows:].any()


@pytest.mark.parametrize("common", [0, np.nan])
def test_common_cells_outside_the_sample_hold_events(common):
    random = np.random.default_rng(0)
    is_common = np.arange(100_000) < 50_000
    amounts = np.where(is_common, common, random.normal(size=100_000))
    names = random.choice(np.array(["a", "b", "c", None]), 100_000)
    are_events = flag_events([amounts, names], random.random(100_000) < 0.5)
    assert are_events[is_common].all() and are_events[~is_common].mean() < 0.01


def test_oversampled_rows_are_copies():
    x, y = np.random.default_rng(0).normal(size=(1000, 3)), np.arange(1000) < 10
    counts = np.where(y, 99, 1)
    assert not flag_events(x.repeat(counts, 0), y.repeat(counts)).any()
