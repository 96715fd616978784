"""A DStream's batch of Python records as a DataFrame. Values are matched by name."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from sparkml_ext._spark import points
from sparkml_ext._spark.guard import Guarded
from sparkml_ext._spark.interpreter import use_driver_interpreter
from sparkml_ext._spark.runner import in_worker

# For each name, one value of each type that it holds. Records without names are under None.
Examples = dict[str | None, dict[type, Any]]


def frame_of(rdd: Any, schema: Any, known: Mapping[str, str]) -> DataFrame | None:
    """None if it is empty. `known` has the types of columns for which it may hold no value."""
    session = SparkSession.builder.getOrCreate()
    # `take` would leave input unread. Spark then ends the worker, and a new one loads slowly.
    with use_driver_interpreter(session):
        collected = rdd.mapPartitionsWithIndex(in_worker(_examples)).collect()
    found: Examples = {}
    for name, examples in collected:
        found.setdefault(name, {}).update(examples)
    if not found:
        return None
    if schema is None and None in found:
        return points.as_frame(rdd)
    if schema is None:
        schema = _inferred(session, found, known)
    elif isinstance(schema, str):
        schema = session.createDataFrame([], schema).schema
    elif not isinstance(schema, T.StructType):
        raise TypeError("schema must be a StructType, or text such as 'x double, label double'.")
    held, declared = ({name.lower() for name in names if name} for names in (found, schema.names))
    if held and len(held & declared) < min(2, len(held), len(declared)):
        raise ValueError(f"The records hold {list(found)}, but schema names {schema.names}.")
    with use_driver_interpreter(session):
        return session.createDataFrame(rdd.map(Guarded(partial(_in_order, schema))), schema)


def _by_name(record: Any) -> Mapping[str, Any] | None:
    if hasattr(record, "__fields__") or hasattr(record, "_asdict"):
        return dict(zip(getattr(record, "__fields__", None) or record._fields, record, strict=True))
    return record if isinstance(record, Mapping) else None


def _examples(_: int, records: Iterator[Any]) -> Iterator[tuple[str | None, dict[type, Any]]]:
    found: Examples = {}
    for named in map(_by_name, records):
        pairs: Any = [(None, None)] if named is None else named.items()
        for name, value in pairs:
            own = found.setdefault(name, {})
            if value is not None:
                own.setdefault(type(value), value)
    return iter(found.items())


def _inferred(session: SparkSession, found: Examples, known: Mapping[str, str]) -> T.StructType:
    held = {str(name): own for name, own in found.items() if own}
    for own in held.values():
        if float in own:  # as JSON gives 1 among 1.5 and 2.5
            own.pop(int, None)
    rows = list(itertools.zip_longest(*(own.values() for own in held.values())))
    schema = session.createDataFrame(rows, list(held)).schema if held else T.StructType()
    types = {name.lower(): kind for name, kind in known.items()}
    present = {str(name).lower() for name in found}
    empty = [name for name in found if name not in held]
    for name in (*empty, *(name for name in known if name.lower() not in present)):
        kind = types.get(str(name).lower(), "void")
        schema.add(str(name), session.createDataFrame([], f"value {kind}").schema[0].dataType)
    return schema


def _in_order(schema: T.StructType, record: Any) -> tuple[Any, ...]:
    named, values = _by_name(record), record
    if named is not None:
        folded = {name.lower(): value for name, value in named.items()}
        values = [named.get(name, folded.get(name.lower())) for name in schema.names]
    floats = (isinstance(field.dataType, T.DoubleType | T.FloatType) for field in schema)
    return tuple(
        float(v) if is_float and type(v) is int else v
        for v, is_float in zip(values, floats, strict=True)
    )
