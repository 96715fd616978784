"""The report on a regression."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from sparkml_ext._core.metrics.regression import ERROR, PREDICTED, TRUTH
from sparkml_ext._core.metrics.sketch import Sketch
from sparkml_ext._display import plots
from sparkml_ext._display.document import Table
from sparkml_ext._reports.report import (
    LARGER,
    NEITHER,
    SMALLER,
    Metric,
    Report,
    UndefinedError,
    ratio,
)

_SHOWN_OUTPUTS = 20
_CONSTANT_LABEL = "the label is constant"


def _mean_of(
    by_output: Callable[["RegressionReport"], Any], better: int = SMALLER, needs: str = ""
) -> Metric:
    return Metric(lambda report: np.mean(by_output(report)), better, needs)


QUANTILES = "quantiles"


class RegressionReport(Report):
    """With several outputs, a metric is the mean of its values in `byOutput`."""

    METRICS: ClassVar = {
        "rmse": _mean_of(lambda r: np.sqrt(r._mse())),
        "mse": _mean_of(lambda r: r._mse()),
        "mae": _mean_of(lambda r: r._tally.absolute_error / r._tally.weight),
        "r2": _mean_of(lambda r: 1 - r._relative_squared_error(), LARGER),
        "var": _mean_of(lambda r: r._mean_square(PREDICTED, r._tally.means[ERROR]), LARGER),
        "mape": _mean_of(lambda r: r._mape()),
        "maxError": _mean_of(lambda r: r._tally.largest_error),
        "bias": _mean_of(lambda r: r._tally.means[ERROR], NEITHER),
        "absoluteBias": _mean_of(lambda r: np.abs(r._tally.means[ERROR])),
        "pearsonCorrelation": _mean_of(lambda r: r._correlation(), LARGER),
        "relativeSquaredError": _mean_of(lambda r: r._relative_squared_error()),
        "medianAbsoluteError": _mean_of(lambda r: r._quantiles(0.5, True)[0], needs=QUANTILES),
        "absoluteErrorQuantile": _mean_of(
            lambda r: r._quantiles(r._options.quantile, True)[0], needs=QUANTILES
        ),
        "quantileErrorBound": Metric(
            lambda r: max(r._quantiles(q, True)[1].max() for q in (0.5, r._options.quantile)),
            NEITHER,
            QUANTILES,
        ),
    }
    _TITLE: ClassVar = "Regression"

    def _mean_square(self, which: int, mean: np.ndarray) -> np.ndarray:
        return self._tally.squares[which] / self._tally.weight + mean**2

    def _mse(self) -> np.ndarray:
        return self._mean_square(ERROR, self._tally.means[ERROR])

    def _relative_squared_error(self) -> np.ndarray:
        baseline = self._mean_square(TRUTH, self._tally.means[TRUTH] * self._options.throughOrigin)
        return np.asarray(ratio(self._mse(), baseline, _CONSTANT_LABEL))

    def _mape(self) -> np.ndarray:
        if not np.isfinite(self._tally.relative_error).all():
            raise UndefinedError("some labels are 0")
        return self._tally.relative_error / self._tally.weight

    def _correlation(self) -> np.ndarray:
        spread = np.sqrt(self._tally.squares[TRUTH]) * np.sqrt(self._tally.squares[PREDICTED])
        return np.asarray(
            ratio(self._tally.products, spread, "the label or the prediction is constant")
        )

    def _quantiles(self, q: float, absolute: bool) -> np.ndarray:
        """(2, outputs): the quantile, and a bound on its error."""
        return np.array([_quantile(sketch, q, absolute) for sketch in self._tally.errors]).T

    def errorQuantile(self, q: float, absolute: bool = False) -> float:
        """A quantile of the prediction minus the label, or of the size of that."""
        if not 0 <= q <= 1:
            raise ValueError(f"q must be from 0 to 1, but got {q!r}.")
        return float(self._quantiles(q, absolute)[0].mean())

    @cached_property
    def outputs(self) -> list["RegressionReport"]:
        """A report for each place in the label arrays."""
        tallies = map(self._tally.output, range(len(self._tally.products)))
        return [RegressionReport(tally, self._options, self.skippedRows) for tally in tallies]

    @property
    def byOutput(self) -> pd.DataFrame:
        return pd.DataFrame([output.toDict() for output in self.outputs]).rename_axis("output")

    def _tables(self) -> list[Table]:
        names = ["rmse", "mae", "r2", "mape", "maxError", "bias", "pearsonCorrelation"]
        shares = (0.5, 0.9, 0.99)
        sizes = [(f"{q:.0%} of rows", self.errorQuantile(q, absolute=True)) for q in shares]
        bound = max(self._quantiles(q, True)[1].max() for q in shares)
        note = f"Within {bound:.1g} of exact." if bound else ""
        tables = [self._metric_table("Errors", names), Table("Error is at most", (), sizes, note)]
        if len(self.outputs) > 1:
            rows = [
                (at, *(o[n] for n in names[:3]))
                for at, o in enumerate(self.outputs[:_SHOWN_OUTPUTS])
            ]
            more = "See byOutput for all." * (len(self.outputs) > _SHOWN_OUTPUTS)
            tables.append(Table("By output", ("", *names[:3]), rows, more))
        return tables

    def plot(self) -> Any:
        """How the residuals of all outputs are spread, and the share of rows within each error."""
        sketches = self._tally.errors
        residuals = -np.concatenate([_middles(sketch) for sketch in sketches])
        weights = np.concatenate([sketch.sums[0] for sketch in sketches])
        return plots.figure(
            [plots.residuals(residuals, weights), plots.coverage(residuals, weights)]
        )


def _middles(sketch: Sketch) -> np.ndarray:
    lowest, highest = sketch.edges()
    return lowest + (highest - lowest) / 2


def _quantile(sketch: Sketch, q: float, absolute: bool) -> tuple[float, float]:
    """Where the weight reaches q exactly, the mean of the two neighbours, as for a median."""
    lowest, highest = sketch.edges()
    if absolute:
        lowest, highest = np.sort(np.abs([lowest, highest]), axis=0)
    ends = []
    for values in (lowest, highest):
        order = np.argsort(values, kind="stable")
        reached = np.cumsum(sketch.sums[0, order])
        around = np.searchsorted(reached, q * reached[-1] * np.array([1 - 1e-12, 1 + 1e-12]))
        ends.append(values[order[around.clip(max=len(order) - 1)]].mean())
    return (ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 2
