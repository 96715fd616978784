"""Growing trees on rows that no one task can hold.

Open nodes wait in a queue. A round takes as many as fit the histogram budget, from any trees and
depths, and splits them all in one pass over the rows. Nodes that have become small enough leave
the queue, and are finished as subtrees at the end.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from sparkml_ext._core.arrays import chunks_within
from sparkml_ext._core.optim.sums import Sums
from sparkml_ext._core.runner import MB, Blocks, Shared
from sparkml_ext._core.tree import editing, layouts
from sparkml_ext._core.tree.frontier import Histograms, OpenNodes
from sparkml_ext._core.tree.leaf_statistics import (
    GrownTree,
    refit_leaves,
    restore_rows,
    sum_leaf_errors,
)
from sparkml_ext._core.tree.nodes import Tree
from sparkml_ext._core.tree.recipe import Recipe
from sparkml_ext._core.tree.rows import RowGroups
from sparkml_ext._training.forest.placement import CachedPlacement, Placed, Placement, Tops
from sparkml_ext._training.forest.subtrees import Branches, Room, finish_subtrees

_MAX_SUMS_BYTES = 32 * MB


def grow_in_rounds(
    blocks: Blocks[RowGroups], recipe: Recipe, room: Room
) -> tuple[list[GrownTree], dict[str, object]]:
    runner, settings = blocks.runner, recipe.settings
    trees = [editing.seedling()] * settings.trees
    roots = (OpenNodes.root(key, recipe.bag_rows) for key in recipe.tree_keys)
    queue = deque(Branches(*pair) for pair in enumerate(roots))
    small: list[Branches] = []
    placement = Placement(blocks)
    if settings.cache_node_ids:
        placement = CachedPlacement(blocks, settings.checkpoint_interval)

    rounds = 0
    while queue:
        rounds += 1
        group = _take_group(queue, recipe)
        count = sum(len(branches.nodes) for branches in group)
        runner.announce(f"round {rounds}: splitting {count:,} nodes", 0.5 - 0.45 * 0.9**rounds)
        tops = placement.advance(Tops(recipe, {tree: trees[tree] for tree, _ in group}))
        for (tree, nodes), (stumps, still_open) in zip(
            group, _split(placement.current, tops, group), strict=True
        ):
            new_nodes = len(trees[tree].nodes) + np.arange(len(stumps.nodes) - len(nodes))
            trees[tree] = editing.grafted(trees[tree], nodes.nodes, stumps)
            still_open = still_open.renumbered(np.concatenate([nodes.nodes, new_nodes]))
            fits = room.needed(still_open) <= room.budget
            small += [Branches(tree, still_open[fits])] if fits.any() else []
            queue += [] if fits.all() else [Branches(tree, still_open[~fits])]
        placement.settle()

    finish_subtrees(placement.current, recipe, trees, small, room)
    mode = "rounds, then subtrees" if small else "rounds"
    trees = [recipe.finish(tree) for tree in trees]
    grown = (
        _refit_trees(blocks, trees, recipe) if recipe.rules.regression else map(GrownTree, trees)
    )
    return list(grown), {"mode": mode, "rounds": rounds}


def _refit_trees(
    blocks: Blocks[RowGroups], trees: list[Tree], recipe: Recipe
) -> Iterator[GrownTree]:
    """Measure a regression's leaves, in one pass for each batch of trees."""
    blocks.runner.announce("measuring the leaves' variances")
    sizes = np.array([3 * tree.values.nbytes for tree in trees])
    max_bytes = min(_MAX_SUMS_BYTES, blocks.runner.result_bytes // 16)  # a job returns 16 states
    for batch in chunks_within(sizes, max_bytes):
        tops = blocks.runner.share(Tops(recipe, dict(enumerate(trees[batch], batch.start))))
        sums = blocks.map(partial(_sum_errors, tops)).merged() or Sums()
        tops.release()
        for index in range(batch.start, batch.stop):
            yield refit_leaves(trees[index], sums[str(index)], recipe)


def _sum_errors(tops: Shared[Tops], block: RowGroups) -> Sums:
    recipe, trees = tops.value
    rows, sums = restore_rows(block, recipe), Sums()
    for index, tree in trees.items():
        entries = recipe.bagging.draw(block, recipe.tree_keys[index])
        sums[str(index)] = sum_leaf_errors(tree, entries, rows, recipe)
    return sums


def _take_group(queue: deque[Branches], recipe: Recipe) -> list[Branches]:
    """The nodes at the head of the queue whose histograms fit the budget; one at the least."""
    taken: dict[int, list[OpenNodes]] = {}
    room = recipe.settings.histogram_bytes
    while queue and (room > 0 or not taken):
        tree, nodes = queue.popleft()
        sizes = (nodes.cells(recipe.rules) + 2) * recipe.rules.channels * 8
        head = chunks_within(sizes, room)[0]
        if taken and sizes[head].sum() > room:
            queue.appendleft(Branches(tree, nodes))
            break
        taken.setdefault(tree, []).append(nodes[head])
        room -= sizes[head].sum()
        if head.stop < len(nodes):
            queue.appendleft(Branches(tree, nodes[head.stop :]))
    return [Branches(tree, OpenNodes.join(parts)) for tree, parts in taken.items()]


def _split(
    blocks: Blocks[Placed], tops: Shared[Tops], group: list[Branches]
) -> list[tuple[Tree, OpenNodes]]:
    """Find the best split of every node in the group, in one pass over the rows."""
    histograms = blocks.transform(partial(_histograms, tops, group))
    reducers = min(blocks.runner.slots, len(group))
    winners = dict(histograms.reduce_by_key(reducers, partial(_best_splits, tops, group)))
    return [winners[key] for key in range(len(group))]


def _histograms(
    tops: Shared[Tops], group: list[Branches], _: int, blocks: Iterator[Placed]
) -> Iterator[tuple[int, Histograms]]:
    rules = tops.value.recipe.rules
    sums = [Histograms(nodes, rules) for _, nodes in group]
    for block in blocks:
        reader = layouts.for_growing(block.groups.rows, rules.zeros, may_copy=False)
        for (tree, nodes), own in zip(group, sums, strict=True):
            gathered = nodes.gather(tops.value.trees[tree], *block.locate(tops.value, tree))
            own.add(nodes, rules, reader, *gathered)
    return enumerate(own.narrowed() for own in sums)


def _best_splits(
    tops: Shared[Tops], group: list[Branches], key: int, sums: Histograms
) -> tuple[int, tuple[Tree, OpenNodes]]:
    return key, sums.split(group[key].nodes, tops.value.recipe.rules)
