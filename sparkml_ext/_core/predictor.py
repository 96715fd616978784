"""What a fitted model is without Spark: a function from features to predictions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy import special

from sparkml_ext._core.features.labels import Classes, Label, listed
from sparkml_ext._core.features.matrix import Matrix, finite_rows
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.records import Arrays, FieldsOnly

PREDICTION, RAW, PROBABILITY = "prediction", "rawPrediction", "probability"
CONTRIBUTIONS, QUANTILES, VARIANCE = "contributions", "quantiles", "variance"
UNSEEN = "unseen"  # then a category column's position: whether the row's level is unknown
MAX_EXPLAINED_FEATURES = 10_000
BLOCK_CELLS = 2**21  # in the widest array that scoring a block of rows creates


class Asked(NamedTuple):
    """The params that shape a model's outputs, by their public names."""

    thresholds: Sequence[float] | None = None
    quantiles: Sequence[float] | None = None
    contributionsLabel: Label | None = None


DEFAULTS = Asked()


class Predictor(FieldsOnly, ABC):
    """Immutable, so that models and threads can share one."""

    schema: FeatureSchema
    classes: Classes | None
    orders_infinities: ClassVar[bool] = False

    @abstractmethod
    def outputs(self, features: Matrix, wanted: Sequence[str]) -> Arrays:
        """At least the outputs wanted. A classifier gives RAW, and PROBABILITY if it can."""

    @abstractmethod
    def state(self) -> tuple[dict[str, Any], Arrays]:
        """All but the schema and the classes, as JSON values and arrays."""

    @classmethod
    @abstractmethod
    def restore(
        cls,
        schema: FeatureSchema,
        classes: Classes | None,
        facts: Mapping[str, Any],
        arrays: Arrays,
    ) -> Self:
        """The reverse of `state`. Raises ValueError if the arrays do not fit together."""

    @property
    def has_probabilities(self) -> bool:
        return self.classes is not None

    def drop_history(self) -> "Predictor":
        """Return the predictor without what only further training needs."""
        return self

    def feature_names(self) -> list[str]:
        return self.schema.feature_names()

    def scorable(self, features: Matrix) -> np.ndarray | None:
        """Which rows can be scored, or None if all can."""
        return None if self.orders_infinities else finite_rows(features)

    def contributions(self, features: Matrix, ranks: np.ndarray) -> np.ndarray:
        """(rows, features + 1): shares of each row's output for the class of that rank."""
        raise ValueError("Contributions are for forests and linear models.")

    def count_row_cells(self, keys: Sequence[str]) -> int:
        """Return the width of the widest array created in computing the outputs `keys`."""
        class_count = len(self.classes.values) if self.classes else 1
        return max(class_count, self.schema.width if CONTRIBUTIONS in keys else 1)

    def get_block_rows(self, keys: Sequence[str], input_row_cells: int) -> int:
        """Return how many rows to score at once, if each has `input_row_cells` stored values."""
        return max(1, BLOCK_CELLS // max(self.count_row_cells(keys), input_row_cells))

    def split_batch(self, batch: pa.RecordBatch, keys: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield `batch` in blocks that are small enough to score at once."""
        block_rows = self.get_block_rows(keys, batch.nbytes // 8 // max(batch.num_rows, 1))
        return (batch.slice(start, block_rows) for start in range(0, batch.num_rows, block_rows))

    def has_spread(self, with_quantiles: bool) -> bool:
        return False

    def check(self, wanted: Sequence[str], asked: Asked) -> None:
        """Raise if these outputs cannot be given, whatever the rows."""
        classes, thresholds = self.classes, asked.thresholds
        if (PROBABILITY in wanted or thresholds is not None) and not self.has_probabilities:
            needs = "Use predict" if thresholds is None else "Unset thresholds"
            raise ValueError(f"This model gives no probabilities. {needs}.")
        if classes and thresholds is not None:
            if len(thresholds) != len(classes.values) or list(thresholds).count(0) > 1:
                raise ValueError(
                    f"thresholds needs one value for each of the {len(classes.values)} classes, "
                    f"at most one of them 0, but is {thresholds}."
                )
        if (QUANTILES in wanted or VARIANCE in wanted) and not self.has_spread(QUANTILES in wanted):
            raise ValueError(
                "This model was fitted without the passes that variances and quantiles need. "
                "Fit a RandomForestRegressor with quantiles or varianceCol set. Quantiles also "
                "need bootstrap, or a subsamplingRate below 1."
            )
        if CONTRIBUTIONS in wanted:
            check_explainable(self.schema.width)
            if classes and asked.contributionsLabel not in (None, *classes.seen_values):
                raise ValueError(
                    f"contributionsLabel is {asked.contributionsLabel!r}, but the classes are "
                    f"{listed(classes.seen_values)}."
                )

    def predict(self, features: Matrix, wanted: Sequence[str], asked: Asked = DEFAULTS) -> Arrays:
        """`outputs`, with a classifier's PREDICTION: the position of the class chosen."""
        outputs = self.outputs(features, wanted)
        if self.classes is not None and (PREDICTION in wanted or CONTRIBUTIONS in wanted):
            outputs[PREDICTION] = chosen(outputs, asked.thresholds)
        if CONTRIBUTIONS in wanted:
            ranks = self._explained(outputs[PREDICTION], asked.contributionsLabel)
            outputs[CONTRIBUTIONS] = self.contributions(features, ranks)
        return outputs

    def predict_all(self, features: Matrix, key: str, asked: Asked) -> np.ndarray:
        """One output, for callers that have no null to give for a row."""
        self.check([key], asked)
        if (scorable := self.scorable(features)) is not None:
            raise ValueError(f"Row {scorable.argmin()} has an infinite feature, so has no score.")
        row_count = features.shape[0]
        block_rows = self.get_block_rows([key], features.size // row_count)
        if row_count <= block_rows:
            return self.predict(features, [key], asked)[key]
        for start in range(0, row_count, block_rows):
            block = self.predict(features[start : start + block_rows], [key], asked)[key]
            if start == 0:
                output = np.empty((row_count, *block.shape[1:]), block.dtype)
            output[start : start + block_rows] = block
        return output

    def _explained(self, predictions: np.ndarray, label: Label | None) -> np.ndarray:
        """The rank of the class named, or else of the positive one, or else of that predicted."""
        if self.classes is None:
            return np.zeros(len(predictions), np.int64)
        position = self.classes.positive if label is None else self.classes.values.index(label)
        ranks = self.classes.widen(np.arange(len(self.classes.seen))[None])[0].astype(np.int64)
        return ranks[predictions if position is None else np.full(len(predictions), position)]


def chosen(outputs: Arrays, thresholds: Sequence[float] | None) -> np.ndarray:
    scores = outputs.get(PROBABILITY, outputs[RAW])
    if thresholds is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = np.nan_to_num(scores / np.asarray(thresholds))
    return scores.argmax(axis=1)


def check_explainable(features: int) -> None:
    if features > MAX_EXPLAINED_FEATURES:
        raise ValueError(
            f"The model has {features:,} features, and at most {MAX_EXPLAINED_FEATURES:,} can be "
            "explained one by one. Use featureImportances or the coefficients."
        )


@dataclass(frozen=True)
class Scoring:
    """Turns a batch of feature columns into batches of outputs of bounded size, row for row."""

    fields: pa.Schema
    asked: Asked = DEFAULTS

    def blank(self, rows: int) -> pa.RecordBatch:
        nulls = [pa.nulls(rows, field.type) for field in self.fields]
        return pa.RecordBatch.from_arrays(nulls, schema=self.fields)

    def __call__(self, predictor: Predictor, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        for block in predictor.split_batch(batch, self.fields.names):
            yield self._score_block(predictor, block)

    def _score_block(self, predictor: Predictor, batch: pa.RecordBatch) -> pa.RecordBatch:
        scored = np.ones(batch.num_rows, bool)
        for nulls in predictor.schema.null_vectors(batch).values():
            scored &= ~nulls
        if scored.any():
            features = predictor.schema.encode(batch if scored.all() else batch.filter(scored))
            scorable = predictor.scorable(features)
            if scorable is not None:
                scored[scored], features = scorable, features[scorable]
        if not scored.any():
            return self.blank(batch.num_rows)

        outputs = predictor.predict(features, self.fields.names, self.asked)
        for name in self.fields.names:
            if name.startswith(UNSEEN):
                position = int(name.removeprefix(UNSEEN))
                outputs[name] = predictor.schema.find_unseen_levels(batch, position)[scored]
        columns = {name: arrow_of(outputs[name]) for name in self.fields.names}
        if predictor.classes is not None and PREDICTION in columns:
            columns[PREDICTION] = pa.array(predictor.classes.values).take(columns[PREDICTION])
        result = pa.RecordBatch.from_arrays(list(columns.values()), schema=self.fields)
        return result if scored.all() else result.take(pa.array(scored.cumsum() - 1, mask=~scored))


def class_outputs(classes: Classes, margins: np.ndarray) -> Arrays:
    """From one margin for each class seen, or for two classes from that of the second."""
    if len(classes.seen) == 1:
        margins, shares = np.zeros((len(margins), 1)), np.ones((len(margins), 1))
    elif margins.shape[1] == 1:
        margins = np.concatenate([-margins, margins], axis=1)
        shares = special.expit(margins)
    else:
        shares = special.softmax(margins, axis=1)
    return {RAW: classes.widen(margins, -np.inf), PROBABILITY: classes.widen(shares)}


def arrow_of(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    return pa.ListArray.from_arrays(offsets, values.ravel())
