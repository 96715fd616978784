"""The state of a stream, and what a learning method is given and returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.neural.model import Network
from sparkml_ext._core.predictor import Predictor
from sparkml_ext._core.runner import Blocks


@dataclass(frozen=True)
class InitialModel:
    predictor: Linear | Network
    row_count: float  # that it counts as; it decays with halfLife


@dataclass(frozen=True)
class RetainedSample:
    rows: np.ndarray  # `pack_table` of the fields of the batches and those that `sampling` adds
    # Of all rows but those that stand only for themselves, which each update measures again.
    features: Moments
    labels: Moments


@dataclass(frozen=True)
class Knowledge:
    predictor: Predictor
    memory: Any  # the method's own
    features: Moments
    labels: Moments
    class_totals: np.ndarray | None  # in the order in which the classes were first seen
    batches: int
    # `pack_table` of each category column's counts. Version 1 has none.
    level_counts: tuple[np.ndarray, ...] | None = None
    sample: RetainedSample | None = None
    initial: InitialModel | None = None  # unless `memory` and the moments stand for its rows
    outlier_count: int = 0


class RowPolicy(NamedTuple):
    """Which rows a method retains, and which it leaves out."""

    sample_size: int = 0  # the most rows
    outlier_distance: float = math.inf  # in ranges of a column's other values
    min_batch_count: int = 1  # values in fewer batches than this do not count toward that range
    retains_tails: bool = False  # whether the sample prefers rows of high leverage


class BatchContext(NamedTuple):
    """The inputs of one update. No rows in it are outliers."""

    batches: Blocks[pa.RecordBatch]
    batch_row_count: int
    dataset: Dataset  # its counts are the batch's; its schema and classes, the stream's
    features: Moments  # of all rows so far
    labels: Moments
    previous: Knowledge | None
    initial: InitialModel | None
    decay: float  # the share of their weight that earlier rows keep
    # Weighted to stand for all rows before the batch, and for all rows including it.
    previous_sample: pa.RecordBatch | None
    sample: pa.RecordBatch | None
    is_sample_complete: bool  # whether `sample` holds all of `previous_sample` and the batch


class Method(Protocol):
    @property
    def initial(self) -> InitialModel | None: ...

    def identity(self) -> dict[str, Any]:
        """The settings that a restart may not change."""

    def get_row_policy(self, dataset: Dataset, initial: InitialModel | None) -> RowPolicy: ...

    def learn(self, context: BatchContext) -> tuple[Predictor, Any]:
        """The new predictor, and what to remember."""


def thresholds_so_far(thresholds: Sequence[float] | None, predictor: Predictor) -> Any:
    """Those of the classes that have come. A class keeps its place, so they are the first."""
    return thresholds and predictor.classes and thresholds[: len(predictor.classes.values)]
