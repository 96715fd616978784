"""Changes to a tree's structure."""

import heapq

import numpy as np
from scipy import sparse

from sparkml_ext._core.jit import frozen, kernel
from sparkml_ext._core.tree.nodes import CHILD, COLUMN, FIRST_VALUE, LEAF, RULE, VALUE_COUNT, Tree


def seedling() -> Tree:
    """A root that awaits its first graft."""
    nothing = np.zeros(1, np.float32)
    empty = (np.empty(0, kind) for kind in (np.uint32, np.float64, np.uint16))
    return Tree(np.array([[LEAF, 0, 0]], np.int32), nothing, nothing, *empty)


def grafted(tree: Tree, leaves: np.ndarray, subtrees: Tree) -> Tree:
    """Replace each leaf by a subtree. Old nodes keep their numbers, and new ones follow."""
    roots, is_leaf, nodes = len(leaves), subtrees.is_leaf, subtrees.nodes.copy()
    nodes[:, CHILD] += np.where(is_leaf, len(tree.values), len(tree.nodes) - roots)
    nodes[nodes[:, RULE] < 0, RULE] -= len(tree.sets)
    by_node = []
    for old, new in zip(tree[:3], (nodes, subtrees.weights, subtrees.gains), strict=True):
        by_node.append(np.concatenate([old, new[roots:]]))
        by_node[-1][leaves] = new[:roots]
    return Tree(*by_node, *map(np.concatenate, zip(tree[3:], subtrees[3:], strict=True)))


def compacted(tree: Tree, bin_counts: np.ndarray) -> Tree:
    """The nodes in breadth-first order, without what grafting or pruning left unused."""
    new = Tree(*(np.empty(array.shape, array.dtype) for array in tree))
    source = np.zeros(len(tree.nodes), np.int64)
    nodes, words, values = _copy(Tree(*map(frozen, tree)), frozen(bin_counts), source, new)
    sizes = (nodes, nodes, nodes, words, values, values)
    return Tree(*(array[:size] for array, size in zip(new, sizes, strict=True)))


@kernel
def _copy(old: Tree, bin_counts: np.ndarray, source: np.ndarray, new: Tree) -> tuple[int, int, int]:
    """`source` is the queue: the old number of each new node."""
    node, nodes, words, values = 0, 1, 0, 0
    while node < nodes:
        was = source[node]
        column, child, rule = old.nodes[was, COLUMN], old.nodes[was, CHILD], old.nodes[was, RULE]
        new.nodes[node, COLUMN], new.nodes[node, RULE] = column, rule
        new.weights[node], new.gains[node] = old.weights[was], old.gains[was]
        if column == LEAF:
            new.nodes[node, FIRST_VALUE] = values
            for at in range(child, child + rule):
                new.values[values] = old.values[at]
                if len(old.classes):
                    new.classes[values] = old.classes[at]
                values += 1
        else:
            new.nodes[node, CHILD] = nodes
            source[nodes], source[nodes + 1] = child, child + 1
            nodes += 2
            if rule < 0:
                new.nodes[node, RULE] = ~words
                for at in range(~rule, ~rule + (bin_counts[column] + 31 >> 5)):
                    new.sets[words] = old.sets[at]
                    words += 1
        node += 1
    return nodes, words, values


def find_parents(tree: Tree) -> np.ndarray:
    """Return each node's parent, for a compacted tree. The root is its own."""
    return np.append(0, np.flatnonzero(~tree.is_leaf).repeat(2))


def cut_at(tree: Tree, is_leaf: np.ndarray, bin_counts: np.ndarray) -> tuple[Tree, np.ndarray]:
    """Return the compacted tree with these nodes as leaves, and its leaves' old node numbers.

    The caller must set the leaves' values.
    """
    nodes, leaves = tree.nodes.copy(), np.flatnonzero(is_leaf)
    nodes[leaves, COLUMN], nodes[leaves, FIRST_VALUE], nodes[leaves, VALUE_COUNT] = LEAF, leaves, 1
    numbers, gains = np.arange(len(nodes), dtype=np.float64), tree.gains * ~is_leaf
    cut = compacted(
        Tree(nodes, tree.weights, gains, tree.sets, numbers, tree.classes[:0]), bin_counts
    )
    return cut, cut.values.astype(np.int64)


def set_leaf_shares(tree: Tree, shares: sparse.csr_matrix) -> Tree:
    """Return the tree with these class shares, a row for each leaf in node order."""
    nodes, leaves = tree.nodes.copy(), np.flatnonzero(tree.is_leaf)
    shares.sort_indices()
    nodes[leaves, FIRST_VALUE], nodes[leaves, VALUE_COUNT] = (
        shares.indptr[:-1],
        np.diff(shares.indptr),
    )
    return tree._replace(nodes=nodes, values=shares.data, classes=shares.indices.astype(np.uint16))


def limit_leaves(tree: Tree, max_leaves: int, bin_counts: np.ndarray) -> Tree:
    """Keep the splits of a compacted tree that best-first growth would have made."""
    if len(tree.nodes) < 2 * max_leaves:
        return tree
    is_split, left, gains = (a.tolist() for a in (~tree.is_leaf, tree.nodes[:, CHILD], tree.gains))
    candidates, is_leaf = [(0.0, 0)], np.ones(len(left), bool)
    for _ in range(max_leaves - 1):
        node = heapq.heappop(candidates)[1]
        is_leaf[node] = False
        for child in (left[node], left[node] + 1):
            if is_split[child]:
                heapq.heappush(candidates, (-gains[child], child))
    return _merge_leaves(tree, is_leaf, bin_counts)


def _merge_leaves(tree: Tree, is_leaf: np.ndarray, bin_counts: np.ndarray) -> Tree:
    """Turn these nodes into leaves, each with the weighted mean of the leaves below it."""
    cut, old_nodes = cut_at(tree, is_leaf, bin_counts)
    owners, parents = np.full(len(is_leaf), -1), find_parents(tree)
    owners[old_nodes] = np.arange(len(old_nodes))
    for level in tree.levels()[1:]:
        owners[level] = np.maximum(owners[level], owners[parents[level]])
    leaves = np.flatnonzero(tree.is_leaf)
    owners, weights = owners[leaves], tree.weights[leaves].astype(np.float64)
    weights /= np.bincount(owners, weights)[owners]
    means = sparse.csr_matrix((weights, (owners, np.arange(len(leaves))))) @ tree.leaf_values(
        leaves
    )
    if len(tree.classes):
        return set_leaf_shares(cut, means)
    return cut._replace(values=means.toarray().ravel())


def pruned(tree: Tree, bin_counts: np.ndarray) -> Tree:
    """Turn each subtree whose leaves all favour one class into a leaf."""
    is_leaf, left = tree.is_leaf, tree.nodes[:, CHILD]
    leaves = np.flatnonzero(is_leaf)
    shares = tree.leaf_values(leaves)
    favourite = np.full(len(is_leaf), -1)
    several = len(tree.classes) > 0
    favourite[leaves] = np.ravel(shares.argmax(axis=1)) if several else shares.data > 0.5
    splits = [level[~is_leaf[level]] for level in tree.levels()]
    for level in reversed(splits):
        agreed = level[favourite[left[level]] == favourite[left[level] + 1]]
        favourite[agreed] = favourite[left[agreed]]
    return _merge_leaves(tree, favourite >= 0, bin_counts)
