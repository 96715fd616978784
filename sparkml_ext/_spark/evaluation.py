"""The columns of an evaluation: sequences unrolled into steps, and the one pass over them."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.metrics.groups import Groups
from sparkml_ext._core.metrics.tasks import GROUP, MASK, Task
from sparkml_ext._spark import columns
from sparkml_ext._spark.columns import Found
from sparkml_ext._spark.fields import Field, Fields, beside, select, temporary_name
from sparkml_ext._spark.jobs import runner_for

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def depth(kind: T.DataType) -> int:
    """0 for a single value, 1 for a vector or an array of values, and so on."""
    return (
        1 + depth(kind.elementType)
        if isinstance(kind, T.ArrayType)
        else int(columns.is_vector(kind))
    )


def unrolled(
    frame: DataFrame, found: dict[str, Found], steps: Sequence[str]
) -> tuple[DataFrame, dict[str, Found]]:
    """One row for each step of the arrays named in `steps`. What an array lacks becomes null."""
    for key in steps:
        if not isinstance(found[key].type, T.ArrayType):
            raise found[key].refuse("an array with an item for each step of the sequence")
    if steps:
        frame = select(frame, {key: own.column for key, own in found.items()})
        # A null array gives one step of nulls, so that it is counted as invalid.
        arrays = [
            F.coalesce(F.col(key), F.array(F.lit(None).cast(_item_type(found[key])))).alias(key)
            for key in steps
        ]
        others = [key for key in found if key not in steps]
        frame = frame.select(*others, *arrays).select(*others, F.inline(F.arrays_zip(*steps)))
        kinds = {key: _item_type(own) if key in steps else own.type for key, own in found.items()}
        found = {
            key: Found(
                Field.named(key),
                T.StructField(own.name, kinds[key], True, own.field.metadata),
                own.role,
            )
            for key, own in found.items()
        }
    if MASK in found:
        prefix = temporary_name()
        frame = beside(frame, {MASK: columns.as_double(found[MASK])}, prefix)[0]
        frame = frame.where(f"NOT {prefix}{MASK} <=> 0D")
    return frame, found


def _item_type(found: Found) -> T.DataType:
    assert isinstance(found.type, T.ArrayType)
    return found.type.elementType


def numbers(found: Found, key: str) -> Fields:
    """The fields of a column of numbers, vectors or arrays of numbers."""
    if columns.kind_of(found.type) == "vector":
        return columns.vector_columns(found, key)
    return {key: columns.as_double(found)}


def read_class(found: Found) -> Field:
    """Return the field of a column of true or predicted classes, with no digit lost."""
    return found.column if _exceeds_double_precision(found.type) else columns.as_class(found)


def _exceeds_double_precision(data_type: T.DataType) -> bool:
    return isinstance(data_type, T.LongType) or (
        isinstance(data_type, T.DecimalType) and data_type.precision - data_type.scale > 15
    )


def label_sets(found: Found) -> Field:
    item = found.type.elementType if isinstance(found.type, T.ArrayType) else None
    if item is None or not (columns.is_number(item) or columns.is_string(item)):
        raise found.refuse("arrays of numbers or strings")
    if _exceeds_double_precision(item):
        return found.column
    return columns.cast(found, "array<string>" if columns.is_string(item) else "array<double>")


def group_fields(found: dict[str, Found]) -> Fields:
    fields = {}
    for key, own in found.items():
        if key.startswith(GROUP):
            if not isinstance(own.type, T.AtomicType):
                raise own.refuse("single values")
            template = "{0}"
            if isinstance(own.type, T.FloatType | T.DoubleType):
                # NaN is unequal to itself, so it cannot be a key. It joins the nulls.
                template = "if(isnan({0}), NULL, {0} + 0D)"
            elif isinstance(own.type, T.TimestampType):
                template = "unix_micros({0})"  # an Arrow timestamp would need the session's zone
            fields[key] = own.column.within(template)
    return fields


def decode_group_key(found: dict[str, Found], key: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert the microseconds of `group_fields` to datetimes.

    They are in UTC: naive local times would merge the two hours that share a name when DST ends.
    """
    data_types = [column.type for name, column in found.items() if name.startswith(GROUP)]
    return tuple(
        _EPOCH + timedelta(microseconds=value)
        if value is not None and isinstance(data_type, T.TimestampType)
        else value
        for value, data_type in zip(key, data_types, strict=True)
    )


def classes_of(found: Found) -> Classes | None:
    """What one of our models wrote into the column's metadata."""
    text = (found.field.metadata or {}).get("sparkml_ext", {}).get("classes")
    return None if text is None else Classes.from_json(json.loads(text))


def class_names(found: Found) -> tuple[str, ...]:
    """What a StringIndexer wrote into the column's metadata."""
    names: Any = (found.field.metadata or {}).get("ml_attr", {}).get("vals", ())
    return tuple(names)


def tally(frame: DataFrame, fields: Fields, task: Task, name: str) -> Groups:
    with runner_for(frame, name) as runner:
        runner.announce("evaluating")
        batches = runner.read(select(frame, fields), reuse=False)
        return batches.aggregate(partial(Groups, task), seal=Groups.sealed)


def check_alike(predictions: Found, strings: bool) -> None:
    if ("string" in predictions.type.simpleString()) != strings:
        raise predictions.refuse(f"{'strings' if strings else 'numbers'}, as the labels do")
