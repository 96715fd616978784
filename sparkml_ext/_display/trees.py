"""Trees as text."""

from collections.abc import Iterator

import numpy as np

from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._core.tree.nodes import CHILD, COLUMN, LEAF, Tree, read_numeric_rule
from sparkml_ext._display.document import name_of


class TreeText:
    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        schema = forest.schema
        self._names = schema.feature_names()
        self._levels = schema.levels()
        self._times = {
            at for at, kind in zip(schema.starts, schema.kinds, strict=False) if kind == "time"
        }

    def conditions(self, tree: Tree, node: int, brief: bool = False) -> tuple[str, str]:
        """What sends a row to the left child, and to the right one."""
        binning = self.forest.binning
        column, _, rule = tree.nodes[node].tolist()
        feature = int(binning.features[column])
        name = self._names[feature]
        if rule < 0:
            right = tree.bins_going_right(node, binning.bin_counts[column])
            levels = self._levels.get(feature, range(len(right)))
            missing_right = bool(right[0])
            names = [str(levels[code]) for code in np.flatnonzero(right[1:] != right[0])]
            if brief and len(", ".join(names)) > 36 and len(names) > 2:
                names = [*names[:2], f"+{len(names) - 2:,} more"]
            listed = ", ".join(names)
            sides = [f"{name} in {{{listed}}}", f"{name} not in {{{listed}}}"]
            sides = sides if missing_right else sides[::-1]
        else:
            last_left, missing_right = read_numeric_rule(rule)
            thresholds = binning.thresholds_of(column)
            if not 0 < last_left <= len(thresholds):
                sides = [f"{name} is present", f"{name} is missing"][:: 1 if missing_right else -1]
                return sides[0], sides[1]
            threshold: object = float(thresholds[last_left - 1])
            if brief and feature in self._times:
                threshold = np.datetime64(int(thresholds[last_left - 1]), "s")
            elif brief:
                threshold = f"{threshold:.6g}"
            sides = [f"{name} {sign} {threshold}" for sign in ("<=", ">")]
        sides[int(missing_right)] += " or missing"
        return sides[0], sides[1]

    def prediction(self, tree: Tree, leaf: int) -> str:
        _, first, count = tree.nodes[leaf]
        values, classes = tree.values[first : first + count], self.forest.classes
        if classes is None:
            return str(float(values[0]))
        if len(tree.classes):
            rank, share = tree.classes[first + values.argmax()], values.max()
        else:
            rank, share = (-1, values[0]) if values[0] > 0.5 else (0, 1 - values[0])
        return f"{name_of(classes.seen_values[rank])} ({share:.3g})"

    def lines(self, tree: Tree, indent: int) -> Iterator[str]:
        """In the layout of MLlib's `toDebugString`."""
        stack = [(0, indent, "")]
        while stack:
            node, depth, heading = stack.pop()
            if heading:
                yield " " * (depth - 1) + heading
            if tree.nodes[node, COLUMN] == LEAF:
                yield " " * depth + f"Predict: {self.prediction(tree, node)}"
            else:
                left, (first, second) = int(tree.nodes[node, CHILD]), self.conditions(tree, node)
                stack += [
                    (left + 1, depth + 1, f"Else ({second})"),
                    (left, depth + 1, f"If ({first})"),
                ]
