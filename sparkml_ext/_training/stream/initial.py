"""How initialModel stands for the rows that it was fitted on.

A linear model's batch fit stores its moments and curvature, which become the stream's first state.
For any other model they are estimated again in each update, from the model and the stream's rows.
"""

from dataclasses import replace

import numpy as np

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.column_mapping import ColumnMapping, extend_selection, match_columns
from sparkml_ext._core.features.compatibility import check_same_features
from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.neural.model import Network
from sparkml_ext._training.stream.knowledge import InitialModel, Knowledge


def build_initial_state(initial: InitialModel, schema: FeatureSchema) -> Knowledge:
    """Return the state before the first batch of a stream with the columns of `schema`."""
    predictor = initial.predictor
    predictor = replace(predictor, schema=_rename_columns(predictor.schema, schema))
    if isinstance(predictor, Linear) and (history := predictor.history):
        moments = (history.features, history.labels)
        return Knowledge(
            predictor.drop_history(), history.memory, *moments, history.class_totals, 0
        )
    totals = None
    if predictor.classes:  # which the model does not store
        class_count = len(predictor.classes.seen)
        totals = np.full(class_count, initial.row_count / class_count)
    initial = replace(initial, predictor=predictor)
    return Knowledge(predictor, None, Moments(), Moments(), totals, 0, initial=initial)


def _rename_columns(trained: FeatureSchema, schema: FeatureSchema) -> FeatureSchema:
    """A single column may have another name, and a vector may stand for numeric columns."""
    if len(trained.columns) > 1 and len(schema.columns) > 1:
        if -1 in match_columns(trained, schema) + match_columns(schema, trained):
            expected, names = ([c.name for c in each.columns] for each in (trained, schema))
            raise DataError(f"initialModel has the features {expected}, but these are {names}.")
        return trained
    check_same_features(trained, schema)
    if schema.kinds == ("vector",) and schema.columns[0].width is None:
        schema = FeatureSchema((replace(schema.columns[0], width=trained.width),))
    OneHot(schema).check_compatible(OneHot(trained))
    if trained.kinds != schema.kinds:
        return schema
    return FeatureSchema((replace(trained.columns[0], name=schema.columns[0].name),))


def get_column_means(predictor: Linear | Network) -> np.ndarray:
    return predictor.means if isinstance(predictor, Linear) else predictor.scaling.means


def estimate_moments(
    initial: InitialModel, schema: FeatureSchema, features: Moments, labels: Moments
) -> tuple[Moments, Moments]:
    """Return the moments of the model's rows. What it does not store is as in the stream's."""
    predictor = initial.predictor
    one_hot = extend_selection(OneHot(schema, features.selected_columns), predictor.one_hot)
    mapping, features = ColumnMapping(predictor.one_hot, one_hot), features.reindex(one_hot)
    means, deviations = features.summarize_features()
    densities = np.maximum(features.densities, 1 / max(initial.row_count, 1))
    is_kept, trained_means = mapping.targets >= 0, get_column_means(predictor)
    targets = mapping.targets[is_kept]
    if trained_means.any():  # an imported model has none
        moved = np.bincount(targets, trained_means[is_kept], one_hot.width)
        means = np.where(mapping.sources >= 0, moved, means)
    if isinstance(predictor, Network):
        deviations[targets] = predictor.scaling.scales[is_kept]
        densities[targets[predictor.scaling.shifts[is_kept] != 0]] = 1
        if predictor.classes is None:
            units = (predictor.label_shifts, predictor.label_scales)
            labels = Moments.from_summary(1, *units, np.ones(len(units[0])))
    # A column that has not varied in the stream must keep its weight.
    deviations = np.where(deviations > 0, deviations, np.maximum(np.abs(means), 1))
    for indicators in one_hot.category_slices.values():
        shares = densities[indicators] = means[indicators]
        deviations[indicators] = np.sqrt(np.maximum(shares * (1 - shares), 0))
    summary = Moments.from_summary(initial.row_count, means, deviations, densities)
    if labels.rows:
        label_summary = (*labels.compute_means_and_deviations(), labels.densities)
        labels = Moments.from_summary(initial.row_count, *label_summary)
    return summary.with_table(summary.table, one_hot), labels
