"""From surveyed batches to forests. Those of one grid share their bins and trees where they can."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from sparkml_ext._core.tree import neighborhoods
from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._core.tree.leaf_statistics import GrownTree
from sparkml_ext._core.tree.neighborhoods import Neighborhoods
from sparkml_ext._core.tree.out_of_bag import OutOfBagSample
from sparkml_ext._core.tree.recipe import ForestSettings, Recipe
from sparkml_ext._core.tree.sample import ValueSample
from sparkml_ext._core.tree.shrinkage import Shrinkage, choose_shrinkage, shrink_tree
from sparkml_ext._core.tree.spread import Spread
from sparkml_ext._display.describing import OOB
from sparkml_ext._training.forest.assess import out_of_bag_report
from sparkml_ext._training.forest.binned import Binned, bin_rows
from sparkml_ext._training.grids import grouped
from sparkml_ext._training.reading import Surveyed

Facts = dict[str, object]

_SHRINKAGE_SAMPLE_SIZES = (2**13, 2**16)  # at least, and at most
_MAX_THREADS = 4


def fit_forests(
    data: Surveyed[ValueSample], grid: Sequence[ForestSettings]
) -> list[tuple[Forest, Facts]]:
    """Each forest, and some facts on how it was grown."""
    runner, fitted = data.batches.runner, {}
    by_bins = grouped(grid, lambda settings: (settings.max_bins, settings.local_bytes))
    for same_bins in by_bins:
        with runner.scope():
            rows = bin_rows(data, same_bins[0], last_use=same_bins is by_bins[-1])
            for same_trees in grouped(same_bins, lambda settings: settings.of_each_tree):
                with runner.scope():
                    trees, facts = _grow(rows, max(same_trees, key=lambda own: own.trees))
                    for settings in same_trees:
                        fitted[settings] = _finish(data, rows, settings, trees, facts)
    return [fitted[settings] for settings in grid]


def _grow(rows: Binned, settings: ForestSettings) -> tuple[list[GrownTree], Facts]:
    trees, facts = rows.grow(rows.recipe(settings))
    if any(grown.tree.weights[0] == 0 for grown in trees):  # it drew no row, so predicts the prior
        stump = replace(settings, trees=1, max_depth=0, rate=1.0, bootstrap=False)
        prior = rows.grow(rows.recipe(stump))[0][0]
        trees = [grown if grown.tree.weights[0] else prior for grown in trees]
    return trees, facts


def _shrink(rows: Binned, recipe: Recipe, grown: list[GrownTree]) -> tuple[list[GrownTree], float]:
    """Return the shrunk trees, and the strength in the units of the user's weights."""
    settings, heaviest = recipe.settings, recipe.units.heaviest
    shrinkage = Shrinkage((settings.shrinkage or 0.0) / heaviest)
    if settings.shrinkage != 0 and settings.leaves_rows_out:
        size = int(np.clip(recipe.row_count // 128, *_SHRINKAGE_SAMPLE_SIZES))
        sample = OutOfBagSample.from_groups(*rows.sample(size), recipe)
        trees = [own.tree for own in grown]
        shrinkage = choose_shrinkage(trees, sample, recipe, shrinkage.strength or None)
    if shrinkage.strength:
        shrink = partial(shrink_tree, shrinkage=shrinkage, recipe=recipe)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            grown = list(pool.map(shrink, grown))
    return grown, float(f"{shrinkage.strength * heaviest:.9g}")


def _finish(
    data: Surveyed[ValueSample],
    rows: Binned,
    settings: ForestSettings,
    grown: list[GrownTree],
    facts: Facts,
) -> tuple[Forest, Facts]:
    dataset, recipe = data.dataset, rows.recipe(settings)
    grown, strength = _shrink(rows, recipe, grown[: settings.trees])
    trees, variances, means = zip(*grown, strict=True)
    forest = Forest.of(dataset.schema, dataset.classes, rows.binning, trees)
    facts = facts | {
        "leafShrinkage": strength,
        "maxLeaves": recipe.max_leaves,
        "minInstancesPerNode": recipe.rules.min_count,
        "numericFeaturesWithGaps": dataset.numbers_among(data.features.with_missing),
    }
    if dataset.classes is None:
        forest = replace(forest, spread=Spread(np.concatenate(variances), np.concatenate(means)))
    if settings.spread and settings.leaves_rows_out:
        sample = OutOfBagSample.from_groups(*rows.sample(neighborhoods.SAMPLE_SIZE), recipe)
        intervals = Neighborhoods.from_sample(trees, sample, recipe, dataset.label_range)
        forest = replace(forest, intervals=intervals)
    if settings.out_of_bag:
        facts[OOB] = out_of_bag_report(rows.blocks(), forest, recipe, dataset)
    return forest, facts
