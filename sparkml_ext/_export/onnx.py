"""A predictor as an ONNX graph that computes in doubles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparkml_ext._core.arrays import offsets_of, ranges
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.neural.model import Network
from sparkml_ext._core.predictor import PREDICTION, PROBABILITY, Predictor
from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._core.tree.nodes import Tree, read_numeric_rule
from sparkml_ext._export.graph import DOUBLE, FLOAT, INT64, ML, STRING, Graph, tensor, too_large

_MOST_NODES = 2**24  # a leaf's number passes through a float32
_MOST_CELLS = 2**27
_MODES = np.array([b"LEAF", b"BRANCH_LEQ", b"BRANCH_LT", b"BRANCH_EQ"], object)
_LEAF, _AT_MOST, _BELOW, _EQUAL = range(4)


class _Features(NamedTuple):
    values: str  # (rows, features)
    bins: str | None  # (rows, categories) int64: 0 for missing, else 1 + the code
    categories: np.ndarray  # their features


def to_onnx(predictor: Predictor, thresholds: Sequence[float] | None) -> Any:
    graph = Graph()
    features, classes = _features(graph, predictor.schema), predictor.classes
    if isinstance(predictor, Forest):
        result = _forest(graph, features, predictor)
    elif isinstance(predictor, Linear):
        layer = np.vstack([predictor.coefficients, predictor.intercepts])
        result = _first_layer(graph, features, predictor.one_hot, layer, predictor.means)
        result = graph("Exp", result) if predictor.loss == "poisson" else result
    else:
        assert isinstance(predictor, Network)
        result = _network(graph, features, predictor)

    if classes is not None:
        scores = _class_scores(graph, result, predictor, classes)
        _choose(graph, scores, classes, thresholds, predictor.has_probabilities)
    elif isinstance(predictor, Network) and predictor.array_label:
        graph.output(PREDICTION, result, predictor.label_shifts.astype(np.float64))
    else:
        graph.output(PREDICTION, graph("Squeeze", result, [1]), np.zeros(()))
    return graph.model()


def _features(graph: Graph, schema: FeatureSchema) -> _Features:
    parts = []
    for column in schema.columns:
        if column.kind == "vector":
            parts.append(graph.input(column.name, DOUBLE, column.width or 0))
            continue
        values = graph.input(column.name, STRING if column.kind == "category" else DOUBLE)
        if column.kind == "category":
            known_codes = {level: code for code, level in enumerate(column.levels)} or {"": -1}
            table = {"keys_strings": list(known_codes), "values_int64s": list(known_codes.values())}
            values = graph("LabelEncoder", values, domain=ML, default_int64=-1, **table)
            values = graph("Cast", values, to=DOUBLE)
        parts.append(graph("Unsqueeze", values, [1]))
    values, arities = graph("Concat", *parts, axis=1), schema.arities()
    if schema.float32_mask is not None:
        rounded = graph("Cast", graph("Cast", values, to=FLOAT), to=DOUBLE)
        values = graph("Where", schema.float32_mask, rounded, values)
    categories = np.array(list(arities), np.int64)
    if not arities:
        return _Features(values, None, categories)
    codes = graph("Gather", values, categories, axis=1)
    limits = np.array(list(arities.values()), np.float64)
    within = graph("And", graph("Greater", codes, -1.0), graph("Less", codes, limits))
    whole = graph("Cast", graph("Where", within, codes, -1.0), to=INT64)
    known = graph("Equal", graph("Cast", whole, to=DOUBLE), codes)
    return _Features(values, graph("Where", known, graph("Add", whole, 1), 0), categories)


def _first_layer(
    graph: Graph, features: _Features, one_hot: OneHot, layer: np.ndarray, means: np.ndarray
) -> str:
    """`layer` has a row for each one-hot column, then the bias."""
    selected_features, starts = np.unique(one_hot.features, return_index=True)
    is_category, values = np.isin(selected_features, features.categories), features.values
    if one_hot.selected_columns is not None:
        values = graph("Gather", values, selected_features, axis=1)
    absent = graph("Or", graph("IsNaN", values), is_category)
    filled = graph("Where", absent, means[starts] * ~is_category, values)
    result = graph("Add", graph("MatMul", filled, layer[starts]), layer[-1])
    if features.bins is None:
        return result
    category_starts = starts[np.searchsorted(selected_features, features.categories)]
    picked = graph("Gather", layer, graph("Add", features.bins, category_starts))
    return graph("Add", result, graph("ReduceSum", picked, [1], keepdims=0))


def _network(graph: Graph, features: _Features, network: Network) -> str:
    first, *layers = network.in_input_units()
    values = _first_layer(graph, features, network.one_hot, first, network.scaling.means)
    for layer, activation in zip(layers, network.shape.activations, strict=True):
        active = _gelu(graph, values) if activation == "gelu" else graph(activation.title(), values)
        values = graph("Add", graph("MatMul", active, layer[:-1]), layer[-1])
    return values


def _gelu(graph: Graph, values: str) -> str:
    cubic = graph("Add", graph("Mul", graph("Mul", values, values), 0.044715), 1.0)
    turned = graph("Tanh", graph("Mul", graph("Mul", values, math.sqrt(2 / math.pi)), cubic))
    return graph("Mul", graph("Mul", values, 0.5), graph("Add", turned, 1.0))


def _forest(graph: Graph, features: _Features, forest: Forest) -> str:
    """The ensemble gives each tree's row in a table of leaves, since its own sums are float32."""
    values = features.values
    sources = forest.binning.features.copy()
    if features.bins is not None:
        values = graph("Concat", values, graph("Cast", features.bins, to=DOUBLE), axis=1)
        place = {
            feature: forest.schema.width + at for at, feature in enumerate(features.categories)
        }
        sources = np.array([place.get(feature, feature) for feature in sources], np.int64)
    leaves = [np.flatnonzero(tree.is_leaf) for tree in forest.trees]
    count = sum(map(len, leaves))
    if len(forest.joined.nodes) > _MOST_NODES or count * forest.output_count > _MOST_CELLS:
        raise too_large()
    tables = [_node_table(forest, tree, sources) for tree in forest.trees]
    nodes = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    trees = np.arange(len(forest))
    owners = trees.repeat(list(map(len, leaves))).tolist()
    numbers = graph(
        "TreeEnsembleRegressor",
        values,
        domain=ML,
        n_targets=len(forest),
        nodes_treeids=trees.repeat([len(table["modes"]) for table in tables]).tolist(),
        nodes_values_as_tensor=tensor(nodes.pop("values")),
        **{f"nodes_{name}": array.tolist() for name, array in nodes.items()},
        target_treeids=owners,
        target_ids=owners,
        target_nodeids=np.concatenate(leaves).tolist(),
        target_weights_as_tensor=tensor(np.arange(count, dtype=np.float64)),
    )
    pairs = zip(forest.trees, leaves, strict=True)
    table = np.vstack([tree.leaf_values(own, forest.output_count).toarray() for tree, own in pairs])
    reached = graph("Gather", table, graph("Cast", numbers, to=INT64))
    return graph("ReduceMean", reached, axes=[1], keepdims=0)


