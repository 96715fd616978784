"""The search for a node's best split. Every way of training calls this one.

A split is a cut in some order of the bins that hold rows: their own order for a number, the
order of their label means for a category. Gain is the fall in impurity times the node's weight.
"""

from typing import NamedTuple

import numpy as np

from sparkml_ext._core.hashing import combine
from sparkml_ext._core.jit import helper
from sparkml_ext._core.tree import categories
from sparkml_ext._core.tree.class_lists import ClassLists, needs_class_lists
from sparkml_ext._core.tree.histogram import HIGHEST, LOWEST, estimate_variance
from sparkml_ext._core.tree.label_statistics import UNGUARDED_LEVELS
from sparkml_ext._core.tree.nodes import numeric_rule, set_words
from sparkml_ext._core.tree.rules import COUNT, FIRST_OUTPUT, WEIGHT, Rules

_AMPLE_TRUST = 0.9  # beyond it, a search for outlying levels could gain next to nothing
_ROUNDING_ERROR = 1e-12  # relative, of running sums of floats

# The fields of `Search.best`.
GAIN, BEST_COLUMN, BEST_RULE = range(3)


class _CutOptions(NamedTuple):
    excluded_start: int | np.int64 = 0  # cuts that send from this many bins left
    excluded_stop: int | np.int64 = 0  # up to this many are not tried


_ANY_CUT = _CutOptions()


class Search(NamedTuple):
    """The best split of one node so far, and scratch space."""

    best: np.ndarray  # (3,) float64
    best_left: np.ndarray  # (channels,) its left child's totals, in the node's channels
    best_set: np.ndarray  # the bins that go right, if it is categorical
    order: np.ndarray  # the bins that hold rows, and one spare place
    means: np.ndarray  # beside `order`
    outputs: np.ndarray  # the channels that are not zero in this node
    left: np.ndarray  # (channels,) int64
    direction: np.ndarray  # (channels,) float64
    class_lists: ClassLists

    @classmethod
    def allocate(cls, rules: Rules) -> "Search":
        bins = int(rules.bin_counts.max(initial=1))
        return cls(
            np.zeros(3),
            np.zeros(rules.channels, np.int64),
            np.zeros(set_words(bins), np.uint32),
            np.zeros(bins + 1, np.int64),
            np.zeros(bins),
            np.zeros(rules.channels, np.int64),
            np.zeros(rules.channels, np.int64),
            np.zeros(rules.channels),
            ClassLists.allocate(rules),
        )


@helper
def labels_differ(totals: np.ndarray, spread: np.ndarray, rules: Rules) -> bool:
    """Return whether a regression's labels vary enough for a split to be possible."""
    if not rules.regression:
        return True
    if (
        totals[COUNT] < 2 * rules.small_count
        and spread[HIGHEST] - spread[LOWEST] < rules.square_limit
    ):
        if estimate_variance(totals, spread, rules) * totals[WEIGHT] < rules.small_gain:
            return False
    return spread[LOWEST] < spread[HIGHEST]


@helper
def begin(totals: np.ndarray, rules: Rules, search: Search) -> int:
    """Start on a node. Returns how many of `search.outputs` it has."""
    search.best[GAIN] = 0.0
    size = 0
    for channel in range(FIRST_OUTPUT, rules.channels):
        search.outputs[size], search.best_left[channel] = channel, 0
        size += rules.regression or totals[channel] > 0
    return size


@helper
def worth_splitting(totals: np.ndarray, rules: Rules, search: Search) -> bool:
    return search.best[GAIN] > 0 and search.best[GAIN] >= rules.min_gain * totals[WEIGHT]


