"""The report on predicted sets of labels."""

from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from sparkml_ext._core.features.labels import Label
from sparkml_ext._core.metrics.multilabel import ROW_SCORES
from sparkml_ext._display import plots
from sparkml_ext._display.document import Table, name_of
from sparkml_ext._reports.outcomes import RATES, Outcomes
from sparkml_ext._reports.report import (
    LARGER,
    SMALLER,
    Metric,
    Report,
    UndefinedError,
    metric_name,
    ratio,
    tidy,
)

_SHOWN_LABELS = 30
_RATES = {"precision": "precision", "recall": "recall", "f1Measure": "f1"}


def _row_mean(at: int, report: "MultilabelReport") -> float:
    return float(report._tally.row_scores[at] / report._tally.weight)


def _hamming_loss(report: "MultilabelReport") -> float:
    """As in MLlib, only labels that are true of some row count in the divisor."""
    outcomes = report._outcomes
    chances = report._tally.weight * np.count_nonzero(outcomes.support)
    return float(ratio(outcomes.fp.sum() + outcomes.fn.sum(), chances, "no row has a label"))


def _rate(name: str, mean: str, report: "MultilabelReport") -> float:
    outcomes, label = report._outcomes, report._options.metricLabel
    if mean == "ByLabel":
        outcomes = outcomes.take([at for at, own in enumerate(report.labels) if own == label])
    elif mean == "micro":
        outcomes = outcomes.pooled()
    if len(outcomes.tp) == 0:
        raise UndefinedError(f"no row has the label {label!r}")
    return float(RATES[name].compute(outcomes, 1.0).mean())


class MultilabelReport(Report):
    """`precision`, `recall`, `f1Measure` and `accuracy` are means over the rows, as in MLlib."""

    METRICS: ClassVar = {
        **{name: Metric(partial(_row_mean, at), LARGER) for at, name in enumerate(ROW_SCORES)},
        "hammingLoss": Metric(_hamming_loss, SMALLER),
        **{
            metric_name(name, mean): Metric(partial(_rate, rate, mean), LARGER)
            for mean in ("micro", "macro", "ByLabel")
            for name, rate in _RATES.items()
        },
    }
    _TITLE: ClassVar = "Multi-label classification"

    @property
    def labels(self) -> list[Label]:
        return list(self._tally.labels)

    @cached_property
    def _outcomes(self) -> Outcomes:
        hits, true, said = self._tally.counts
        return Outcomes.of(hits, true, said, self._tally.weight)

    @property
    def byLabel(self) -> pd.DataFrame:
        """The counts and rates of each label."""
        return self._outcomes.table(1.0, pd.Index(self.labels, name="label"))

    def _commonest(self) -> pd.DataFrame:
        table = self.byLabel.nlargest(_SHOWN_LABELS, "support").rename(index=name_of)
        return table[[*_RATES.values(), "support"]]

    def _tables(self) -> list[Table]:
        shown = self._commonest()
        rows = [(*row[:-1], tidy(row[-1])) for row in shown.itertuples()]
        hidden = len(self.labels) - len(rows)
        note = f"and {hidden:,} rarer labels: see byLabel" if hidden else ""
        overall = self._metric_table("Overall", [name for name in self if "ByLabel" not in name])
        return [overall, Table("By label", ("", *shown.columns), rows, note)]

    def plot(self) -> Any:
        """The precision and recall of the commonest labels."""
        shown = self._commonest()
        rates = {name: shown[name].to_numpy() for name in ("precision", "recall")}
        return plots.figure([plots.bars("The commonest labels", list(shown.index), rates)])
