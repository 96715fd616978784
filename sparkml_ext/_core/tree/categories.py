"""The order in which a category's levels are cut, and the guard against splits made by chance.

The best of all subsets of many levels gains much even on noise. A split is therefore discounted
by what noise would give, unless it only separates levels that are each beyond chance.

In all helpers `cells` is one column's histogram, `order` lists its filled bins, and `keys` is
float64 scratch space beside `order`.
"""

import numpy as np

from sparkml_ext._core.hashing import combine
from sparkml_ext._core.jit import helper
from sparkml_ext._core.tree.class_lists import ClassLists
from sparkml_ext._core.tree.histogram import HIGHEST, LOWEST, WEIGHT_SQUARES, estimate_variance
from sparkml_ext._core.tree.label_statistics import UNGUARDED_LEVELS
from sparkml_ext._core.tree.rules import COUNT, WEIGHT, Rules

_GUARD_DEVIATIONS = 2.0  # by which a column must beat chance
_OUTLIER_LOG_ODDS = 3.0  # against any level of a noise column counting as outlying
_POWER_ITERATIONS = 2


@helper
def sum_between_levels(
    cells: np.ndarray, order: np.ndarray, totals: np.ndarray, outputs: np.ndarray, sums: np.ndarray
) -> tuple[int, float]:
    """Return the channel that varies most between levels, and all channels' sum of squares."""
    used, scale = 1 if len(outputs) == 2 else len(outputs), 1 / totals[WEIGHT]
    for k in range(used):
        sums[k] = 0.0
    for level in order:
        weight = float(cells[level, WEIGHT])
        for k in range(used):
            excess = cells[level, outputs[k]] - totals[outputs[k]] * scale * weight
            sums[k] += excess * excess / weight
    best, between = 0, 0.0
    for k in range(used):
        best = k if sums[k] > sums[best] else best
        between += sums[k]
    return outputs[best], between * len(outputs) / used


@helper
def sum_between_listed_levels(
    cells: np.ndarray,
    order: np.ndarray,
    totals: np.ndarray,
    outputs: np.ndarray,
    lists: ClassLists,
    sums: np.ndarray,
) -> tuple[int, float]:
    """`sum_between_levels` from the listed cells. `sums` is scratch space, by channel."""
    for channel in outputs:
        sums[channel] = -(float(totals[channel]) ** 2) / totals[WEIGHT]
    for level in order:
        scale = 1 / cells[level, WEIGHT]
        for channel in lists.channels[lists.starts[level] : lists.stops[level]]:
            sums[channel] += float(cells[level, channel]) ** 2 * scale
    best, between = outputs[0], 0.0
    for channel in outputs:
        best = channel if sums[channel] > sums[best] else best
        between += sums[channel]
    return best, between


@helper
def average_levels(cells: np.ndarray, order: np.ndarray, channel: int, keys: np.ndarray) -> None:
    """Write each level's mean of one channel to `keys`."""
    for index in range(len(order)):
        keys[index] = cells[order[index], channel] / cells[order[index], WEIGHT]