@helper
def consider(
    column: int,
    cells: np.ndarray,
    size: int,
    totals: np.ndarray,
    spread: np.ndarray,
    outputs: np.ndarray,
    rules: Rules,
    search: Search,
) -> None:
    """Keep this column's best split if it beats the best so far.

    `cells` is the column's histogram, and `search.order[:size]` lists its filled bins. The caller
    fills `search.class_lists` if `needs_class_lists`.
    """
    if size < 2:
        return
    if rules.categorical[column]:
        _consider_categories(
            column, cells, search.order[:size], totals, spread, outputs, rules, search
        )
        return
    order = search.order[:size]
    gain, cut = _best_cut(cells, order, totals, outputs, rules, search.left, _ANY_CUT)
    if order[0] == 0 and size > 2:  # try the missing values on the right too
        search.order[size] = 0
        rotated = search.order[1 : size + 1]
        other_gain, other_cut = _best_cut(
            cells, rotated, totals, outputs, rules, search.left, _ANY_CUT
        )
        if other_gain > gain:
            gain, cut, order = other_gain, other_cut, rotated
    if gain > search.best[GAIN]:
        _record(column, gain, cells, order, cut, totals, outputs, rules, search)


@helper
def _consider_categories(
    column: int,
    cells: np.ndarray,
    order: np.ndarray,
    totals: np.ndarray,
    spread: np.ndarray,
    outputs: np.ndarray,
    rules: Rules,
    search: Search,
) -> None:
    """Try the best subset of all levels, discounted for chance; then the outlying levels alone."""
    means, lists, scratch = search.means, search.class_lists, search.direction
    is_listed = needs_class_lists(column, len(order), outputs, rules)
    if is_listed:
        channel, between = categories.sum_between_listed_levels(
            cells, order, totals, outputs, lists, scratch
        )
        categories.project_levels(cells, order, totals, outputs, lists, channel, scratch, means)
        categories.sort_levels(order, means)
    else:
        channel, between = categories.sum_between_levels(cells, order, totals, outputs, scratch)
        if len(outputs) > 2:
            _order_by_best_subset(cells, order, totals, outputs, rules, search.left)
        else:
            categories.average_levels(cells, order, channel, means)
            categories.sort_levels(order, means)
    trust = 1.0
    if len(cells) - 1 > UNGUARDED_LEVELS:
        trust = categories.estimate_trust(
            column, between, len(order), totals, spread, outputs, rules
        )

    options = _CutOptions(np.int64(0), np.int64(0))
    for attempt in range(2):
        if trust > 0:
            if is_listed:
                gain, cut = _find_listed_cut(
                    cells, order, totals, outputs, rules, search, options, attempt == 0
                )
            else:
                gain, cut = _best_cut(cells, order, totals, outputs, rules, search.left, options)
            if gain * trust > search.best[GAIN]:
                _record(column, gain * trust, cells, order, cut, totals, outputs, rules, search)
        if attempt or trust > _AMPLE_TRUST:
            break
        low_count, high_count = categories.sort_outlying_levels(
            cells, order, channel, totals, spread, rules, means
        )
        options = _CutOptions(low_count + 1, len(order) - high_count)
        trust = 1.0 if low_count + high_count else 0.0


