"""What all reports do."""

import base64
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sparkml_ext._core import records
from sparkml_ext._core.errors import counted
from sparkml_ext._core.features.labels import Label
from sparkml_ext._core.formats import FORMAT_VERSION, REPORT_CLASS_PATHS
from sparkml_ext._core.metrics.groups import BUCKETS
from sparkml_ext._display.document import Document, Table
from sparkml_ext._reports.suggestions import format_suggestion

LARGER, SMALLER, NEITHER = 1, -1, 0
_REPORT_NAMES = {class_path: name for name, class_path in REPORT_CLASS_PATHS.items()}


class UndefinedError(ValueError):
    """The rows at hand give a metric no value. The message says why."""


class Metric(NamedTuple):
    compute: Callable[[Any], float]
    better: int  # a tuner cannot use a metric for which this is NEITHER
    needs: str = ""  # an input without which it is left out


@dataclass(frozen=True)
class Options:
    """The evaluator's params that shape metrics but not tallies."""

    metricLabel: Label | None = None
    beta: float = 1.0
    topK: int = 2
    liftFraction: float = 0.1
    numBins: int = 0
    throughOrigin: bool = False
    quantile: float = 0.9
    classNames: tuple[str, ...] = ()  # of the labels 0, 1, 2, ..., from a StringIndexer


class Report(ABC):
    """Every metric of some predictions, as `report.name` or `report["name"]`.

    A metric that the rows leave undefined is NaN, and `undefined` says why.
    """

    METRICS: ClassVar[Mapping[str, Metric]]
    _TITLE: ClassVar[str]

    def __init__(
        self,
        tally: Any,
        options: Options | None = None,
        skippedRows: int = 0,
        unseen_counts: Mapping[str, int] | None = None,
    ) -> None:
        self._tally, self._options = tally, options or Options()
        self.skippedRows = skippedRows
        self._unseen_counts = dict(unseen_counts or {})

    @property
    def unseenLevelShares(self) -> dict[str, float]:
        """From `model.evaluate`: by category column, the share of rows with an unknown level."""
        return {name: count / self.numInstances for name, count in self._unseen_counts.items()}

    @property
    def numInstances(self) -> int:
        return int(self._tally.rows)

    @property
    def _subject(self) -> Any:
        """What the metrics are computed from."""
        return self

    def _has(self, needed: str) -> bool:
        return True

    def keys(self) -> list[str]:
        """The names of the metrics."""
        return [name for name, metric in self.METRICS.items() if self._has(metric.needs)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def _compute(self, name: str) -> float:
        if name not in self.METRICS:
            raise KeyError(f"There is no metric {name}.{format_suggestion(name, self.METRICS)}")
        metric = self.METRICS[name]
        if not self._has(metric.needs):
            raise KeyError(
                f"{name} needs {metric.needs}, but the evaluator has no column set for that."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            value = float(metric.compute(self._subject))
        if not math.isfinite(value):
            raise UndefinedError("the values are too large to be squared")
        return value

    def defined(self, name: str) -> float:
        """The metric, or a ValueError with the reason why it has no value."""
        try:
            return self._compute(name)
        except UndefinedError as reason:
            raise ValueError(f"{name} is undefined: {reason}.") from None

    def __getitem__(self, name: str) -> float:
        try:
            return self._compute(name)
        except UndefinedError:
            return math.nan

    def __getattr__(self, name: str) -> float:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.keys()]

    def toDict(self) -> dict[str, float]:
        return {name: self[name] for name in self}

    @cached_property
    def undefined(self) -> dict[str, str]:
        """The reason for each metric that has no value."""
        reasons = {}
        for name in self:
            try:
                self._compute(name)
            except UndefinedError as reason:
                reasons[name] = str(reason)
        return reasons

    def merge(self, other: Self) -> Self:
        """The report on the rows of both. Neither is changed."""
        if type(other) is not type(self):
            raise TypeError(f"A {type(self).__name__} cannot merge with a {type(other).__name__}.")
        tally = self._tally.merge(other._tally, BUCKETS)
        unseen_counts = {
            name: count + other._unseen_counts[name]
            for name, count in self._unseen_counts.items()
            if name in other._unseen_counts
        }
        return type(self)(tally, self._options, self.skippedRows + other.skippedRows, unseen_counts)

    def toJson(self) -> str:
        """The metrics, and the whole tally, so that a report read back still merges."""
        arrays: records.Arrays = {}
        stored = {
            "format": FORMAT_VERSION,
            "report": _REPORT_NAMES[records.get_class_path(type(self))],
            "metrics": {k: v if math.isfinite(v) else None for k, v in self.toDict().items()},
            "skippedRows": self.skippedRows,
            "unseenLevelCounts": self._unseen_counts,
            "options": records.get_stored_values(self._options),
            "tally": records.pack(self._tally, arrays),
            "arrays": {
                name: [a.dtype.str, a.shape, base64.b64encode(a.tobytes()).decode()]
                for name, a in arrays.items()
            },
        }
        return json.dumps(stored)

    @classmethod
    def fromJson(cls, text: str) -> Self:
        try:
            stored = json.loads(text)
            if stored["format"] > FORMAT_VERSION:
                raise ValueError("a newer sparkml_ext wrote it")
            arrays = {
                name: np.frombuffer(base64.b64decode(data), kind).reshape(shape)
                for name, (kind, shape, data) in stored["arrays"].items()
            }
            report_class = records.import_class(REPORT_CLASS_PATHS[stored["report"]])
            if not issubclass(report_class, cls):
                raise ValueError(f"it holds a {stored['report']}")
            tally = records.unpack(stored["tally"], arrays)
            options = records.build_record(Options, stored["options"])
            report: Self = report_class(
                tally, options, stored["skippedRows"], stored.get("unseenLevelCounts")
            )
            return report
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(f"This is not the JSON of a {cls.__name__}: {error!r}.") from error

    @abstractmethod
    def plot(self) -> Any:
        """A matplotlib figure. Needs the extra sparkml_ext[plot]."""

    @abstractmethod
    def _tables(self) -> list[Table]: ...

    def _metric_table(self, title: str, names: list[str], note: str = "") -> Table:
        names = [name for name in names if self._has(self.METRICS[name].needs)]
        reasons = dict.fromkeys(self.undefined[name] for name in names if name in self.undefined)
        note = " ".join([*(f"Undefined: {reason}." for reason in reasons), note]).strip()
        return Table(title, (), [(name, self[name]) for name in names], note)

    def _document(self) -> Document:
        skipped = f", {self.skippedRows:,} skipped" if self.skippedRows else ""
        title = f"{self._TITLE} of {counted(self.numInstances, 'row')}{skipped}"
        tables = self._tables()
        if unseen := [(name, share) for name, share in self.unseenLevelShares.items() if share]:
            note = "The model does not know these levels, and scores them as missing."
            tables = [*tables, Table("Share of rows with an unseen level", (), unseen, note)]
        return Document(title, tables)

    def __repr__(self) -> str:
        return repr(self._document())

    def _repr_html_(self) -> str:
        return self._document()._repr_html_()


def metric_name(name: str, mean: str) -> str:
    """Such as macroRecall, or recallByLabel."""
    return name + mean if mean == "ByLabel" else mean + name[0].upper() + name[1:]


def ratio(numerator: Any, denominator: Any, reason: str) -> Any:
    if np.any(denominator <= 0):
        raise UndefinedError(reason)
    return numerator / denominator


def tidy(weight: float) -> float:
    """A sum of weights for display: a whole one shows as a count."""
    return int(weight) if weight == int(weight) else float(weight)
