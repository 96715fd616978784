"""What the kernels need to know of the params and the data, in fixed-point units."""

from typing import NamedTuple

import numpy as np

from sparkml_ext._core.jit import frozen, helper

# The channels of a histogram cell, and of a node's totals. From FIRST_OUTPUT on comes the weight
# of each class, or the weighted sum of the label.
COUNT, WEIGHT, FIRST_OUTPUT = 0, 1, 2


class Rules(NamedTuple):
    bin_counts: np.ndarray  # (columns,)
    categorical: np.ndarray  # (columns,)
    zeros: np.ndarray  # (columns,) the bin of zero
    channels: int
    regression: bool
    weighted: bool
    entropy: bool
    columns_per_node: int
    max_depth: int
    min_count: int  # of each child
    min_weight: float
    # A split that leaves a child fewer rows than `small_count` must gain `small_gain`. Each is a
    # fixed share of the root's, so a growing tree has a bounded number of leaves.
    small_count: int
    small_gain: float
    min_gain: float  # for each unit of the node's weight
    gain_scale: float  # keeps recorded gains within float32
    bag_noise: float  # the factor by which bagging and copies inflate the variance of a mean
    residual_shares: np.ndarray  # (columns,) of the label's variance, within a column's levels
    label_variance: float  # of all rows; for classes, the Gini impurity
    # Squares are summed as floats. These shrink them to integers whose sums stay exact.
    weight_square_scale: float
    label_square_scale: float
    square_limit: float  # labels are clipped to this in those sums

    def frozen(self) -> "Rules":
        return Rules._make(frozen(v) if isinstance(v, np.ndarray) else v for v in self)


@helper
def may_split(totals: np.ndarray, outputs: np.ndarray, depth: int, rules: Rules) -> bool:
    """False if the node's totals alone make it a leaf. They are zero outside `outputs`."""
    if depth >= rules.max_depth or totals[COUNT] < 2 * rules.min_count:
        return False
    if not rules.regression:
        impurity = 0.0
        for channel in outputs:
            if totals[channel] == totals[WEIGHT]:
                return False
            if totals[channel] and totals[COUNT] < 2 * rules.small_count:
                share = totals[channel] / totals[WEIGHT]
                impurity += totals[channel] * (-np.log2(share) if rules.entropy else 1 - share)
        if totals[COUNT] < 2 * rules.small_count and impurity < rules.small_gain:
            return False
    return len(rules.bin_counts) > 0
