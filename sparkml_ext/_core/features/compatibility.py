"""Checks that ML metadata gives positions and codes the meaning that they had in training."""

from collections.abc import Sequence

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.schema import FeatureSchema

_UNKNOWN_LABEL = "__unknown"  # the last label of a StringIndexer with handleInvalid="keep"
_MAX_LISTED_SLOTS = 4


def check_same_metadata(trained: FeatureColumn, actual: FeatureColumn) -> None:
    """Raise if the columns state different slot names or indexer labels. Either may state none."""
    _check_slot_names(trained, actual)
    actual_labels, slot_names = dict(actual.indexer_labels), dict(trained.slot_names)
    for slot, labels in trained.indexer_labels:
        subject = f"Column '{actual.name}'"
        if trained.kind == "vector":
            subject = f"Feature {slot_names.get(slot, slot)!r} of column '{actual.name}'"
        check_same_labels(subject, labels, actual_labels.get(slot, ()))


def check_same_features(trained: FeatureSchema, actual: FeatureSchema) -> None:
    """Raise unless a model suits rows that are read with their own types, not cast to its types.

    That is the case for an `initialModel`, and for the model of a stream.
    """
    if actual.kinds == ("vector",) and "vector" not in trained.kinds:
        slot_names = tuple(enumerate(trained.feature_names()))
        _check_slot_names(FeatureColumn("", "vector", slot_names=slot_names), actual.columns[0])
    for expected, column in zip(trained.columns, actual.columns, strict=False):
        check_same_metadata(expected, column)
        is_comparable = expected.data_type and column.data_type and expected.kind == column.kind
        if is_comparable and _get_domain(expected) != _get_domain(column):
            raise DataError(
                f"Column '{column.name}' has type {column.data_type}, but the model was trained on "
                f"type {expected.data_type}. Cast it to that type."
            )


def _get_domain(column: FeatureColumn) -> tuple[bool, ...]:
    """Return what decides how a value becomes a level or a number of seconds."""
    if column.kind == "category":
        return column.data_type == "string", column.data_type == "boolean"
    return (column.wall_clock,)


def check_same_labels(subject: str, trained: Sequence[str], actual: Sequence[str]) -> None:
    """Raise if a code stands for different indexer labels. Further codes are unseen levels."""
    for code, (expected, label) in enumerate(zip(trained, actual, strict=False)):
        if expected not in (label, _UNKNOWN_LABEL):
            raise DataError(
                f"{subject} is indexed differently than in training: code {code} was "
                f"{expected!r}, but is now {label!r}. Apply the indexer model that was fitted for "
                "training, as a PipelineModel does, instead of fitting the indexer again."
            )


def _check_slot_names(trained: FeatureColumn, actual: FeatureColumn) -> None:
    if trained.slot_names == actual.slot_names:
        return
    actual_names = dict(actual.slot_names)
    conflicts = [
        (slot, name, actual_names[slot])
        for slot, name in trained.slot_names
        if actual_names.get(slot, name).lower() != name.lower()
    ]
    if conflicts:
        slots, expected, names = map(list, zip(*conflicts[:_MAX_LISTED_SLOTS], strict=True))
        raise DataError(
            f"Column '{actual.name}' has the features {names} at the indices {slots}, but training "
            f"had {expected} there. Assemble the same columns in the same order, with the stages "
            "that were fitted for training. If only the names changed, drop them with "
            f"withMetadata({actual.name!r}, {{'ml_attr': {{}}}})."
        )
