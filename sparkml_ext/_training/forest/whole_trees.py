"""Growing whole trees in parallel tasks, each of which holds all the binned rows."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from sparkml_ext._core.local_runner import LocalRunner
from sparkml_ext._core.runner import Runner, Shared
from sparkml_ext._core.tree.grower import Grower
from sparkml_ext._core.tree.leaf_statistics import (
    GrownTree,
    refit_leaves,
    restore_rows,
    sum_leaf_errors,
)
from sparkml_ext._core.tree.recipe import Recipe
from sparkml_ext._core.tree.rows import RowGroups

# Work is counted in visits of a row's bin. A core makes about 400 million a second.
_NOT_WORTH_A_JOB = 3e7
_TASK_WORK = 2e9  # long enough to hide a job's cost, short enough to show progress


def grow_whole_trees(
    runner: Runner, groups: RowGroups, recipe: Recipe
) -> tuple[list[GrownTree], dict[str, object]]:
    count, rules = recipe.settings.trees, recipe.rules
    rows = min(len(groups.keys), recipe.bag_rows)
    columns = min(rules.columns_per_node, len(rules.bin_counts))
    work = 1e4 + rows * min(rules.max_depth + 1, 1.5 * math.log2(rows + 2)) * (columns + 2)
    if work * count < _NOT_WORTH_A_JOB:
        runner = LocalRunner(runner.listener)
    tasks = min(runner.slots, count)
    waves = max(1, round(work * count / tasks / _TASK_WORK))
    wave = tasks * math.ceil(count / tasks / waves)
    # The JVM holds a job's result several times over, beside whatever the user has cached.
    wave = min(wave, tasks * max(1, int(runner.result_bytes / 2 / tasks / recipe.tree_bytes(rows))))
    shared = runner.share((groups, recipe))

    trees: list[GrownTree] = []
    while len(trees) < count:
        runner.announce(f"growing trees: {len(trees)} of {count}", 0.05 + 0.95 * len(trees) / count)
        indices = np.arange(len(trees), min(len(trees) + wave, count))
        grow = partial(_grow_trees, shared, np.array_split(indices, tasks))
        trees += runner.tasks(tasks).flat_map(grow).collect(len(indices) * recipe.tree_bytes(rows))
    shared.release()
    return trees, {"mode": "whole trees", "rounds": 0}


def _grow_trees(
    shared: Shared[tuple[RowGroups, Recipe]], indices: list[np.ndarray], task: int
) -> Iterator[GrownTree]:
    groups, recipe = shared.value
    grower = Grower(groups.rows, recipe.rules, whole_trees=True)
    restored = restore_rows(groups, recipe) if recipe.rules.regression else None
    for key in recipe.tree_keys[indices[task]]:
        entries = recipe.bagging.draw(groups, key)
        bounds = np.array([0, len(entries)])
        scratch = entries if restored is None else entries.copy()  # the grower overwrites it
        tree = recipe.finish(grower.grow(scratch, bounds, np.array([key]), np.zeros(1)))
        if restored is None:
            yield GrownTree(tree)
        else:
            yield refit_leaves(tree, sum_leaf_errors(tree, entries, restored, recipe), recipe)