@helper
def project_levels(
    cells: np.ndarray,
    order: np.ndarray,
    totals: np.ndarray,
    outputs: np.ndarray,
    lists: ClassLists,
    first_channel: int,
    direction: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Write to `keys` the levels' class shares along about their first principal component.

    `direction` is scratch space, by channel. The iteration starts near `first_channel`.
    """
    for channel in outputs:
        noise = combine(np.uint64(totals[WEIGHT]), channel) / 2.0**64 - 0.5
        direction[channel] = noise + (channel == first_channel)
    for iteration in range(_POWER_ITERATIONS + 1):
        mean = 0.0
        for channel in outputs:
            mean += totals[channel] * direction[channel] / totals[WEIGHT]
        for index in range(len(order)):
            level, total = order[index], 0.0
            for listed in lists.channels[lists.starts[level] : lists.stops[level]]:
                total += cells[level, listed] * direction[listed]
            keys[index] = total / cells[level, WEIGHT] - mean
        if iteration == _POWER_ITERATIONS:
            break
        for channel in outputs:
            direction[channel] = 0.0
        for index, level in enumerate(order):
            for listed in lists.channels[lists.starts[level] : lists.stops[level]]:
                direction[listed] += cells[level, listed] * keys[index]


@helper
def sort_levels(order: np.ndarray, keys: np.ndarray) -> None:
    """A Shell sort: it needs no memory and compiles far faster than numba's own sorts."""
    gap = len(order)
    while gap > 1:
        gap = max(1, gap * 3 // 8) | 1
        for index in range(gap, len(order)):
            key, level, target = keys[index], order[index], index
            while target >= gap and keys[target - gap] > key:
                keys[target], order[target] = keys[target - gap], order[target - gap]
                target -= gap
            keys[target], order[target] = key, level


@helper
def _estimate_row_noise(totals: np.ndarray, spread: np.ndarray, rules: Rules) -> float:
    """Return the variance of a weighted sum, for each unit of weight and of label variance."""
    row_weight = totals[WEIGHT] / totals[COUNT]
    if rules.weighted:
        mean_square = spread[WEIGHT_SQUARES] / rules.weight_square_scale / totals[WEIGHT]
        row_weight = max(row_weight, mean_square)
    return row_weight * rules.bag_noise


@helper
def estimate_trust(
    column: int,
    between: float,
    level_count: int,
    totals: np.ndarray,
    spread: np.ndarray,
    outputs: np.ndarray,
    rules: Rules,
) -> float:
    """Return the share of `between` that chance does not explain.

    With no signal, that sum of squares is about the noise times a chi-squared variable.
    """
    squares = cubes = 0.0
    for channel in outputs:
        share = totals[channel] / totals[WEIGHT]
        squares, cubes = squares + share * share, cubes + share * share * share
    if rules.regression:
        variance, concentration = estimate_variance(totals, spread, rules), 1.0
    else:  # the class indicators' covariance: its trace, and its norm relative to that
        variance = max(1 - squares, 1e-12)
        concentration = min(np.sqrt(max(squares - 2 * cubes + squares**2, 0.0)) / variance, 1.0)
    variance = min(variance, rules.residual_shares[column] * max(variance, rules.label_variance))
    degrees = level_count - 1
    expected = degrees + _GUARD_DEVIATIONS * np.sqrt(2.0 * degrees) * concentration
    phase_in = 1 - UNGUARDED_LEVELS / (rules.bin_counts[column] - 1)
    chance = variance * _estimate_row_noise(totals, spread, rules) * expected * phase_in
    return 1.0 - chance / between if between > chance else 0.0


@helper
def sort_outlying_levels(
    cells: np.ndarray,
    order: np.ndarray,
    channel: int,
    totals: np.ndarray,
    spread: np.ndarray,
    rules: Rules,
    keys: np.ndarray,
) -> tuple[int, int]:
    """Move levels whose mean is beyond chance to the ends of `order`. Return each end's count.

    Bernstein's inequality bounds chance, since it also holds for rare classes and long tails.
    """
    mean = totals[channel] / totals[WEIGHT]
    variance, lowest, highest = mean * (1 - mean), 0.0, 1.0
    if rules.regression:
        variance = estimate_variance(totals, spread, rules)
        lowest, highest = spread[LOWEST], spread[HIGHEST]
    tail = _estimate_row_noise(totals, spread, rules) * (np.log(len(order)) + _OUTLIER_LOG_ODDS)
    low_count = high_count = 0
    for index in range(len(order)):
        weight = float(cells[order[index], WEIGHT])
        excess = cells[order[index], channel] - mean * weight
        largest = highest - mean if excess > 0 else mean - lowest
        is_outlying = excess * excess > 2 * tail * (weight * variance + largest * abs(excess) / 3)
        keys[index] = excess / weight * is_outlying
        low_count += keys[index] < 0
        high_count += keys[index] > 0
    if low_count + high_count:
        sort_levels(order, keys)
    return low_count, high_count
