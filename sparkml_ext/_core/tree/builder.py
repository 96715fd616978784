"""Writing nodes into preallocated arrays."""

import numpy as np

from sparkml_ext._core.jit import helper
from sparkml_ext._core.tree.nodes import CHILD, COLUMN, FIRST_VALUE, LEAF, RULE, VALUE_COUNT, Tree
from sparkml_ext._core.tree.rules import FIRST_OUTPUT, WEIGHT, Rules
from sparkml_ext._core.tree.splitting import BEST_COLUMN, BEST_RULE, GAIN, Search

# The fields of `used`: how much of each array is written.
NODES, SETS, VALUES = range(3)


def allocate(roots: int, nodes: int, words: int, values: int) -> tuple[Tree, np.ndarray]:
    """Room for a tree, and `used`. Pages that are never written take no memory."""
    tree = Tree(
        np.empty((nodes, 3), np.int32),
        np.empty(nodes, np.float32),
        np.empty(nodes, np.float32),
        np.empty(words, np.uint32),
        np.empty(values),
        np.empty(values, np.uint16),
    )
    return tree, np.array([roots, 0, 0], np.int64)


def trimmed(tree: Tree, used: np.ndarray, rules: Rules) -> Tree:
    nodes, words, values = used
    classes = values if rules.channels > FIRST_OUTPUT + 2 else 0
    sizes = (nodes, nodes, nodes, words, values, classes)
    return Tree(*(array[:size].copy() for array, size in zip(tree, sizes, strict=True)))


@helper
def write_leaf(
    tree: Tree, used: np.ndarray, node: int, totals: np.ndarray, outputs: np.ndarray
) -> None:
    """`outputs` lists, in order, at least the output channels where `totals` is not zero."""
    first = end = used[VALUES]
    one_output = len(totals) <= FIRST_OUTPUT + 2
    for index in range(1 if one_output else len(outputs)):
        channel = len(totals) - 1 if one_output else outputs[index]
        if one_output or totals[channel]:
            tree.values[end] = totals[channel] / totals[WEIGHT]
            tree.classes[end] = channel - FIRST_OUTPUT
            end += 1
    used[VALUES] = end
    tree.nodes[node, COLUMN] = LEAF
    tree.nodes[node, FIRST_VALUE] = first
    tree.nodes[node, VALUE_COUNT] = end - first
    tree.weights[node] = totals[WEIGHT]
    tree.gains[node] = 0


@helper
def write_split(
    tree: Tree, used: np.ndarray, node: int, totals: np.ndarray, rules: Rules, search: Search
) -> int:
    """Write the search's best split, reserve two children, and return the left one."""
    column, rule = int(search.best[BEST_COLUMN]), int(search.best[BEST_RULE])
    if rule < 0:
        rule = ~used[SETS]
        for word in range((rules.bin_counts[column] + 31) >> 5):
            tree.sets[used[SETS]] = search.best_set[word]
            used[SETS] += 1
    left = used[NODES]
    used[NODES] += 2
    tree.nodes[node, COLUMN] = column
    tree.nodes[node, CHILD] = left
    tree.nodes[node, RULE] = rule
    tree.weights[node] = totals[WEIGHT]
    tree.gains[node] = search.best[GAIN] * rules.gain_scale
    return left
