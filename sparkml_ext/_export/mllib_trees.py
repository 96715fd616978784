"""Forests to and from MLlib's table of nodes, in which a row is one node of one tree."""

import dataclasses
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from sparkml_ext._core.arrays import offsets_of
from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.predictor import PROBABILITY, arrow_of
from sparkml_ext._core.tree import editing
from sparkml_ext._core.tree.binning import Binning
from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._core.tree.leaf_statistics import GrownTree
from sparkml_ext._core.tree.nodes import LEAF, Tree, numeric_rules, read_numeric_rule, set_words
from sparkml_ext._core.tree.spread import Spread

_DOUBLES = pa.list_(pa.float64())
NODE_FIELDS = pa.schema(
    {
        "id": pa.int32(),
        "prediction": pa.float64(),
        "impurity": pa.float64(),
        "impurityStats": _DOUBLES,
        "rawCount": pa.int64(),
        "gain": pa.float64(),
        "leftChild": pa.int32(),
        "rightChild": pa.int32(),
    }
)
SPLIT_FIELDS = pa.schema(
    {"featureIndex": pa.int32(), "leftCategoriesOrThreshold": _DOUBLES, "numCategories": pa.int32()}
)
FIELDS = pa.schema([("treeID", pa.int32()), *NODE_FIELDS, *SPLIT_FIELDS])
_MOST_BINS = 2**16


def nodes_of(forest: Forest, index: int, entropy: bool) -> pa.RecordBatch:
    """MLlib finds importances from the statistics of inner nodes, so those are rebuilt too."""
    tree = forest.trees[index]
    is_split, left = ~tree.is_leaf, tree.nodes[:, 1]
    weights = tree.subtree_sums(tree.weights[tree.is_leaf].astype(np.float64))
    values = tree.node_values(forest.output_count)
    if forest.classes is None:
        predictions, impurity = values[:, 0], _compute_variances(forest, index, weights)
        shares = np.column_stack([np.ones(len(values)), predictions, impurity + predictions**2])
    else:
        shares = forest.averaged(values, 1)[PROBABILITY].clip(0, 1)
        predictions = shares.argmax(axis=1)
        by_class = special.entr(shares) / np.log(2) if entropy else shares * (1 - shares)
        impurity = by_class.sum(axis=1)
    gains, first = np.full(len(left), -1.0), left[is_split]
    if (
        forest.classes is None
    ):  # from the predictions, which are known even if the variances are not
        falls = sum(
            weights[c] * (predictions[c] - predictions[is_split]) ** 2 for c in (first, first + 1)
        )
    else:
        total = weights * impurity
        falls = total[is_split] - total[first] - total[first + 1]
    gains[is_split] = np.maximum(falls, 0) / weights[is_split]
    columns = [
        np.full(len(left), index),
        np.arange(len(left)),
        predictions,
        impurity,
        arrow_of(shares * weights[:, None]),
        np.ceil(weights).astype(np.int64),
        gains,
        np.where(is_split, left, -1),
        np.where(is_split, left + 1, -1),
        *_splits(forest, tree),
    ]
    return pa.record_batch(
        [
            pa.array(c).cast(f.type) if isinstance(c, np.ndarray) else c
            for c, f in zip(columns, FIELDS, strict=True)
        ],
        schema=FIELDS,
    )


def _compute_variances(forest: Forest, index: int, weights: np.ndarray) -> np.ndarray:
    """Return the variance of each node's labels; NaN for a format 1 forest that stored none."""
    tree = forest.trees[index]
    if forest.spread is None:
        return np.full(len(weights), np.nan)
    leaves = np.flatnonzero(tree.is_leaf)
    means, variances = forest.leaf_moments(index, leaves)
    deviations = means - np.average(means, weights=weights[leaves])
    moments = np.column_stack([deviations, variances + deviations**2]) * weights[leaves, None]
    node_means, node_squares = tree.subtree_sums(moments).T / weights
    return np.asarray(np.maximum(node_squares - node_means**2, 0))


def _splits(forest: Forest, tree: Tree) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """A column of strings gets one more code, as from a StringIndexer that keeps unknown values."""
    (column, _, rule), is_split, binning = tree.nodes.T, ~tree.is_leaf, forest.binning
    features, arities = np.full((2, len(column)), -1)
    features[is_split] = binning.features[column[is_split]]
    numeric, named, sets = is_split & (rule >= 0), forest.schema.levels(), {}
    sizes = numeric.astype(np.int64)
    for node in np.flatnonzero(is_split & (rule < 0)).tolist():
        arities[node] = binning.bin_counts[column[node]] - (features[node] not in named)
        right = np.roll(tree.bins_going_right(node, binning.bin_counts[column[node]]), -1)
        sets[node] = np.flatnonzero(~right[: arities[node]])
        sizes[node] = len(sets[node])
    offsets = offsets_of(sizes)
    listed = np.empty(offsets[-1])
    last_left = read_numeric_rule(rule[numeric])[0]
    listed[offsets[:-1][numeric]] = binning.upper_edges(column[numeric], last_left)
    for node, codes in sets.items():
        listed[offsets[node] : offsets[node + 1]] = codes
    return features, pa.ListArray.from_arrays(offsets.astype(np.int32), listed), arities


