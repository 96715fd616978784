"""How far a linear stream's objective ends above the batch fit's. It needs no JVM."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from tests.generated.fitting import fit_predictor
from tests.generated.tables import Table
from tests.generated.test_streams import compute_margins, compute_objective
from tests.streams import create_estimator, learn_batches, split_table

BATCH_COUNT = 10
# Column count, whether the rows are sparse, row count, loss and regParam.
CASES = [
    *((20, False, 100_000, loss, 0.0) for loss in ("logistic", "hinge", "quantile", "huber")),
    (1000, False, 20_000, "logistic", 0.0),
    (20_000, True, 100_000, "squaredError", 0.01),
    (20_000, True, 100_000, "logistic", 0.01),
]


def generate_table(column_count, is_sparse, row_count, is_classification):
    random = np.random.default_rng(1)
    if is_sparse:
        indices = (random.random(20 * row_count) ** 4 * column_count).astype(int)
        entries = (np.ones(len(indices)), indices, 20 * np.arange(row_count + 1))
        features, scale = sparse.csr_matrix(entries, (row_count, column_count)), 0.4
        features.sum_duplicates()
    else:
        shared = random.normal(size=(row_count, 1)) / 2
        features = random.normal(size=(row_count, column_count)) + shared
        scale = 1.5 / column_count**0.5
    signal = features @ random.normal(size=column_count) * scale
    if is_classification:
        return Table([features], (signal + random.logistic(size=row_count) > 0) * 1.0, None, True)
    return Table([features], signal + random.normal(size=row_count), None, False)


def compute_penalized_objective(predictor, table, loss, reg):
    margins, features = compute_margins(predictor, table), table.features[0]
    if loss == "squaredError":
        value, reg = np.mean((margins[:, 0] - table.labels) ** 2) / 2, reg / table.labels.std()
    else:
        value = compute_objective(loss, margins, table, [0.0, 1.0])
    if not reg or not sparse.issparse(features):
        return value
    variances = np.ravel(features.power(2).mean(axis=0) - np.square(features.mean(axis=0)))
    return value + reg / 2 * variances @ predictor.one_hot.expand(predictor.coefficients)[:, 0] ** 2


def run_case(column_count, is_sparse, row_count, loss, reg):
    table = generate_table(column_count, is_sparse, row_count, loss in ("logistic", "hinge"))
    params = {"loss": loss, "regParam": reg} | ({"quantile": 0.9} if loss == "quantile" else {})
    best, constant = (
        compute_penalized_objective(fit_predictor("linear", rows, **params)[0], rows, loss, reg)
        for rows in (table, replace(table, features=[np.zeros(row_count)]))
    )
    cells = []
    for rows in (table, table.take_rows(np.argsort(table.labels, kind="stable"))):
        batches = split_table(rows, row_count // BATCH_COUNT)
        state = learn_batches(create_estimator("linear", table, **params), batches).knowledge
        excess = compute_penalized_objective(state.predictor, table, loss, reg) - best
        cells.append(f"{excess / constant:.2%}")
    shape = f"{row_count:,} × {column_count:,}{', sparse' if is_sparse else ''}"  # noqa: RUF001
    print(f"| {loss}, {shape} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    for case in CASES:
        run_case(*case)
