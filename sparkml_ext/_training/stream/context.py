"""The features, classes and statistics of a stream, brought up to date with one batch."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.column_mapping import (
    ColumnMapping,
    align_batch,
    check_matched_columns,
    extend_selection,
    match_columns,
)
from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.faults import WEIGHT
from sparkml_ext._core.features.levels import build_level_table
from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.features.survey import StreamPosition, Survey
from sparkml_ext._core.local_runner import LocalRunner
from sparkml_ext._core.records import pack_table, unpack_table
from sparkml_ext._core.runner import Blocks
from sparkml_ext._training.neural.outliers import OutlierFilter
from sparkml_ext._training.reading import statistics_of
from sparkml_ext._training.stream import sampling
from sparkml_ext._training.stream.initial import estimate_moments, get_column_means
from sparkml_ext._training.stream.knowledge import (
    BatchContext,
    InitialModel,
    Knowledge,
    Method,
    RetainedSample,
    RowPolicy,
)
from sparkml_ext._training.stream.leverage import Leverage
from sparkml_ext._training.stream.outliers import MomentPair, build_stream_filter

_MIN_DECAY = 1e-30
_MIN_INITIAL_ROW_COUNT = 1e-6  # below this, an initial model is forgotten
_MIN_CLASS_TOTAL = 1e-300


class StreamUpdate:
    """Builds the context for a method's update, and then the next state from its result."""

    def __init__(
        self,
        method: Method,
        survey: Survey[Any],
        batches: Blocks[pa.RecordBatch],
        previous: Knowledge | None,
        earlier_row_count: int,
        half_life: float | None,
    ) -> None:
        self._survey, self._previous = survey, previous
        self._batch_number = 1 + (previous.batches if previous else 0)
        self._decay = max(0.5 ** (survey.rows / half_life), _MIN_DECAY) if half_life else 1.0
        self._dataset = self._extend_dataset(earlier_row_count)
        initial = self._decay_initial_model()
        policy = method.get_row_policy(self._dataset, initial)
        if previous and previous.sample and not policy.sample_size:  # earlier rows depend on it
            policy = policy._replace(sample_size=sampling.DEFAULT_SAMPLE_SIZE)

        previous_sample = sample = None
        is_complete = False
        if policy.sample_size:
            previous_sample = self._load_sample()
            batches, sample, is_complete = self._draw_sample(policy, batches, previous_sample)
        accepted = self._load_moments()
        released, exact = self._measure_rows(batches, previous_sample, sample)
        examined = self._merge_moments(released, exact)
        row_count, self._sample = survey.rows, sample
        row_filter = sample and build_stream_filter(
            self._dataset, policy, sample, accepted, examined
        )
        if row_filter:
            released, exact = self._measure_rows(batches, previous_sample, sample, row_filter)
            batches = _apply_filter(batches, row_filter)
            row_count = sum(batches.map(len).collect())
            previous_sample = previous_sample and row_filter.filter_batch(previous_sample)
            sample = sample and row_filter.filter_batch(sample)

        self._released = self._merge_moments(accepted, released)
        moments = self._merge_moments(self._released, exact)
        if initial:
            estimated = estimate_moments(initial, self._dataset.schema, *moments)
            moments = self._merge_moments(moments, estimated)
        self.context = BatchContext(
            batches,
            row_count,
            self._dataset,
            *self._match_balanced_weight(moments),
            previous,
            initial,
            self._decay,
            previous_sample,
            sample,
            is_complete,
        )

    def build_state(self, predictor: Any, memory: Any) -> Knowledge:
        context, survey, totals, sample = self.context, self._survey, None, None
        if classes := self._dataset.classes:
            totals = np.array([survey.class_totals.weights[label] for label in classes.seen_values])
        if self._sample:
            rows = pack_table(pa.Table.from_batches([self._sample]))
            sample = RetainedSample(rows, *self._released)
        level_counts = (pack_table(counts.get_bounded_table()) for counts in survey.levels.values())
        outlier_count = self._previous.outlier_count if self._previous else 0
        return Knowledge(
            predictor,
            memory,
            context.features,
            context.labels,
            totals,
            self._batch_number,
            tuple(level_counts),
            sample,
            context.initial,
            outlier_count + survey.rows - context.batch_row_count,
        )

    def _extend_dataset(self, earlier_row_count: int) -> Dataset:
        """Conclude the survey as if it had covered the earlier rows too."""
        survey, previous = self._survey, self._previous
        if previous is None:
            return survey.conclude(StreamPosition(0, None))
        old_schema, classes = previous.predictor.schema, previous.predictor.classes
        check_matched_columns(old_schema, survey.problem.schema)
        old_positions = match_columns(survey.problem.schema, old_schema)
        tables = _load_level_counts(previous)
        for position, counts in survey.levels.items():
            if old_positions[position] in tables:
                counts.add_earlier_counts(tables[old_positions[position]], self._decay)
        if classes and previous.class_totals is not None:
            totals = np.maximum(previous.class_totals * self._decay, _MIN_CLASS_TOTAL)
            survey.class_totals.add(dict(zip(classes.seen_values, totals.tolist(), strict=True)))
        dataset = survey.conclude(StreamPosition(earlier_row_count, classes))
        columns = (
            column if position < 0 else _continue_column(old_schema.columns[position], column)
            for column, position in zip(dataset.schema.columns, old_positions, strict=True)
        )
        return replace(dataset, schema=FeatureSchema(tuple(columns)))

    def _decay_initial_model(self) -> InitialModel | None:
        initial = self._previous.initial if self._previous else None
        if initial is None or initial.row_count * self._decay < _MIN_INITIAL_ROW_COUNT:
            return None
        return replace(initial, row_count=initial.row_count * self._decay)

    def _load_sample(self) -> pa.RecordBatch | None:
        previous = self._previous
        if previous is None or previous.sample is None:
            return None
        (rows,) = unpack_table(previous.sample.rows).to_batches()
        rows = align_batch(rows, previous.predictor.schema, self._dataset.schema)
        return sampling.decay_sample(rows, self._decay, self._survey.weight_range[0]) or None

    def _draw_sample(
        self, policy: RowPolicy, batches: Blocks[pa.RecordBatch], earlier: pa.RecordBatch | None
    ) -> tuple[Blocks[pa.RecordBatch], pa.RecordBatch, bool]:
        """Return the batches with the sampling fields, and the result of `Sampler.draw`."""
        survey, problem = self._survey, self._dataset.problem
        add_fields = partial(sampling.add_sampling_fields, problem, self._batch_number)
        batches = batches.transform(add_fields)
        batches = batches.cache() if batches.runner.is_local else batches
        weighted = replace(problem, weight=problem.weight or WEIGHT)
        self._dataset = replace(self._dataset, problem=weighted)

        byte_count, row_count = survey.nbytes, survey.rows + survey.faults.rows
        if earlier:
            byte_count, row_count = byte_count + earlier.nbytes, row_count + earlier.num_rows
        candidates, leverage = sampling.include_rows(batches, earlier), None
        if policy.retains_tails:
            features = statistics_of(candidates, self._dataset, False, None).features
            leverage = Leverage.from_moments(self._dataset, features)
        sampler = sampling.Sampler(
            sampling.limit_sample_size(policy.sample_size, byte_count / row_count),
            self._dataset.classes,
            {index: counts.find_recurring_levels() for index, counts in survey.levels.items()},
            leverage,
        )
        return batches, *sampler.draw(candidates)

    def _load_moments(self) -> MomentPair:
        """Return the moments of the earlier rows that are not measured again."""
        previous, schema = self._previous, self._dataset.schema
        if previous is None:
            return Moments(), Moments()
        stored = previous.sample or previous
        if not stored.features.rows:
            return Moments(), Moments()
        source = OneHot(previous.predictor.schema, stored.features.selected_columns)
        target = extend_selection(OneHot(schema).select(), source)
        features = stored.features.decay(self._decay).move_columns(ColumnMapping(source, target))
        return features, stored.labels.decay(self._decay)

    def _measure_rows(
        self,
        batches: Blocks[pa.RecordBatch],
        previous_sample: pa.RecordBatch | None,
        sample: pa.RecordBatch | None,
        row_filter: OutlierFilter | None = None,
    ) -> tuple[MomentPair, MomentPair]:
        """Return the moments of the rows that are measured for the last time, and of the others."""
        exact = sample and sample.filter(sample.column(sampling.IS_EXACT))
        if exact is not None:
            select = partial(sampling.select_released_rows, exact.column(sampling.PRIORITY))
            batches = sampling.include_rows(batches, previous_sample).map(select)
        parts = (batches, LocalRunner().blocks([[exact] if exact else []]))
        released, retained = (
            statistics_of(_apply_filter(part, row_filter), self._dataset, False, None)
            for part in parts
        )
        return (released.features, released.labels), (retained.features, retained.labels)

    def _merge_moments(self, left: MomentPair, right: MomentPair) -> MomentPair:
        widths = len(left[1].table), len(right[1].table)
        if all(widths) and widths[0] != widths[1]:
            raise FeatureColumn(self._dataset.problem.label, "vector").wrong_width(*widths)
        return left[0].merge(right[0]), left[1].merge(right[1])

    def _match_balanced_weight(self, moments: MomentPair) -> MomentPair:
        """Earlier rows were measured under the balanced class weights of their time."""
        dataset, (features, labels) = self._dataset, moments
        if dataset.class_totals is None or not isinstance(dataset.problem.class_weight, str):
            return moments
        return features.decay(float(dataset.class_totals.sum()) / features.weight), labels