def forest_of(nodes: pa.Table, column: FeatureColumn, classes: Classes | None) -> Forest:
    """As in MLlib, NaN goes right, and an unknown code joins the side that has more codes."""
    nodes = nodes.sort_by([("treeID", "ascending"), ("id", "ascending")]).combine_chunks()
    binning, arities = _binning(nodes, column.width or 0)
    schema = FeatureSchema(
        (FeatureColumn(column.name, "vector", column.width, nominal_slots=arities),)
    )
    starts = offsets_of(np.bincount(nodes["treeID"].to_numpy()))
    built = [_build_tree(nodes[a:b], binning, classes) for a, b in itertools.pairwise(starts)]
    forest = Forest.of(schema, classes, binning, [grown.tree for grown in built])
    if classes is not None:
        return forest
    variances = np.concatenate([grown.variances for grown in built])
    return dataclasses.replace(forest, spread=Spread(variances))


def _binning(nodes: pa.Table, width: int) -> tuple[Binning, tuple[tuple[int, int], ...]]:
    splits = nodes.filter(pc.greater_equal(nodes["leftChild"], 0))
    numeric = splits.filter(pc.less(splits["numCategories"], 0))
    on_sets = splits.filter(pc.greater_equal(splits["numCategories"], 0))
    arities = dict(
        zip(*(on_sets[key].to_pylist() for key in ("featureIndex", "numCategories")), strict=True)
    )
    pairs = [numeric["featureIndex"].to_numpy(), _flat(numeric, "leftCategoriesOrThreshold")]
    features, thresholds = np.unique(pairs, axis=1)
    distinct, cuts = np.unique(features.astype(np.int64), return_counts=True)
    binning = Binning.of(width, distinct, cuts, thresholds, arities)
    if (binning.bin_counts > _MOST_BINS).any():
        raise ValueError(
            f"The forest splits a feature into more than {_MOST_BINS - 1:,} bins, the limit."
        )
    return binning, tuple(sorted(arities.items()))


def _build_tree(table: pa.Table, binning: Binning, classes: Classes | None) -> GrownTree:
    """MLlib numbers nodes depth first. Here each pair of children must lie side by side."""
    children = np.column_stack([table[key].to_numpy() for key in ("leftChild", "rightChild")])
    table = table.take(np.append(0, children[children[:, 0] >= 0]))
    pairs = np.cumsum(children[:, 0] >= 0)[table["id"].to_numpy()]
    is_split, features = table["leftChild"].to_numpy() >= 0, table["featureIndex"].to_numpy()
    statistics = _flat(table, "impurityStats").reshape(len(table), -1)
    weights = statistics[:, 0] if classes is None else statistics.sum(axis=1)

    nodes = np.full((len(table), 3), LEAF, np.int32)
    column_of = dict(zip(binning.features.tolist(), range(binning.columns), strict=True))
    nodes[is_split, 0] = [column_of[feature] for feature in features[is_split].tolist()]
    nodes[is_split, 1] = 2 * pairs[is_split] - 1
    nodes[is_split, 2], sets = _rules(table.filter(is_split), nodes[is_split, 0], binning)

    leaves = (statistics / np.where(weights > 0, weights, 1)[:, None])[~is_split]
    if classes is None or classes.outputs == 1:
        # A regression's leaves hold their row in `table` until compaction has reordered them.
        values = leaves[:, -1] if classes else np.flatnonzero(~is_split).astype(np.float64)
        counts, ranks = np.ones(len(values), np.int64), np.empty(0, np.int64)
    else:
        held = (leaves > 0) | (np.arange(classes.outputs) == leaves.argmax(axis=1)[:, None])
        values, counts, ranks = leaves[held], held.sum(axis=1), np.nonzero(held)[1]
    nodes[~is_split, 1], nodes[~is_split, 2] = offsets_of(counts)[:-1], counts
    gains = table["gain"].to_numpy() * weights * is_split
    weights, gains = np.maximum(weights, 1e-30), gains / (gains.max() or 1)
    tree = Tree(
        nodes,
        weights.astype(np.float32),
        gains.astype(np.float32),
        sets,
        values,
        ranks.astype(np.uint16),
    )
    tree = editing.compacted(tree, binning.bin_counts)
    if classes is not None:
        return GrownTree(tree)
    rows = tree.values.astype(np.int64)
    means, variances = (table[key].to_numpy()[rows] for key in ("prediction", "impurity"))
    return GrownTree(tree._replace(values=means), variances)


def _rules(
    splits: pa.Table, columns: np.ndarray, binning: Binning
) -> tuple[np.ndarray, np.ndarray]:
    listed, rules = _flat(splits, "leftCategoriesOrThreshold"), np.empty(len(splits), np.int64)
    offsets = offsets_of(pc.list_value_length(splits["leftCategoriesOrThreshold"]).to_numpy())
    for column in np.unique(columns[~binning.categorical[columns]]):
        own = np.flatnonzero(columns == column)
        last_left = 1 + np.searchsorted(binning.thresholds_of(column), listed[offsets[own]])
        rules[own] = numeric_rules(last_left, missing_right=True)
    sets, words = [np.empty(0, np.uint32)], 0
    for node in np.flatnonzero(binning.categorical[columns]):
        codes, bins = listed[offsets[node] : offsets[node + 1]], binning.bin_counts[columns[node]]
        right = np.ones(32 * set_words(bins), bool)
        right[0], right[1 + codes.astype(np.int64)] = len(codes) <= (bins - 1) // 2, False
        sets.append(np.packbits(right, bitorder="little").view("<u4"))
        rules[node], words = ~words, words + len(sets[-1])
    return rules, np.concatenate(sets)


def _flat(table: pa.Table, name: str) -> np.ndarray:
    return np.asarray(pc.list_flatten(table[name]).to_numpy(), np.float64)
