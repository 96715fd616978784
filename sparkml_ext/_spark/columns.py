"""Finding the user's columns, and casting them in the JVM to what `_core.features` reads."""

import contextlib
import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkml_ext._core.features.columns import FeatureColumn, Kind, key_of, vector_fields
from sparkml_ext._core.features.compatibility import check_same_labels, check_same_metadata
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._spark.fields import Field, Fields

_NUMBERS = (T.NumericType, T.BooleanType, T.NullType)
_STRINGS = (T.StringType, T.CharType, T.VarcharType)
_WALL_CLOCK = (T.DateType, T.TimestampNTZType)
_JAVA_DOUBLE = re.compile(r"-?\d+\.\d+(E-?\d+)?")


class Found(NamedTuple):
    column: Field
    field: T.StructField
    role: str  # the param that named it

    @property
    def name(self) -> str:
        return self.field.name

    @property
    def type(self) -> T.DataType:
        return self.field.dataType

    @property
    def ml_attribute(self) -> dict[str, Any]:
        attribute: dict[str, Any] = (self.field.metadata or {}).get("ml_attr", {})
        return attribute

    def refuse(self, expected: str) -> TypeError:
        actual = "vector" if is_vector(self.type) else self.type.simpleString()
        return TypeError(
            f"{self.role} '{self.name}' should hold {expected}, but its type is {actual}. "
            "Cast it, or name another column."
        )


class Columns:
    """The columns of a DataFrame."""

    def __init__(self, frame: DataFrame) -> None:
        if not hasattr(frame, "sparkSession"):
            kind = type(frame)
            raise TypeError(f"Expected a Spark DataFrame, not a {kind.__module__}.{kind.__name__}.")
        self.frame = frame
        case_matters: object = False
        with contextlib.suppress(PySparkException):  # serverless compute hides most settings
            case_matters = frame.sparkSession.conf.get("spark.sql.caseSensitive", "false")
        self.fold = str if str(case_matters).lower() == "true" else str.lower
        self._fields: dict[str, list[T.StructField]] = {}
        for field in frame.schema:
            self._fields.setdefault(self.fold(field.name), []).append(field)

    @cached_property
    def time_zone(self) -> str:
        return str(self.frame.sparkSession.conf.get("spark.sql.session.timeZone"))

    def __contains__(self, name: str) -> bool:
        return self.fold(name) in self._fields

    def find(self, name: str, role: str) -> Found:
        fields = self._fields.get(self.fold(name), [])
        if len(fields) > 1:
            raise ValueError(
                f"{role} '{name}' matches {len(fields)} columns. Rename or drop the others."
            )
        if fields:
            return Found(Field.named(fields[0].name), fields[0], role)
        if "." in name or "`" in name:  # a field of a struct, or a name that is quoted already
            try:
                (field,) = self.frame.select(F.col(name)).schema
                return Found(
                    Field.of(F.col(name)),
                    T.StructField(name, field.dataType, True, field.metadata),
                    role,
                )
            except (AnalysisException, ValueError):
                pass
        names = self.frame.columns
        shown = names if len(names) <= 20 else difflib.get_close_matches(name, names, 10, 0)
        among = "columns are" if len(names) <= 20 else f"nearest of the {len(names):,} columns are"
        raise ValueError(f"{role} '{name}' does not exist. The {among} {shown}.")


def is_vector(kind: T.DataType) -> bool:
    return type(kind).__name__ == "VectorUDT"  # pyspark.ml's or pyspark.mllib's


def is_number(kind: T.DataType) -> bool:
    return isinstance(kind, _NUMBERS)


def is_string(kind: T.DataType) -> bool:
    return isinstance(kind, _STRINGS)


def kind_of(kind: T.DataType) -> Kind | None:
    if is_vector(kind) or (isinstance(kind, T.ArrayType) and is_number(kind.elementType)):
        return "vector"
    if isinstance(kind, (T.TimestampType, *_WALL_CLOCK)):
        return "time"
    return "number" if is_number(kind) else "category" if is_string(kind) else None


def cast(found: Found, kind: str) -> Field:
    return found.column.within(f"cast({{0}} AS {kind})")


def as_double(found: Found) -> Field:
    if not is_number(found.type):
        raise found.refuse("numbers")
    return found.column if isinstance(found.type, T.DoubleType) else cast(found, "double")


