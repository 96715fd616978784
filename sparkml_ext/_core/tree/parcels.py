"""The rows of small nodes, packed for the task that will finish them."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.arrays import offsets_of, ranges
from sparkml_ext._core.tree.bagging import ROW_MASK
from sparkml_ext._core.tree.frontier import OpenNodes
from sparkml_ext._core.tree.grower import Grower
from sparkml_ext._core.tree.nodes import Tree
from sparkml_ext._core.tree.rows import Rows
from sparkml_ext._core.tree.rules import Rules


class Parcel(NamedTuple):
    """One block's rows of some nodes, node after node."""

    sizes: np.ndarray  # (nodes,)
    rows: Rows
    draws: np.ndarray  # (rows,) uint32: the upper half of each entry

    @classmethod
    def pack(cls, rows: Rows, entries: np.ndarray, sizes: np.ndarray, rules: Rules) -> "Parcel":
        if not rules.regression:  # the entries hold the classes
            rows = rows._replace(labels=np.empty(0))
        return cls(sizes, rows.take(entries & ROW_MASK), (entries >> 32).astype(np.uint32))


def grow_subtrees(nodes: OpenNodes, parcels: Sequence[Parcel], rules: Rules) -> Tree:
    sizes = np.array([parcel.sizes for parcel in parcels])
    starts = offsets_of(sizes.ravel())[:-1].reshape(sizes.shape)
    by_node = ranges(starts.T.ravel(), sizes.T.ravel())
    draws = np.concatenate([parcel.draws for parcel in parcels])
    entries = draws[by_node].astype(np.int64) << 32 | by_node
    grower = Grower(Rows.join([parcel.rows for parcel in parcels]), rules)
    return grower.grow(entries, offsets_of(sizes.sum(axis=0)), nodes.keys, nodes.depths)


def balance(sizes: np.ndarray, tasks: int, capacity: float) -> np.ndarray:
    """A task for each item: the largest first, each to the least loaded task that has room."""
    loads = [(0.0, task) for task in range(tasks)]
    assigned = np.empty(len(sizes), np.int64)
    for item in np.argsort(-sizes, kind="stable"):
        if loads[0][0] > 0 and loads[0][0] + sizes[item] > capacity:
            heapq.heappush(loads, (0.0, len(loads)))
        load, assigned[item] = loads[0]
        heapq.heapreplace(loads, (load + sizes[item], loads[0][1]))
    return assigned
