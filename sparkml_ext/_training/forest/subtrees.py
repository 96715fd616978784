"""Finishing small nodes: the rows of each are shuffled to one task, which grows its subtree."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.arrays import chunks_within, offsets_of
from sparkml_ext._core.runner import MB, Blocks, Shared
from sparkml_ext._core.tree import editing
from sparkml_ext._core.tree.frontier import OpenNodes
from sparkml_ext._core.tree.nodes import Tree
from sparkml_ext._core.tree.parcels import Parcel, balance, grow_subtrees
from sparkml_ext._core.tree.recipe import Recipe
from sparkml_ext._training.forest.placement import Placed, Tops

# However small a node must be, a task is given this much: with less it is mostly overhead.
MIN_TASK_BYTES = 32 * MB
_SHUFFLE_BYTES_PER_SLOT = 512 * MB


class Branches(NamedTuple):
    tree: int
    nodes: OpenNodes


class Room(NamedTuple):
    """What a task may hold, and what a node needs."""

    budget: float
    row_bytes: int
    distinct_rows: int

    def needed(self, nodes: OpenNodes) -> np.ndarray:
        return np.minimum(nodes.rows, self.distinct_rows) * self.row_bytes


# For each tree, its small nodes by the task that will finish them.
Plan = dict[int, dict[int, OpenNodes]]


def finish_subtrees(
    blocks: Blocks[Placed], recipe: Recipe, trees: list[Tree], small: list[Branches], room: Room
) -> None:
    """Graft a subtree onto `trees` for each small node, a bounded batch of trees at a time."""
    runner = blocks.runner
    by_tree = defaultdict(list)
    for tree, nodes in small:
        by_tree[tree].append(nodes)
    waiting = [Branches(tree, OpenNodes.join(parts)) for tree, parts in sorted(by_tree.items())]
    sizes = np.array([room.needed(nodes).sum() for _, nodes in waiting])

    for batch in chunks_within(sizes, runner.slots * max(room.budget, _SHUFFLE_BYTES_PER_SLOT)):
        done = f"{batch.start} of {len(waiting)} trees"
        runner.announce(f"finishing subtrees: {done}", 0.5 + 0.5 * batch.start / len(waiting))
        plan, tasks = _assign(waiting[batch], room, runner.slots)
        tops = runner.share(Tops(recipe, {tree: trees[tree] for tree in plan}))
        parcels = blocks.flat_map(partial(_pack, tops, plan)).shuffle(tasks)
        at_most = len(plan) * recipe.tree_bytes(min(recipe.bag_rows, room.distinct_rows))
        for tree, leaves, subtrees in parcels.transform(partial(_grow, tops, plan)).collect(
            at_most
        ):
            trees[tree] = editing.grafted(trees[tree], leaves, subtrees)
        parcels.release()
        tops.release()


def _assign(batch: list[Branches], room: Room, slots: int) -> tuple[Plan, int]:
    sizes = np.concatenate([room.needed(nodes) for _, nodes in batch])
    capacity = max(room.budget, MIN_TASK_BYTES)
    tasks = balance(sizes, slots * math.ceil(sizes.sum() / capacity / slots), capacity)
    by_tree = np.split(tasks, offsets_of([len(nodes) for _, nodes in batch])[1:-1])
    plan = {
        tree: {int(task): nodes[own == task] for task in np.unique(own)}
        for (tree, nodes), own in zip(batch, by_tree, strict=True)
    }
    return plan, int(tasks.max()) + 1


def _pack(
    shared: Shared[Tops], plan: Plan, block: Placed
) -> Iterator[tuple[int, tuple[int, int, Parcel]]]:
    tops = shared.value
    for tree, by_task in plan.items():
        nodes = OpenNodes.join(list(by_task.values()))
        entries, bounds = nodes.gather(tops.trees[tree], *block.locate(tops, tree))
        for task, own in by_task.items():
            edges, bounds = bounds[: len(own) + 1], bounds[len(own) :]
            if edges[0] < edges[-1]:
                chosen = entries[edges[0] : edges[-1]]
                parcel = Parcel.pack(block.groups.rows, chosen, np.diff(edges), tops.recipe.rules)
                yield task, (tree, task, parcel)


def _grow(
    shared: Shared[Tops], plan: Plan, _: int, arrivals: Iterator[tuple[int, int, Parcel]]
) -> Iterator[tuple[int, np.ndarray, Tree]]:
    parcels = defaultdict(list)
    for tree, task, parcel in arrivals:
        parcels[tree, task].append(parcel)
    for tree, task in sorted(parcels):
        nodes = plan[tree][task]
        subtrees = grow_subtrees(nodes, parcels.pop((tree, task)), shared.value.recipe.rules)
        yield tree, nodes.nodes, subtrees