def _node_table(forest: Forest, tree: Tree, sources: np.ndarray) -> dict[str, np.ndarray]:
    """A split on a set of levels becomes a chain of tests that share their children."""
    column, left, rule = tree.nodes.astype(np.int64).T
    is_split, binning = ~tree.is_leaf, forest.binning
    numeric, on_sets = np.flatnonzero(is_split & (rule >= 0)), np.flatnonzero(is_split & (rule < 0))
    last_left, missing_right = read_numeric_rule(rule[numeric])
    modes, feature, missing_left = np.zeros((3, len(left)), np.int64)
    values, if_true, if_false = np.zeros(len(left)), left * is_split, (left + 1) * is_split
    feature[is_split], missing_left[numeric] = sources[column[is_split]], ~missing_right
    modes[numeric] = np.where(last_left > 0, _AT_MOST, _BELOW)
    values[numeric], modes[on_sets] = binning.upper_edges(column[numeric], last_left), _EQUAL

    listed = [np.empty(0, np.int64)]
    for node in on_sets.tolist():
        right = tree.bins_going_right(node, binning.bin_counts[column[node]])
        lists_right = right.any() and (right.all() or 2 * right.sum() <= len(right))
        listed.append(np.flatnonzero(right == lists_right))
        if_true[node], if_false[node] = left[node] + lists_right, left[node] + 1 - lists_right
    sizes = np.array(list(map(len, listed[1:])), np.int64)
    owners, is_first = on_sets.repeat(sizes), ranges(0, sizes) == 0
    links = np.where(is_first, owners, len(left) + np.cumsum(~is_first) - 1)
    source = np.concatenate([np.arange(len(left)), owners[~is_first]])
    values, if_false = values[source], if_false[source]
    values[links] = np.concatenate(listed)
    goes_on = np.delete(np.arange(len(links)), offsets_of(sizes)[1:] - 1)
    if_false[links[goes_on]] = links[goes_on + 1]
    return {
        "nodeids": np.arange(len(source)),
        "featureids": feature[source],
        "modes": _MODES[modes[source]],
        "values": values,
        "truenodeids": if_true[source],
        "falsenodeids": if_false,
        "missing_value_tracks_true": missing_left[source],
    }


def _class_scores(graph: Graph, result: str, predictor: Predictor, classes: Classes) -> str:
    """(rows, classes seen): probabilities, if the model has them."""
    if len(classes.seen) == 1:
        return graph("Add", graph("Mul", graph("ReduceMean", result, axes=[1]), 0.0), 1.0)
    if isinstance(predictor, Forest):
        binary = len(classes.seen) == 2
        return graph("Concat", graph("Sub", 1.0, result), result, axis=1) if binary else result
    if isinstance(predictor, Linear) and len(classes.seen) == 2:
        result = graph("Mul", result, [-0.5, 0.5])
    return graph("Softmax", result, axis=1) if predictor.has_probabilities else result


def _choose(
    graph: Graph, scores: str, classes: Classes, thresholds: Sequence[float] | None, probable: bool
) -> None:
    weighed, labels = scores, np.array(classes.seen_values)
    if thresholds is not None:
        weighed = graph("Div", scores, np.maximum(np.take(thresholds, classes.seen), 1e-300))
    chosen = graph("Gather", labels, graph("ArgMax", weighed, axis=1, keepdims=0))
    graph.output(PREDICTION, chosen, np.asarray(labels[0]))
    if probable:
        spread = classes.widen(np.eye(len(labels)))
        graph.output(PROBABILITY, graph("MatMul", scores, spread), spread[0])
