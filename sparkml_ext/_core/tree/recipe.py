"""A forest's settings, and the recipe for its trees that follows from them and the data."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.hashing import combine_arrays, seed_key
from sparkml_ext._core.tree import editing
from sparkml_ext._core.tree.bagging import Bagging
from sparkml_ext._core.tree.binning import Binning
from sparkml_ext._core.tree.fixed_point import FixedPoint
from sparkml_ext._core.tree.label_statistics import LabelStatistics
from sparkml_ext._core.tree.nodes import Tree, set_words
from sparkml_ext._core.tree.rules import FIRST_OUTPUT, Rules

MAX_LEAVES = 2**16  # of a tree, by default
MAX_FOREST_LEAVES = 2**28
_NO_DEPTH_LIMIT = 2**31
_GROWTH_FACTOR = 256
_MAX_COPY_FACTOR = 4


@dataclass(frozen=True)
class ForestSettings:
    trees: int = 100
    max_depth: int | None = None
    max_leaves: int | None = None
    shrinkage: float | None = None  # None to choose it by out-of-bag loss
    max_bins: int = 255
    min_rows: int | None = None
    min_weight_fraction: float = 0.0
    min_gain: float = 0.0
    entropy: bool = False
    feature_subset: str = "auto"
    rate: float = 1.0
    bootstrap: bool = True
    prune: bool = False
    seed: int = 0
    out_of_bag: bool = False
    spread: bool = False  # whether variances or quantiles will be predicted
    # These decide where the work is done, and never its result.
    histogram_bytes: float = 2**28
    local_bytes: float | None = None
    cache_node_ids: bool = False
    checkpoint_interval: int = 10

    @property
    def leaves_rows_out(self) -> bool:
        return self.bootstrap or self.rate < 1

    @property
    def of_each_tree(self) -> "ForestSettings":
        """Forests that agree in this begin with the same trees."""
        alone = self.trees == 1 and self.feature_subset == "auto"
        return replace(self, trees=1 if alone else 2, shrinkage=0, out_of_bag=False, spread=False)


class Recipe:
    """All that a task needs, besides rows, to grow any part of any tree."""

    def __init__(
        self,
        settings: ForestSettings,
        dataset: Dataset,
        binning: Binning,
        units: FixedPoint,
        statistics: LabelStatistics,
    ) -> None:
        self.settings, self.units = settings, units
        self.bag_rows = statistics.row_count * settings.rate
        bag_weight = statistics.total_weight * settings.rate
        self.row_count, self.total_weight = statistics.row_count, statistics.total_weight
        regression = dataset.classes is None
        self.output_count = 1 if dataset.classes is None else dataset.classes.outputs
        self.bagging = Bagging(settings.rate, settings.bootstrap, not regression)
        self.tree_keys = combine_arrays(seed_key(settings.seed), np.arange(settings.trees))
        max_depth = _NO_DEPTH_LIMIT if settings.max_depth is None else settings.max_depth
        self.max_leaves = settings.max_leaves or MAX_LEAVES
        # Trees grow beyond the budget, so that the best gains can be chosen afterwards.
        self._grown_leaves = max(self.max_leaves, min(_GROWTH_FACTOR * self.max_leaves, MAX_LEAVES))
        # Identical rows cannot be separated, so they must not use up the growth limit.
        mean_copies = statistics.row_count / statistics.group_counts.sum()
        self._grown_leaves *= round(min(mean_copies, _MAX_COPY_FACTOR))
        small_share = 0 if max_depth <= math.log2(self._grown_leaves) else 1 / self._grown_leaves
        impurity = statistics.compute_impurity(regression, settings.entropy)
        exact_sum = 2.0**52 / units.most_rows
        top_square = units.top_weight * units.square_limit**2
        self.rules = Rules(
            bin_counts=binning.bin_counts,
            categorical=binning.categorical,
            zeros=binning.zeros,
            channels=FIRST_OUTPUT + (1 if dataset.classes is None else len(dataset.classes.seen)),
            regression=regression,
            weighted=units.weighted,
            entropy=settings.entropy,
            columns_per_node=features_per_node(settings, binning.width, regression),
            max_depth=max_depth,
            min_count=settings.min_rows or 1,
            min_weight=float(settings.min_weight_fraction * bag_weight),
            small_count=math.ceil(small_share * self.bag_rows),
            small_gain=float(small_share * bag_weight * impurity),
            min_gain=settings.min_gain * units.label_scale * units.label_scale,
            gain_scale=1 / top_square,
            bag_noise=(1.0 + settings.rate * settings.bootstrap) * statistics.design_effect,
            residual_shares=statistics.compute_residual_shares(binning),
            label_variance=statistics.compute_impurity(regression, entropy=False),
            weight_square_scale=exact_sum / units.top_weight**2,
            label_square_scale=exact_sum / top_square,
            square_limit=units.square_limit,
        ).frozen()
        leaves = settings.trees * min(self._most_leaves(self.bag_rows), self.max_leaves)
        if leaves > MAX_FOREST_LEAVES:
            raise DataError(
                f"{settings.trees:,} trees on {dataset.rows:,} rows could have {leaves:,.0f} "
                f"leaves; the limit is {MAX_FOREST_LEAVES:,}. Lower numTrees, maxLeaves or "
                "maxDepth."
            )

    def _most_leaves(self, rows: float) -> float:
        by_depth = 2.0 ** min(self.rules.max_depth, 62)
        return min(rows / self.rules.min_count, by_depth, 2 * self._grown_leaves)

    def tree_bytes(self, rows: float) -> float:
        """A generous estimate of the size of a subtree grown from this many rows."""
        rules, leaves = self.rules, self._most_leaves(rows) + 1
        values = min(rows, leaves * (rules.channels - FIRST_OUTPUT))
        words = set_words(rules.bin_counts[rules.categorical]).max(initial=0)
        return float(leaves * (48 + 4 * words) + 10 * values)

    def finish(self, tree: Tree) -> Tree:
        """The tree in its one canonical form, with values in the label's units."""
        bin_counts = self.rules.bin_counts
        tree = editing.compacted(tree, bin_counts)
        tree = editing.limit_leaves(tree, self.max_leaves, bin_counts)
        if self.settings.prune and tree.weights[0] > 0:
            tree = editing.pruned(tree, bin_counts)
        return tree._replace(
            weights=tree.weights / np.float32(self.units.top_weight),
            values=tree.values / self.units.label_scale + self.units.label_centre,
        )


def features_per_node(settings: ForestSettings, width: int, regression: bool) -> int:
    strategy = settings.feature_subset
    if strategy == "auto":
        strategy = "all" if settings.trees == 1 else "onethird" if regression else "sqrt"
    named = {"all": width, "sqrt": width**0.5, "log2": math.log2(width), "onethird": width / 3}
    if strategy in named:
        return max(1, math.ceil(named[strategy]))
    return int(strategy) if strategy.isdigit() else math.ceil(float(strategy) * width)
