"""Input past a limit is refused within 3 GB of address space and two minutes of processor time."""

import pytest

from tests.slow.test_installed import python

pytestmark = pytest.mark.slow

START = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
import numpy as np, pyarrow as pa
from scipy import sparse
from sparkml_ext._core.features.levels import LevelCounts, RowKeys
from sparkml_ext._core.metrics.groups import Groups
from sparkml_ext._core.metrics.tasks import RegressionTask
from sparkml_ext._core.predictor import Asked
from tests.local import forest, linear, network

def wide(width, rows=100):
    return sparse.csr_matrix((np.ones(rows), np.arange(rows), np.arange(rows + 1)), (rows, width))

def counting(rows):
    return np.arange(float(rows))

def count_ids(rows):
    counts, keys = LevelCounts("id"), RowKeys.from_rows([], np.zeros(10**5), None)
    for start in range(0, rows, 10**5):
        counts.update(pa.array(np.arange(start, start + 10**5)).cast(pa.string()), keys)

def evaluate_by_id(rows):
    columns = dict.fromkeys(["label", "prediction", "group0"], counting(rows))
    Groups(RegressionTask({"label": "y"})).update(pa.RecordBatch.from_pydict(columns))
"""
CASES = {
    "forest(wide(2**31 - 1), counting(100) % 2)": "the limit is 16,777,216",
    "linear(wide(2**24 + 1), counting(100) % 2)": "the limit is 16,777,216",
    "forest(counting(10**6)[:, None], counting(10**6) // 3)": "10,000 distinct values, the limit",
    "linear(wide(2**20, 10**6), counting(10**6) % 50)": "33,554,432 coefficients, the limit",
    "network(wide(2**20, 10**6), counting(10**6) % 2, hidden=(1000,))": "134,217,728",
    "forest(counting(10**5)[:, None], counting(10**5), False, trees=10**5)": "268,435,456",
    "forest(wide(2**20), counting(100) % 2).check(['contributions'], Asked())": "at most 10,000",
    "count_ids(10**9)": "5,000,000 distinct",
    "evaluate_by_id(10**7)": "100,000 groups, the limit",
}


@pytest.mark.parametrize("code", CASES, ids=range(len(CASES)))
def test_a_quick_clear_refusal(code):
    assert (
        CASES[code] in python("-c", START + code, check=False, OMP_NUM_THREADS="1").splitlines()[-1]
    )