def as_class(found: Found) -> Field:
    if is_string(found.type) or isinstance(found.type, T.BooleanType):
        return found.column
    if not is_number(found.type):
        raise found.refuse("numbers, booleans or strings")
    return as_double(found).within("{0} + 0D")  # which turns -0.0 into 0.0


def indexed_classes(found: Found) -> int | None:
    """The number of classes that a StringIndexer recorded."""
    may_be_index = is_number(found.type) and not isinstance(found.type, T.BooleanType)
    return (may_be_index and _arity(found.ml_attribute)) or None


def get_indexer_labels(attribute: dict[str, Any]) -> tuple[str, ...]:
    """Return the label of each code. A Bucketizer's, which are ordinal, only describe ranges."""
    return () if attribute.get("ord") else tuple(attribute.get("vals", ()))


def check_label_indexing(classes: Classes | None, label: Found) -> None:
    """Raise if an indexer gave `label` other codes than it gave the label in training."""
    trained_labels = classes.indexer_labels if classes else ()
    subject = f"{label.role} '{label.name}'"
    check_same_labels(subject, trained_labels, get_indexer_labels(label.ml_attribute))


def _arity(attribute: dict[str, Any]) -> int:
    if attribute.get("type") == "binary":
        return 2
    return int(attribute.get("num_vals") or len(attribute.get("vals", ())))


def describe_feature(
    found: Found, categorical: bool, available: Columns | None = None
) -> FeatureColumn:
    """`available` gives the time zone of a column that is described for training."""
    kind, attribute = kind_of(found.type), found.ml_attribute
    if categorical and kind not in ("number", "category"):
        raise found._replace(role="categoricalCols").refuse("strings or whole numbers")
    if kind is None:
        raise found.refuse(
            "numbers, booleans, strings, dates, timestamps, vectors or arrays of numbers"
        )
    column = FeatureColumn(
        found.name, kind, data_type="string" if kind == "category" else found.type.simpleString()
    )
    if kind == "vector":
        return _describe_slots(column, attribute)
    if kind == "time":
        time_zone = available.time_zone if available else None
        return replace(column, wall_clock=isinstance(found.type, _WALL_CLOCK), time_zone=time_zone)
    if kind == "number" and attribute.get("type") == "nominal":
        labels = get_indexer_labels(attribute)
        column = replace(column, indexer_labels=((0, labels),) if labels else ())
        # A TargetEncoder lists its outputs as labels, and an indexer of doubles its inputs. Only
        # the values tell them apart, so the survey decides, as it does for a vector's slots.
        if not categorical and _lists_fractions(labels):
            return replace(column, nominal_slots=((0, len(labels)),))
        categorical = True
    return replace(column, kind="category", declared_categorical=True) if categorical else column


def _lists_fractions(labels: Sequence[str]) -> bool:
    return all(map(_JAVA_DOUBLE.fullmatch, labels)) and any(float(label) % 1 for label in labels)


def _describe_slots(column: FeatureColumn, attribute: dict[str, Any]) -> FeatureColumn:
    slots = attribute.get("attrs", {})
    names = sorted((a["idx"], a["name"]) for group in slots.values() for a in group if "name" in a)
    nominal = sorted((a["idx"], _arity(a)) for a in slots.get("nominal", ()))
    # A VectorIndexer marks a feature with two values as binary, and labels both.
    coded = (*slots.get("nominal", ()), *slots.get("binary", ()))
    labels = sorted((a["idx"], own) for a in coded if (own := get_indexer_labels(a)))
    return replace(
        column,
        width=attribute.get("num_attrs") if nominal else None,
        slot_names=tuple(names),
        nominal_slots=tuple(nominal),
        indexer_labels=tuple(labels),
    )


def feature_fields(schema: FeatureSchema, found: Sequence[Found]) -> Fields:
    """The fields that carry the features, by their names in a batch, as `schema` has them."""
    fields = {}
    for position, (column, source) in enumerate(zip(schema.columns, found, strict=True)):
        key, kind = key_of(position), kind_of(source.type)
        if isinstance(source.type, T.NullType) and column.kind != "vector":
            fields[key] = cast(source, "string" if column.kind == "category" else "double")
        elif column.declared_categorical and kind == "number":
            is_boolean = isinstance(source.type, T.BooleanType)
            schema.level_codes[position].check_scoring_type(source.type.simpleString(), is_boolean)
            fields[key] = _code_text(source, column)
        elif kind != column.kind:
            expected = {"category": "strings", "time": "dates or timestamps"}
            raise source.refuse(
                f"{expected.get(column.kind, column.kind + 's')}, as it did in training"
            )
        elif kind == "category":
            if column.indexer_labels:
                raise source.refuse(f"an indexer's codes of type {column.data_type}")
            fields[key] = source.column
        elif kind == "time":
            fields[key] = _seconds(_cast_time(source, column))
        else:
            fields |= _build_number_fields(source, column, key)
        if source.ml_attribute and (column.slot_names or column.indexer_labels):
            check_same_metadata(column, describe_feature(source, categorical=False))
    return fields


