"""A trained forest, as flat arrays, and how it scores rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from sparkml_ext._core import records
from sparkml_ext._core.arrays import offsets_of
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.features.matrix import Matrix
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.formats import FOREST_ARRAYS
from sparkml_ext._core.predictor import (
    DEFAULTS,
    PREDICTION,
    PROBABILITY,
    QUANTILES,
    RAW,
    VARIANCE,
    Arrays,
    Asked,
    Predictor,
)
from sparkml_ext._core.tree.binning import Binning
from sparkml_ext._core.tree.layouts import for_walking, suits_sparse
from sparkml_ext._core.tree.neighborhoods import Neighborhoods, count_draws
from sparkml_ext._core.tree.nodes import COLUMN, FIRST_VALUE, LEAF, Tree, set_words
from sparkml_ext._core.tree.routes import VALUES, Routes
from sparkml_ext._core.tree.shapley import summed_shapley_values
from sparkml_ext._core.tree.spread import PooledErrors, Spread, Votes

LEAVES = "leaves"


@dataclass(frozen=True, eq=False)
class Forest(Predictor):
    schema: FeatureSchema
    classes: Classes | None
    binning: Binning
    joined: Tree  # the trees' arrays end to end; each tree numbers its own from 0
    starts: np.ndarray  # (trees + 1, 3): where each tree's nodes, sets and values start
    importances: sparse.csr_matrix  # (trees, features); a row sums to 1 unless the tree is a leaf
    spread: Spread | None = None
    intervals: Neighborhoods | PooledErrors | None = None
    orders_infinities: ClassVar[bool] = True

    @classmethod
    def of(
        cls, schema: FeatureSchema, classes: Classes | None, binning: Binning, trees: Sequence[Tree]
    ) -> "Forest":
        sizes = np.array([[len(tree.nodes), len(tree.sets), len(tree.values)] for tree in trees])
        starts = np.stack([offsets_of(column) for column in sizes.T], axis=1)
        without_gains = (tree._replace(gains=tree.gains[:0]) for tree in trees)
        joined = Tree(*map(np.concatenate, zip(*without_gains, strict=True)))
        return cls(schema, classes, binning, joined, starts, _importances(trees, binning))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def tree(self, index: int) -> Tree:
        nodes, sets, values = map(slice, self.starts[index], self.starts[index + 1])
        parts = (nodes, nodes, nodes, sets, values, values)
        return Tree(*(array[part] for array, part in zip(self.joined, parts, strict=True)))

    @cached_property
    def trees(self) -> list[Tree]:
        return list(map(self.tree, range(len(self))))

    @cached_property
    def depths(self) -> list[int]:
        return [len(tree.levels()) - 1 for tree in self.trees]

    def only(self, index: int) -> "Forest":
        starts = self.starts[index : index + 2] - self.starts[index]
        arrays = (self.tree(index), starts, self.importances[index])
        own = slice(*self.starts[index : index + 2, VALUES])
        spread = self.spread and Spread(*(array[own] for array in self.spread))
        return Forest(self.schema, self.classes, self.binning, *arrays, spread)

    def feature_importances(self) -> np.ndarray:
        total = np.asarray(self.importances.sum(axis=0)).ravel()
        return total / (total.sum() or 1)

    @property
    def output_count(self) -> int:
        return 1 if self.classes is None else self.classes.outputs

    def outputs(self, features: Matrix, wanted: Sequence[str]) -> Arrays:
        sums = np.zeros((features.shape[0], self.output_count))
        if self._routes:
            self._routes.add_leaves(features, sums)
        else:
            for rows, index, leaves in self._reached(features):
                sums[rows] += self.trees[index].leaf_values(leaves, sums.shape[1]).toarray()
        outputs = self.averaged(sums, len(self))
        if LEAVES in wanted:
            outputs[LEAVES] = np.empty((len(sums), len(self)))
            for rows, index, leaves in self._reached(features):
                outputs[LEAVES][rows, index] = self._leaf_numbers[index][leaves]
        return outputs

    def averaged(self, sums: np.ndarray, trees: np.ndarray | int) -> Arrays:
        """The outputs, from the sums of the leaves of so many trees: one count, or a column."""
        if self.classes is None:
            return {PREDICTION: (sums / trees)[:, 0]}
        if len(self.classes.seen) == 2:
            sums = np.concatenate([trees - sums, sums], axis=1)
        votes = self.classes.widen(sums)
        return {RAW: votes, PROBABILITY: votes / trees}

    def contributions(self, features: Matrix, ranks: np.ndarray) -> np.ndarray:
        """Of the prediction, or of a class's probability."""
        shares, columns = np.zeros((len(ranks), self.schema.width + 1)), self.binning.columns
        for rows, bins in self._binned(features):
            sums = summed_shapley_values(self.trees, self.depths, bins, columns, ranks[rows])
            shares[rows, np.append(self.binning.features, -1)] = sums / len(self)
        if self.classes is not None and len(self.classes.seen) == 2:  # leaves hold the second
            shares[ranks == 0] = np.append(np.zeros(self.schema.width), 1) - shares[ranks == 0]
        return shares

    def count_row_cells(self, keys: Sequence[str]) -> int:
        cell_count = max(super().count_row_cells(keys), len(self) if LEAVES in keys else 1)
        return max(cell_count, count_draws(len(self))) if QUANTILES in keys else cell_count

    def has_spread(self, with_quantiles: bool) -> bool:
        return bool(self.intervals if with_quantiles else self.spread)

    def predict(self, features: Matrix, wanted: Sequence[str], asked: Asked = DEFAULTS) -> Arrays:
        outputs = super().predict(features, wanted, asked)
        intervals = self.intervals if QUANTILES in wanted else None
        quantiles = asked.quantiles or ()
        if VARIANCE in wanted or isinstance(intervals, PooledErrors):
            votes = Votes(outputs[PREDICTION])
            for rows, index, leaves in self._reached(features):
                votes.add(rows, *self.leaf_moments(index, leaves))
            outputs[VARIANCE] = votes.variances()
        if isinstance(intervals, PooledErrors):
            outputs[QUANTILES] = intervals.predict_quantiles(outputs[PREDICTION], votes, quantiles)
        elif intervals:
            value_indices = self._locate_values(features)
            outputs[QUANTILES] = intervals.predict_quantiles(
                outputs[PREDICTION], value_indices, self._neighbor_weights, quantiles
            )
        return outputs

    def leaf_moments(self, index: int, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of the labels in some leaves of a tree."""
        assert self.spread
        indices = self._get_value_indices(index, leaves)
        means = self.spread.leaf_means if len(self.spread.leaf_means) else self.joined.values
        return means[indices], self.spread.leaf_variances[indices]

    def _get_value_indices(self, index: int, leaves: np.ndarray) -> np.ndarray:
        first_values = self.trees[index].nodes[leaves, FIRST_VALUE].astype(np.int64)
        return np.asarray(self.starts[index, VALUES] + first_values)

    def _locate_values(self, features: Matrix) -> np.ndarray:
        """Return (rows, trees): the rows' leaves, as indices among all values."""
        indices = np.empty((features.shape[0], len(self)), np.int64)
        for rows, index, leaves in self._reached(features):
            indices[rows, index] = self._get_value_indices(index, leaves)
        return indices

    @cached_property
    def _neighbor_weights(self) -> np.ndarray:
        assert isinstance(self.intervals, Neighborhoods)
        return self.intervals.accumulate_weights()

    def _binned(self, features: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
        for rows in self.binning.slices(features.shape[0]):
            yield rows, self.binning.apply(features[rows])

    def _reached(self, features: Matrix) -> Iterator[tuple[slice, int, np.ndarray]]:
        """Some rows, a tree's index, and their leaves in it."""
        binning, count = self.binning, features.shape[0]
        pieces = self._binned(features)
        if not isinstance(features, np.ndarray) and suits_sparse(
            binning.columns, features.nnz / max(count, 1)
        ):
            pieces = iter([(slice(0, count), binning.apply_sparsely(features))])
        for rows, bins in pieces:
            walked, all_rows = for_walking(bins, binning.zeros), np.arange(bins.shape[0])
            for index, tree in enumerate(self.trees):
                yield rows, index, tree.leaves_of(walked, binning.columns, all_rows)

    @cached_property
    def _routes(self) -> Routes | None:
        return Routes.of(self.trees, self.joined, self.starts, self.binning)

    @cached_property
    def _leaf_numbers(self) -> list[np.ndarray]:
        return [tree.leaf_numbers() for tree in self.trees]

    def state(self) -> tuple[dict[str, Any], Arrays]:
        arrays = records.get_values(self, FOREST_ARRAYS)
        for part in filter(None, (self.joined, self.binning, self.spread, self.intervals)):
            arrays |= records.get_stored_values(part, exclude=["width"])
        return {}, arrays

    @classmethod
    def restore(
        cls,
        schema: FeatureSchema,
        classes: Classes | None,
        facts: Mapping[str, Any],
        arrays: Arrays,
    ) -> "Forest":
        records.check_arrays(arrays, FOREST_ARRAYS)
        binning = records.build_record(Binning, {**arrays, "width": schema.width})
        importances = sparse.csr_matrix(
            (arrays["importance_data"], arrays["importance_indices"], arrays["importance_indptr"]),
            shape=(len(arrays["starts"]) - 1, schema.width),
        )
        importances.check_format()
        joined = records.build_record(Tree, arrays)
        spread = records.build_record(Spread, arrays) if "leaf_variances" in arrays else None
        intervals: Neighborhoods | PooledErrors | None = None
        if "neighbor_bounds" in arrays:
            intervals = records.build_record(Neighborhoods, arrays)
        elif len(arrays.get("error_quantiles", ())):
            intervals = records.build_record(PooledErrors, arrays)
        forest = cls(
            schema, classes, binning, joined, arrays["starts"], importances, spread, intervals
        )
        value_count = len(joined.values)
        if not (
            binning.is_sound()
            and len(forest) > 0
            and len(joined.weights) == len(joined.nodes)
            and all(map(forest._is_sound, forest.trees))
            and (spread is None or spread.is_valid(value_count))
            and (not isinstance(intervals, Neighborhoods) or intervals.is_valid(value_count))
        ):
            raise ValueError("its trees point outside their arrays, or a node has two parents")
        return forest

    def _is_sound(self, tree: Tree) -> bool:
        """The kernels check no bounds, so a stored tree must prove that it stays within them."""
        if tree.nodes.dtype != np.int32 or len(tree.nodes) == 0 or (self.starts < 0).any():
            return False
        column, child, rule = tree.nodes.astype(np.int64).T
        is_leaf, several = column == LEAF, self.output_count > 1
        if not ((column >= LEAF) & (column < self.binning.columns)).all():
            return False
        leaf_fits = (child >= 0) & (rule > 0) & (child + rule <= len(tree.values))
        split_fits = (child > np.arange(len(child))) & (child + 1 < len(child))
        has_set = ~is_leaf & (rule < 0)
        set_ends = ~rule[has_set] + set_words(self.binning.bin_counts[column[has_set]])
        return bool(
            np.where(is_leaf, leaf_fits, split_fits).all()
            and np.array_equal(np.sort(child[~is_leaf]), np.arange(1, len(child), 2))
            and (set_ends <= len(tree.sets)).all()
            and len(tree.classes) == len(tree.values) * several
            and (tree.classes < self.output_count).all()
        )


def _importances(trees: Sequence[Tree], binning: Binning) -> sparse.csr_matrix:
    shares, features = [], []
    for tree in trees:
        gains = np.bincount(tree.nodes[:, COLUMN] - LEAF, tree.gains)[1:]
        used = np.flatnonzero(gains)
        shares.append(gains[used] / gains.sum())
        features.append(binning.features[used])
    parts = (np.concatenate(shares), np.concatenate(features), offsets_of(list(map(len, shares))))
    return sparse.csr_matrix(parts, shape=(len(trees), binning.width))
