"""Finding the node that each bagged row has reached in a growing tree."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.runner import Blocks, Shared
from sparkml_ext._core.tree.bagging import ROW_MASK
from sparkml_ext._core.tree.layouts import for_walking
from sparkml_ext._core.tree.nodes import Tree
from sparkml_ext._core.tree.recipe import Recipe
from sparkml_ext._core.tree.rows import RowGroups


class Tops(NamedTuple):
    """Some trees as grown so far, by index."""

    recipe: Recipe
    trees: Mapping[int, Tree]


class Placed(NamedTuple):
    groups: RowGroups
    reached: Mapping[int, np.ndarray]  # by tree: a node on the path of each bagged row

    def locate(self, tops: Tops, tree: int) -> tuple[np.ndarray, np.ndarray]:
        """A tree's entries, and the leaf of each."""
        recipe = tops.recipe
        entries = recipe.bagging.draw(self.groups, recipe.tree_keys[tree])
        known = self.reached.get(tree)
        at = np.zeros(len(entries), np.int32) if known is None else known.astype(np.int32)
        zeros = recipe.rules.zeros
        bins = for_walking(self.groups.rows.bins, zeros)
        tops.trees[tree].locate(bins, len(zeros), entries & ROW_MASK, at)
        return entries, at


class Placement:
    """Rows walk down from the root in every round."""

    def __init__(self, blocks: Blocks[RowGroups]) -> None:
        self.at_roots = self.current = blocks.map(lambda groups: Placed(groups, {}))
        self._stale: list[Blocks[Placed] | Shared[Tops]] = []

    def advance(self, tops: Tops) -> Shared[Tops]:
        """Begin a round, after which `settle` must be called."""
        shared = self.current.runner.share(tops)
        self._stale.append(shared)
        return shared

    def settle(self) -> None:
        while self._stale:
            self._stale.pop().release()


class CachedPlacement(Placement):
    """Rows resume from the nodes that they had reached, which are cached.

    Each round's cache derives from the last. Every `interval` rounds that chain is cut: by a
    checkpoint if Spark has a directory for them, and otherwise by one walk from the roots.
    """

    def __init__(self, blocks: Blocks[RowGroups], interval: int) -> None:
        super().__init__(blocks)
        self._interval = interval
        self._rounds = 0
        self._lineage: list[Blocks[Placed] | Shared[Tops]] = []  # needed if a block is lost

    def advance(self, tops: Tops) -> Shared[Tops]:
        shared = self.current.runner.share(tops)
        self._rounds += 1
        cut = self._interval > 0 and self._rounds % self._interval == 0
        stored = cut and self.current.runner.can_checkpoint
        source = self.at_roots if cut and not stored else self.current
        previous, self.current = self.current, source.map(partial(_advance, shared)).cache(stored)
        if cut:
            self._stale, self._lineage = [*self._lineage, previous], []
        elif previous not in self._lineage:
            self._stale = [previous]
        self._lineage += [shared, self.current] if stored else [shared]
        return shared


def _advance(shared: Shared[Tops], block: Placed) -> Placed:
    reached = dict(block.reached)
    for index, tree in shared.value.trees.items():
        leaves = block.locate(shared.value, index)[1]
        reached[index] = leaves.astype(np.min_scalar_type(len(tree.nodes)))
    return Placed(block.groups, reached)
