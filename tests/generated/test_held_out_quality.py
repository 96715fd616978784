"""On default params, a model learns much of what scikit-learn's forest learns."""

import numpy as np
import pytest
from hypothesis import given, settings
from sklearn.ensemble import RandomForestRegressor

from tests import local
from tests.generated.design_matrix import build_design_matrix
from tests.generated.fitting import fit_predictor
from tests.generated.tables import table_specs

RESTRICTIONS = {"weights": ["none", "integer", "tiny"], "row_counts": [2000]}


@pytest.mark.parametrize("family", ["forest", "network"])
@settings(max_examples=8)
@given(
    spec=table_specs(True, labels=["binary", "multiclass"], **RESTRICTIONS)
    | table_specs(False, labels=["normal", "offset", "tiny", "huge"], **RESTRICTIONS)
)
def test_held_out_error_is_near_reference_forest(family, spec):
    table = spec.build_table()
    is_held_out = np.isin(np.arange(table.row_count), np.arange(1000, 2000))  # none has a copy
    training, held_out = table.take_rows(~is_held_out), table.take_rows(is_held_out)
    predictor = fit_predictor(family, training)[0]
    outputs = local.output(predictor, held_out.features).reshape(held_out.row_count, -1)

    targets = table.labels[:, None]
    if table.is_classification:
        targets = (targets == np.array(predictor.classes.values)) * 1.0
    mean, scale = targets[~is_held_out].mean(axis=0), targets.std(axis=0).max()
    targets, outputs = (targets - mean) / scale, (outputs - mean) / scale
    ranks = np.column_stack(
        [np.unique(column, return_inverse=True)[1] for column in build_design_matrix(table).T]
    )
    reference = RandomForestRegressor(20, min_samples_leaf=20, random_state=0)
    reference.fit(ranks[~is_held_out], targets[~is_held_out].squeeze())
    reference_outputs = reference.predict(ranks[is_held_out]).reshape(outputs.shape)

    # Capped, because a network extrapolates on a held-out outlier.
    error, reference_error, prior_error = (
        np.minimum((values - targets[is_held_out]) ** 2, 16).mean()
        for values in (outputs, reference_outputs, 0.0)
    )
    assert error <= (reference_error + prior_error) / 2 + 0.05 * prior_error
