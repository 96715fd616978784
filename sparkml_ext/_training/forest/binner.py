"""From batches to binned rows: the thresholds, the fixed-point units and the events."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.matrix import dense
from sparkml_ext._core.features.repeats import RepeatRule
from sparkml_ext._core.optim.sums import Sums
from sparkml_ext._core.tree.binning import Binning
from sparkml_ext._core.tree.fixed_point import FixedPoint
from sparkml_ext._core.tree.layouts import sparse_row_bytes, suits_sparse
from sparkml_ext._core.tree.rows import MAX_COPIES, RowGroups, Rows
from sparkml_ext._core.tree.sample import Distributions, ValueSample
from sparkml_ext._training.reading import Surveyed

_MAX_WEIGHT_EVENTS = 2**22  # into which all weights together may be divided


@dataclass(frozen=True)
class Binner:
    dataset: Dataset
    binning: Binning
    units: FixedPoint
    repeats: RepeatRule
    max_row_events: int
    stored_per_row: float  # the mean number of a row's non-zero values in the binned features

    @property
    def is_sparse(self) -> bool:
        return suits_sparse(self.binning.columns, self.stored_per_row)

    @property
    def bin_bytes(self) -> int:
        """The size of the average row's bins."""
        return sparse_row_bytes(self.stored_per_row) if self.is_sparse else self.binning.row_bytes

    def bin_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[RowGroups]:
        for features, labels, weights in filter(None, map(self.dataset.examples, batches)):
            identities = self.repeats.identify_rows(features, labels)
            copies = np.ones(len(labels), np.uint8)
            if weights is not None and self.max_row_events > 1:
                class_weights = self.dataset.class_weights
                counts = weights if class_weights is None else weights / class_weights[labels]
                copies = self.repeats.count_events(
                    counts, identities.are_events, self.max_row_events
                )
                weights = weights / copies
            labels, weights = self.units.scale_labels(labels), self.units.scale_weights(weights)
            if self.is_sparse:
                bins = self.binning.apply_sparsely(features)
            else:
                slices = self.binning.slices(len(labels))
                bins = np.concatenate([self.binning.apply(features[rows]) for rows in slices])
            yield RowGroups.of(Rows(bins, labels, weights), identities, copies)


def make_binner(data: Surveyed[ValueSample], max_bins: int) -> Binner:
    dataset, sample = data.dataset, data.features.for_bins(max_bins)
    distributions = sample.distributions(dataset)
    if not sample.is_representative(dataset, max_bins):
        distributions = _reweigh_values(data, distributions, max_bins)
    binning = Binning.fit(distributions, dataset.schema.width, dataset.schema.arities(), max_bins)
    repeats = RepeatRule.from_sample(sample.rows, dataset)

    lightest, heaviest = dataset.weight_range
    max_row_events = 1
    if dataset.problem.weight is not None:
        class_weight = 1 if dataset.class_weights is None else dataset.class_weights.max()
        limit = max(MAX_COPIES, _MAX_WEIGHT_EVENTS // dataset.rows)
        heaviest_count = np.array(heaviest / class_weight)
        max_row_events = int(repeats.count_events(heaviest_count, np.array(True), limit))
    weighted = lightest < heaviest or max_row_events > 1
    units = FixedPoint.for_weights(dataset.rows * max_row_events, heaviest, weighted)
    if sample.rows.label_sample:
        labels = dense(sample.rows.label_sample.get_rows().features).ravel()
        units = units.fit_labels(labels, dataset.label_range)
    stored_per_row = sample.stored_per_row(binning.features)
    return Binner(dataset, binning, units, repeats, max_row_events, stored_per_row)


def _reweigh_values(
    data: Surveyed[ValueSample], distributions: Distributions, max_bins: int
) -> Distributions:
    """Replace the sampled values' weights by those of all rows, in one more pass."""
    if not (np.diff(distributions.starts) > max_bins).any():
        return distributions
    batches = data.nearby or data.batches
    batches.runner.announce("weighing the sampled values", 0.01)
    shared = batches.runner.share((data.dataset, distributions))

    def sum_weights(batch: pa.RecordBatch) -> list[Sums]:
        dataset, sampled = shared.value
        if not (examples := dataset.examples(batch)):
            return []
        weights = np.ones(len(examples.labels)) if examples.weights is None else examples.weights
        weights = weights / dataset.weight_range[1]
        return [Sums(weights=sampled.sum_weights(examples.features, weights, max_bins))]

    weights = (batches.flat_map(sum_weights).merged() or Sums())["weights"]
    shared.release()
    return distributions._replace(weights=weights / weights.max() + 1e-12)