def _build_number_fields(source: Found, column: FeatureColumn, key: str) -> Fields:
    """Features that training saw as float32 are rounded to it, so that equal decimals agree."""
    if column.kind == "vector":
        fields, template = (
            vector_columns(source, key),
            "cast(cast({0} AS array<float>) AS array<double>)",
        )
        key = vector_fields(key)[2]
    else:
        fields, template = {key: as_double(source)}, "cast(cast({0} AS float) AS double)"
    if column.is_float32 and source.type.simpleString() != column.data_type:
        fields[key] = fields[key].within(template)
    return fields


def vector_columns(found: Found, key: str) -> Fields:
    no_indices, no_values = "cast(array() AS array<int>)", "cast(array() AS array<double>)"
    if is_vector(found.type):
        # A null list makes Spark's Arrow writer ten times slower, so dense rows get empty ones.
        source, size = found.column.unwrapped(), "coalesce({0}.size, size({0}.`values`))"
        indices, values = f"coalesce({{0}}.indices, {no_indices})", "{0}.`values`"
    else:
        source, size = found.column, "size({0})"
        indices, values = no_indices, "cast({0} AS array<double>)"
    parts = (f"if({{0}} IS NULL, NULL, {size})", indices, f"coalesce({values}, {no_values})")
    return dict(zip(vector_fields(key), map(source.within, parts), strict=True))


def _code_text(found: Found, column: FeatureColumn) -> Field:
    """A code reads the same whether it was stored as 3 or as 3.0."""
    if isinstance(found.type, T.IntegralType | T.BooleanType):
        return cast(found, "string")
    number, whole_decimals = "cast({0} AS double)", ""
    # Version 1 models hold decimals above 2^63 as they print after a cast to double.
    if isinstance(found.type, T.DecimalType) and column.data_type is not None:
        whole_decimals = "WHEN {0} = floor({0}) THEN cast(floor({0}) AS string) "
    return found.column.within(
        f"CASE {whole_decimals}WHEN {number} % 1 = 0 AND abs({number}) < {2.0**63}D "
        "THEN cast(cast({0} AS long) AS string) "
        f"WHEN NOT isnan({number}) THEN cast({number} AS string) END"
    )


def _cast_time(found: Found, column: FeatureColumn) -> Found:
    """Cast to the type that training saw, in the training session's time zone."""
    if column.time_zone is None or found.type.simpleString() == column.data_type:
        return found
    value, zone = found.column.sql, Field.of(F.lit(column.time_zone))
    if isinstance(found.type, T.TimestampType):
        epoch = "TIMESTAMP_NTZ '1970-01-01 00:00:00'"
        utc_time = f"{epoch} + make_dt_interval(0, 0, 0, unix_micros({value}) * 0.000001BD)"
        value = f"convert_timezone('UTC', {zone.sql}, {utc_time})"
    elif not column.wall_clock:
        value = f"convert_timezone({zone.sql}, 'UTC', cast({value} AS timestamp_ntz))"
    # Either way it is now a time without a zone, which `_seconds` counts as UTC.
    target = T.DateType() if column.data_type == "date" else T.TimestampNTZType()
    field = Field(
        f"cast({value} AS {target.simpleString()})", {**found.column.inputs, **zone.inputs}
    )
    return Found(field, T.StructField(found.name, target), found.role)


def _seconds(found: Found) -> Field:
    """Since 1970. A value without a zone counts as UTC, so that no setting changes it."""
    if isinstance(found.type, T.TimestampType):
        return cast(found, "double")
    seconds = "unix_date(cast({0} AS date)) * 86400D"
    if not isinstance(found.type, T.DateType):
        seconds += (
            " + hour({0}) * 3600 + minute({0}) * 60 + cast(extract(SECONDS FROM {0}) AS double)"
        )
    return found.column.within(seconds)