@helper
def _best_cut(
    cells: np.ndarray,
    order: np.ndarray,
    totals: np.ndarray,
    outputs: np.ndarray,
    rules: Rules,
    left: np.ndarray,
    options: _CutOptions,
) -> tuple[float, int]:
    """The gain of the best cut, and how many bins of `order` it sends left."""
    weight = float(totals[WEIGHT])
    # Gini impurity is the summed variance of the class indicators, and two classes mirror each
    # other. So one formula serves both, and one output is enough for two classes.
    mirrored = len(outputs) == 2 and not rules.entropy
    used = 1 if mirrored else len(outputs)
    for k in range(used):
        left[k] = 0
    best, best_divisor, best_cut = 1e-12 * weight if rules.entropy else 0.0, 1.0, 0
    small_gain = rules.small_gain / (1 + mirrored)
    left_count = left_sum = 0
    for at in range(len(order) - 1):
        cell = np.uint64(order[at])
        left_count += cells[cell, COUNT]
        left_sum += cells[cell, WEIGHT]
        left_weight, right_weight = float(left_sum), float(totals[WEIGHT] - left_sum)
        score = 0.0
        for k in range(used):
            channel = np.uint64(outputs[k])
            left[k] += cells[cell, channel]
            part, whole = float(left[k]), float(totals[channel])
            if rules.entropy:
                score += _information(part, left_weight, whole, weight)
                score += _information(whole - part, right_weight, whole, weight)
            else:
                score += (part * weight - whole * left_weight) ** 2
        divisor = 1.0 if rules.entropy else left_weight * right_weight * weight
        if score * best_divisor <= best * divisor:
            continue
        is_large_gain = score >= small_gain * divisor
        if _is_allowed(at + 1, left_count, left_sum, is_large_gain, totals, rules, options):
            best, best_divisor, best_cut = score, divisor, at + 1
    return best / best_divisor * (1 + mirrored) if best_cut else 0.0, best_cut


@helper
def _find_listed_cut(
    cells: np.ndarray,
    order: np.ndarray,
    totals: np.ndarray,
    outputs: np.ndarray,
    rules: Rules,
    search: Search,
    options: _CutOptions,
    prefers_balance: bool,
) -> tuple[float, int]:
    """`_best_cut` from `search.class_lists`. Each side's sum of class terms is kept up to date."""
    weight, left, entropy = float(totals[WEIGHT]), search.left, rules.entropy
    lists, left_terms, right_terms = search.class_lists, 0.0, 0.0
    for channel in outputs:
        left[channel] = 0
        right_terms += _compute_class_term(totals[channel], entropy)
    node_terms, impurity = right_terms, _compute_impurity(right_terms, weight, entropy)
    best_preference, best_gain, best_cut = 0.0, 0.0, 0
    left_count = left_sum = 0
    for index in range(len(order) - 1):
        level = order[index]
        left_count += cells[level, COUNT]
        left_sum += cells[level, WEIGHT]
        for listed in lists.channels[lists.starts[level] : lists.stops[level]]:
            before, total = left[listed], totals[listed]
            left[listed] = after = before + cells[level, listed]
            left_terms += _compute_class_term(after, entropy) - _compute_class_term(before, entropy)
            right_terms += _compute_class_term(total - after, entropy)
            right_terms -= _compute_class_term(total - before, entropy)
        left_weight, right_weight = float(left_sum), float(totals[WEIGHT] - left_sum)
        gain = preference = (
            impurity
            - _compute_impurity(left_terms, left_weight, entropy)
            - _compute_impurity(right_terms, right_weight, entropy)
        )
        if prefers_balance:  # where levels determine classes, all cuts gain alike
            preference *= np.sqrt(4 * left_weight * right_weight) / weight
        error = _ROUNDING_ERROR * (weight + node_terms / (1.0 if entropy else right_weight))
        if preference > best_preference and gain > error:
            is_large_gain = gain >= rules.small_gain
            if _is_allowed(index + 1, left_count, left_sum, is_large_gain, totals, rules, options):
                best_preference, best_gain, best_cut = preference, gain, index + 1
    return best_gain, best_cut


@helper
def _compute_class_term(class_weight: int, entropy: bool) -> float:
    weight = float(class_weight)
    return weight * (np.log2(max(weight, 1.0)) if entropy else weight)


@helper
def _compute_impurity(class_terms: float, weight: float, entropy: bool) -> float:
    """Return a node's impurity times its weight, from its sum of `_compute_class_term`."""
    return weight * np.log2(weight) - class_terms if entropy else weight - class_terms / weight


