"""Class labels: which there are, and their order in `probability`."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.compatibility import check_same_labels
from sparkml_ext._core.features.faults import check_utf8
from sparkml_ext._core.features.matching import normalize_text
from sparkml_ext._core.records import build_record, get_stored_values

Label = float | bool | str

MAX_CLASSES = 10_000
MAX_DIRECT_LABEL = 99


@dataclass(frozen=True)
class Classes:
    values: tuple[Label, ...]  # in the order of `probability`
    seen: tuple[int, ...]  # the positions of those that training saw
    positive: int | None = None  # a position, if training saw two
    indexer_labels: tuple[str, ...] = ()  # what the values stand for, if a StringIndexer made them

    @classmethod
    def of(cls, labels: list[Label], indexed: int | None, positive: Label | None) -> "Classes":
        """Order the labels seen. `indexed` is the count that a StringIndexer's metadata states."""
        labels = sorted(labels)
        values = labels
        if indexed is not None and not are_indices(labels, indexed - 1):
            raise DataError(
                f"The label's metadata lists {indexed} classes, but the labels run from "
                f"{labels[0]} to {labels[-1]}. Index the label again, or drop its metadata."
            )
        if indexed is not None or are_indices(labels, MAX_DIRECT_LABEL):
            values = [float(index) for index in range(indexed or int(labels[-1]) + 1)]
        position = {value: index for index, value in enumerate(values)}
        seen = tuple(position[label] for label in labels)
        return cls(tuple(values), seen).with_positive(positive)

    def with_positive(self, positive: Label | None, more_to_come: bool = False) -> "Classes":
        """Mark the positive one of two classes: by default, the greater."""
        labels = self.seen_values
        if len(labels) != 2 and (positive is None or more_to_come):
            return replace(self, positive=None)
        positive = max(labels) if positive is None else positive
        if len(labels) != 2 or positive not in labels:
            raise DataError(
                f"positiveLabel {positive!r} must be one of exactly two classes, but the labels "
                f"are {listed(labels)}."
            )
        return replace(self, positive=self.values.index(positive))

    def append_classes(self, other: "Classes") -> "Classes":
        """No class moves. Small integer labels index `probability` for as long as they can."""
        check_same_labels("labelCol", self.indexer_labels, other.indexer_labels)
        known = set(self.seen_values)
        new = [label for label in other.seen_values if label not in known]
        is_indexed = self.are_indices and are_indices([*self.values, *new], MAX_DIRECT_LABEL)
        appended = map(float, range(int(max(new, default=0)) + 1)) if is_indexed else new
        values = tuple(dict.fromkeys([*self.values, *appended]))
        return Classes(values, (*self.seen, *map(values.index, new)), None, self.indexer_labels)

    @property
    def seen_values(self) -> list[Label]:
        return [self.values[position] for position in self.seen]

    @property
    def are_indices(self) -> bool:
        """Whether they are 0, 1, 2, ..., as in MLlib."""
        return isinstance(self.values[0], float) and self.values == tuple(range(len(self.values)))

    @property
    def outputs(self) -> int:
        """How many numbers a model must give: one serves two classes."""
        return len(self.seen) if len(self.seen) > 2 else 1

    def encode(self, labels: pa.Array) -> np.ndarray:
        """Each label's rank among the classes seen."""
        ranks = pc.index_in(labels, value_set=pa.array(self.seen_values, labels.type))
        if ranks.null_count:
            raise DataError(
                "The input changed during training: Spark had to compute it again, and it gave "
                "new labels. Write it to storage first, and train on that."
            )
        return ranks.to_numpy()

    def check_same(self, initial: "Classes | None") -> None:
        theirs = initial.seen_values if initial else []
        if theirs != self.seen_values:
            raise DataError(
                f"initialModel has the classes {listed(theirs)}, but the rows have "
                f"{listed(self.seen_values)}."
            )
        assert initial is not None
        check_same_labels("labelCol", initial.indexer_labels, self.indexer_labels)

    def widen(self, by_rank: np.ndarray, absent: float = 0.0) -> np.ndarray:
        """Columns for the classes seen -> columns for all classes."""
        if self.seen == tuple(range(len(self.values))):
            return by_rank
        wide = np.full((len(by_rank), len(self.values)), absent)
        wide[:, self.seen] = by_rank
        return wide

    def to_json(self) -> dict[str, Any]:
        return get_stored_values(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Classes":
        return build_record(cls, stored)


# A stream's order of boolean labels is known before either has been seen.
BOOLEAN_CLASSES = Classes((False, True), ())


def are_indices(labels: list[Label], highest: int) -> bool:
    return all(
        isinstance(label, float) and label.is_integer() and 0 <= label <= highest
        for label in labels
    )


def listed(labels: list[Label]) -> str:
    return ", ".join(map(repr, labels[:10])) + (", ..." if len(labels) > 10 else "")


def check_distinguishable(
    subject: str, labels: Iterable[Label], normalize: Callable[[str], str] = normalize_text
) -> None:
    """Raise if two different string labels are equal after `normalize`."""
    labels_by_key: dict[str, str] = {}
    for label in sorted(label for label in labels if isinstance(label, str)):
        other = labels_by_key.setdefault(normalize(label), label)
        if other != label:
            raise DataError(
                f"{subject} has the classes {other!a} and {label!a}, which look like two spellings "
                "of one class. Spell them alike, or give them distinct names."
            )


class ClassTotals:
    """The weight of each class. A mergeable state."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.weights: Counter[Label] = Counter()

    def update(self, labels: pa.Array, weights: np.ndarray | None) -> None:
        encoded = labels.dictionary_encode()
        check_utf8(f"labelCol '{self.name}'", encoded.dictionary)
        totals = np.bincount(encoded.indices.to_numpy(), weights)
        self.add(dict(zip(encoded.dictionary.to_pylist(), totals.tolist(), strict=True)))

    def merge(self, other: "ClassTotals") -> "ClassTotals":
        self.add(other.weights)
        return self

    def add(self, weights: Mapping[Label, float]) -> None:
        self.weights.update(weights)
        if len(self.weights) > MAX_CLASSES:
            raise self._continuous(f"more than {MAX_CLASSES:,} distinct values, the limit")

    def labels(self, rows: int) -> list[Label]:
        """The labels seen, unless they look like measurements."""
        labels = list(self.weights)
        check_distinguishable(f"labelCol '{self.name}'", labels)
        if isinstance(labels[0], float):
            if max(abs(float(label)) for label in labels) >= 2**53:
                raise DataError(
                    f"labelCol '{self.name}' holds numbers too long to be told apart as doubles. "
                    "Cast it to string."
                )
            whole = all(float(label).is_integer() for label in labels)
            mostly_unique = len(labels) > rows / 2
            if whole:
                continuous = mostly_unique and len(labels) > MAX_DIRECT_LABEL + 1
            else:
                continuous = len(labels) > (2 if mostly_unique else 20)
            if continuous:
                raise self._continuous(f"{len(labels):,} distinct values in {rows:,} rows")
        return labels

    def _continuous(self, found: str) -> DataError:
        return DataError(
            f"labelCol '{self.name}' has {found}. If it is a quantity, use the regressor; if "
            "these really are classes, use fewer, or cast them to strings."
        )

    def multipliers(
        self, classes: Classes, request: str | Mapping[Any, float], more_to_come: bool = False
    ) -> np.ndarray:
        """The weight that `classWeight` gives each class seen."""
        labels = classes.seen_values
        if isinstance(request, str):
            # Rounded, because the last digits of a sum of floats depend on the partitions.
            totals = np.array([float(f"{self.weights[label]:.9g}") for label in labels])
            return totals.sum() / (len(labels) * totals)
        # A saved param map has passed through JSON, which turns keys into strings.
        spellings: dict[Any, Label] = {json.dumps(value): value for value in classes.values}
        spellings |= {f"{v:.0f}": v for v in classes.values if isinstance(v, float) and v % 1 == 0}
        spellings |= {value: value for value in classes.values}
        unknown = [key for key in request if key not in spellings]
        # Labels 1 and 2 leave a position for 0. A key for it is a mistake, unless an indexer lists
        # that class or every class seen has a key of its own.
        named = {spellings[key] for key in request if key in spellings}
        if not (classes.indexer_labels or named.issuperset(labels)):
            unknown = [key for key in request if spellings.get(key) not in labels]
        if unknown and not more_to_come:
            raise DataError(
                f"classWeight names {listed(unknown)}, but the classes are {listed(labels)}."
            )
        weights = {spellings.get(key): weight for key, weight in request.items()}
        return np.array([weights.get(label, 1.0) for label in labels], np.float64)
