"""A quadratic in a linear model's weights, which stands for the summed loss of earlier rows."""

import math
from dataclasses import dataclass

import numpy as np

from sparkml_ext._core.features.moments import Moments


@dataclass(frozen=True)
class Quadratic:
    anchor: np.ndarray
    value: float
    gradient: np.ndarray
    curvature: np.ndarray  # a matrix, or for many weights its diagonal

    def about(self, weights: np.ndarray) -> "Quadratic":
        moved = weights - self.anchor
        turned = self.curvature @ moved if self.curvature.ndim == 2 else self.curvature * moved
        value = self.value + float(moved @ (self.gradient + turned / 2))
        return Quadratic(weights, value, self.gradient + turned, self.curvature)

    def plus(self, other: "Quadratic") -> "Quadratic":
        other = other.about(self.anchor)
        sums = (self.value + other.value, self.gradient + other.gradient)
        return Quadratic(self.anchor, *sums, self.curvature + other.curvature)

    def times(self, factor: float) -> "Quadratic":
        return Quadratic(
            self.anchor, self.value * factor, self.gradient * factor, self.curvature * factor
        )


@dataclass(frozen=True)
class Memory:
    """The quadratic's variables are the weights of the scaled columns, of an indicator for each of
    `missing_columns`, and of the intercept. The indicators let the imputed means change later.
    """

    past: Quadratic | None  # for the rows for which no retained row stands
    shifts: np.ndarray  # in version 1, NaN for a column that has been missing in every row
    scales: np.ndarray
    label_units: tuple[float, float]
    loss_width: float
    missing_columns: np.ndarray | None = None
    past_weight: float = math.inf  # of the rows of `past`; infinity means all rows
    residual: Quadratic | None = None  # for the other rows, minus the retained sample
    observation_weight: float | None = None  # that of `Shrinkage`


@dataclass(frozen=True)
class FitHistory:
    """What a stream needs of a batch fit to continue as if it had seen the fit's rows."""

    memory: Memory
    features: Moments
    labels: Moments
    class_totals: np.ndarray | None  # without class weights

    def check_shapes(self, column_count: int, output_count: int, class_count: int) -> None:
        memory, size = self.memory, (column_count + 1) * output_count
        past, totals = memory.past, () if self.class_totals is None else self.class_totals
        if not (
            past is not None
            and past.curvature.shape in ((size,), (size, size))
            and len(past.anchor) == len(past.gradient) == size
            and len(memory.shifts) == len(memory.scales) == len(self.features.table) == column_count
            and len(totals) == class_count
        ):
            raise ValueError(
                f"its history does not match {column_count:,} columns and {output_count:,} outputs"
            )
