"""What a grown forest makes of the rows left out of each tree's bag."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.arrays import chunks_within
from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._core.tree.layouts import for_walking
from sparkml_ext._core.tree.nodes import Tree
from sparkml_ext._core.tree.recipe import Recipe
from sparkml_ext._core.tree.rows import RowGroups

_MOST_CELLS = 2**20


class Voted(NamedTuple):
    """Training rows, each with the sum of the leaves of the trees that never saw it."""

    sums: np.ndarray  # (rows, outputs)
    trees: np.ndarray
    labels: np.ndarray  # values, or ranks
    weights: np.ndarray  # with class weights


class Bags(NamedTuple):
    forest: Forest
    recipe: Recipe

    def voted(self, block: RowGroups) -> Iterator[Voted]:
        for groups, labels, weights in self._pieces(block):
            sums, trees = np.zeros((len(labels), self.forest.output_count)), np.zeros(len(labels))
            for tree, rows, leaves in self._left_out(groups):
                values = tree.leaf_values(leaves, sums.shape[1]).tocoo()
                sums[rows[values.row], values.col] += values.data
                trees[rows] += 1
            yield Voted(*(array[trees > 0] for array in (sums, trees, labels, weights)))

    def _pieces(self, block: RowGroups) -> Iterator[tuple[RowGroups, np.ndarray, np.ndarray]]:
        """Some groups, and the label and weight of each copy in them."""
        for own in chunks_within(block.copies, _MOST_CELLS // (4 + self.forest.output_count)):
            groups = block.take(np.arange(own.start, own.stop))
            labels = self.recipe.units.restore_labels(groups.rows.labels)
            weights = self.recipe.units.restore_weights(groups.rows.weights, len(labels))
            yield groups, labels.repeat(groups.copies), weights.repeat(groups.copies)

    def _left_out(self, groups: RowGroups) -> Iterator[tuple[Tree, np.ndarray, np.ndarray]]:
        """Each tree, the copies that it did not draw, and their leaves."""
        sources = np.arange(len(groups.keys)).repeat(groups.copies)
        for index, tree in enumerate(self.forest.trees):
            rows = self.recipe.bagging.left_out(groups, self.recipe.tree_keys[index])
            yield tree, rows, self._leaves(tree, groups, sources[rows])

    def _leaves(self, tree: Tree, groups: RowGroups, rows: np.ndarray) -> np.ndarray:
        binning = self.forest.binning
        return tree.leaves_of(for_walking(groups.rows.bins, binning.zeros), binning.columns, rows)