def _apply_filter(
    batches: Blocks[pa.RecordBatch], row_filter: OutlierFilter | None
) -> Blocks[pa.RecordBatch]:
    if row_filter is None:
        return batches
    shared = batches.runner.share(row_filter)
    return batches.map(lambda batch: shared.value.filter_batch(batch))


def _load_level_counts(state: Knowledge) -> dict[int, pa.Table]:
    """Return the counts of each category column, by its position."""
    predictor: Any = state.predictor
    schema = predictor.schema
    positions = [index for index, kind in enumerate(schema.kinds) if kind == "category"]
    if state.level_counts is not None:
        return dict(zip(positions, map(unpack_table, state.level_counts), strict=True))
    row_count = state.initial.row_count if state.initial else state.features.rows
    counts, slices = get_column_means(predictor) * row_count, predictor.one_hot.category_slices
    return {
        index: build_level_table(
            schema.columns[index].levels, counts[slices[schema.starts[index]]][1:]
        )
        for index in positions
    }


def _continue_column(old: FeatureColumn, new: FeatureColumn) -> FeatureColumn:
    if old.width != new.width:
        raise old.wrong_width(old.width or 0, new.width or 0)
    arities = dict(new.nominal_slots)
    slots = tuple((slot, max(arity, arities.get(slot, 0))) for slot, arity in old.nominal_slots)
    return replace(old, name=new.name, levels=new.levels, nominal_slots=slots)
