"""A table as the numeric matrix that scikit-learn and statsmodels take."""

import numpy as np


def build_design_matrix(table):
    """Return standardized columns: indicators for strings, and the weighted mean for NaN."""
    columns = []
    for values in table.features:
        if values.dtype == object:
            columns += [(values == level) * 1.0 for level in dict.fromkeys(values)]
        else:
            columns += list(values.reshape(table.row_count, -1).T)
    standardized = [np.zeros(table.row_count)]
    for values in columns:
        is_present = ~np.isnan(values)
        present = values[is_present]
        if len(present) and np.ptp(present) > 1e-13 * abs(present).max():
            mean = np.average(present, weights=table.row_weights[is_present])
            centered = np.where(is_present, values - mean, 0.0)
            standardized.append(centered / compute_deviation(centered, table.row_weights))
    return np.column_stack(standardized)


def compute_deviation(values, weights):
    return float(np.sqrt(np.cov(values, aweights=weights)))