@helper
def _is_allowed(
    cut: int,
    left_count: int,
    left_weight: int,
    is_large_gain: bool,
    totals: np.ndarray,
    rules: Rules,
    options: _CutOptions,
) -> bool:
    smaller_count = min(left_count, totals[COUNT] - left_count)
    return (
        smaller_count >= rules.min_count
        and (smaller_count >= rules.small_count or is_large_gain)
        and float(min(left_weight, totals[WEIGHT] - left_weight)) >= rules.min_weight
        and not options.excluded_start <= cut < options.excluded_stop
    )


@helper
def _information(part: float, side: float, whole: float, weight: float) -> float:
    """One class's term, on one side, of the mutual information in bits times the weight."""
    return part * np.log2(part * weight / (side * whole)) if part > 0 else 0.0


@helper
def _order_by_best_subset(
    cells: np.ndarray,
    order: np.ndarray,
    totals: np.ndarray,
    outputs: np.ndarray,
    rules: Rules,
    left: np.ndarray,
) -> None:
    """Reorder a few bins so that the best of all subsets comes first."""
    best_gain, best_subset = 0.0, np.int64(0)
    for subset in range(1, 1 << len(order) - 1):
        _move_to_front(order, subset)
        gain = _best_cut(cells, order, totals, outputs, rules, left, _ANY_CUT)[0]
        if gain > best_gain:
            best_gain, best_subset = gain, np.int64(subset)
        _move_back(order, subset)
    _move_to_front(order, best_subset)


@helper
def _move_to_front(order: np.ndarray, subset: int) -> None:
    front = 0
    for at in range(len(order)):
        if subset >> at & 1:
            order[front], order[at] = order[at], order[front]
            front += 1


@helper
def _move_back(order: np.ndarray, subset: int) -> None:
    """Undo `_move_to_front`."""
    front = 0
    for at in range(len(order)):
        front += subset >> at & 1
    for at in range(len(order) - 1, -1, -1):
        if subset >> at & 1:
            front -= 1
            order[front], order[at] = order[at], order[front]


@helper
def _record(
    column: int,
    gain: float,
    cells: np.ndarray,
    order: np.ndarray,
    cut: int,
    totals: np.ndarray,
    outputs: np.ndarray,
    rules: Rules,
    search: Search,
) -> None:
    """Write down the left totals and the rule. What the node never saw joins the heavier side."""
    search.best[GAIN], search.best[BEST_COLUMN] = gain, column
    left, lists = search.best_left, search.class_lists
    left[COUNT] = left[WEIGHT] = 0
    for channel in outputs:
        left[channel] = 0
    is_listed = needs_class_lists(column, len(order), outputs, rules)
    for level in order[:cut]:
        left[COUNT] += cells[level, COUNT]
        left[WEIGHT] += cells[level, WEIGHT]
        if is_listed:
            for listed in lists.channels[lists.starts[level] : lists.stops[level]]:
                left[listed] += cells[level, listed]
        else:
            for channel in outputs:
                left[np.uint64(channel)] += cells[np.uint64(level), np.uint64(channel)]
    heavier_right = 2 * left[WEIGHT] < totals[WEIGHT]

    if rules.categorical[column]:
        for word in range((len(cells) + 31) >> 5):
            search.best_set[word] = 0xFFFFFFFF * heavier_right
        for at in range(len(order)):
            if (at >= cut) != heavier_right:
                search.best_set[order[at] >> 5] ^= 1 << (order[at] & 31)
        search.best[BEST_RULE] = -1
        return
    below, above = order[cut - 1], order[cut]
    missing_right = order[len(order) - 1] == 0 or (order[0] != 0 and heavier_right)
    # Halfway across the bins that hold no rows. A middle bin goes to a pseudo-random side: a fixed
    # side would make all trees agree on a value that is equally near to both.
    random_bit = np.int64(combine(np.uint64(totals[COUNT]), left[COUNT]) & np.uint64(1))
    last_left = (below + above - random_bit) >> 1
    if below == 0 or above == 0:  # the missing values against all others
        last_left = 0 if below == 0 else len(cells) - 1
    search.best[BEST_RULE] = numeric_rule(last_left, missing_right)
