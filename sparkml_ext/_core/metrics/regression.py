"""The tally of a regressor's predictions. Every array ends in one place for each output."""

from dataclasses import dataclass, replace

import numpy as np

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.metrics.classification import share
from sparkml_ext._core.metrics.sketch import Sketch

TRUTH, PREDICTED, ERROR = range(3)  # an error is the prediction minus the label


@dataclass(frozen=True)
class RegressionTally:
    rows: int
    weight: float
    # A mean is an origin near it plus a small offset. Two floats keep the digits that one would
    # lose to a large mean.
    origins: np.ndarray  # (3, outputs)
    offsets: np.ndarray  # (3, outputs)
    squares: np.ndarray  # (3, outputs) about the means
    products: np.ndarray  # of label and prediction, about their means
    absolute_error: np.ndarray
    relative_error: np.ndarray  # infinite if a label of 0 was missed
    largest_error: np.ndarray
    errors: tuple[Sketch, ...]  # empty if quantiles were not asked for

    @classmethod
    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def of(
        cls, truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray, budget: int | None
    ) -> "RegressionTally":
        """`truth` and `predicted` are (rows, outputs). Without a budget there are no quantiles."""
        weight = float(weights.sum())
        values = np.stack([truth.T, predicted.T, predicted.T - truth.T])
        sizes = np.abs(values[ERROR])
        relative = np.divide(sizes, np.abs(truth.T), out=np.zeros(sizes.shape), where=sizes > 0)
        errors = () if budget is None else values[ERROR]
        sketches = tuple(
            Sketch.of(e, weights[None], share(budget or 0, len(sizes))) for e in errors
        )
        origins = values[:, :, 0].copy()
        values -= origins[:, :, None]
        offsets = values @ weights / weight
        values -= offsets[:, :, None]
        return cls(
            rows=len(weights),
            weight=weight,
            origins=origins,
            offsets=offsets,
            squares=np.einsum("kor,kor,r->ko", values, values, weights),
            products=np.einsum("or,or,r->o", values[TRUTH], values[PREDICTED], weights),
            absolute_error=sizes @ weights,
            relative_error=relative @ weights,
            largest_error=sizes.max(axis=1),
            errors=sketches,
        )

    @property
    def means(self) -> np.ndarray:
        return self.origins + self.offsets

    @np.errstate(over="ignore", invalid="ignore")
    def merge(self, other: "RegressionTally", budget: int) -> "RegressionTally":
        """The update of Chan, Golub and LeVeque."""
        if len(self.products) != len(other.products):
            raise DataError(
                f"Some labels have {len(self.products)} outputs and others {len(other.products)}. "
                "For sequences of several lengths, set maskCol."
            )
        weight = self.weight + other.weight
        gaps = (other.origins - self.origins) + (other.offsets - self.offsets)
        reach = self.weight * (other.weight / weight)
        pairs = zip(self.errors, other.errors, strict=True)
        return RegressionTally(
            rows=self.rows + other.rows,
            weight=weight,
            origins=self.origins,
            offsets=self.offsets + gaps * (other.weight / weight),
            squares=self.squares + other.squares + gaps * gaps * reach,
            products=self.products + other.products + gaps[TRUTH] * gaps[PREDICTED] * reach,
            absolute_error=self.absolute_error + other.absolute_error,
            relative_error=self.relative_error + other.relative_error,
            largest_error=np.maximum(self.largest_error, other.largest_error),
            errors=tuple(a.merge(b, share(budget, len(self.errors))) for a, b in pairs),
        )

    def within(self, budget: int) -> "RegressionTally":
        errors = tuple(sketch.within(share(budget, len(self.errors))) for sketch in self.errors)
        return replace(self, errors=errors)

    def output(self, at: int) -> "RegressionTally":
        arrays = {k: v[..., [at]] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return RegressionTally(self.rows, self.weight, **arrays, errors=(self.errors[at],))
