"""Adding a model's outputs to a DataFrame. Only the feature columns cross to Python."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from sparkml_ext._core.predictor import Predictor
from sparkml_ext._core.runner import MB
from sparkml_ext._spark import artifacts
from sparkml_ext._spark.columns import Columns
from sparkml_ext._spark.fields import Field, Fields, beside, temporary_name
from sparkml_ext._spark.guard import Guarded
from sparkml_ext._spark.interpreter import use_driver_interpreter
from sparkml_ext._spark.runner import is_classic

DOUBLES = pa.list_(pa.float64())

# Spark 4.3 fails on vectors, given or returned, if a UDF reads straight from a columnar scan. A
# generator of one row stays between the two however the plan is optimised, and filters on other
# columns still pass it.
_SPACER = {"spacer": Field("explode(array(true))")}
_MOST_PLACES = 32

# Outputs can be far wider than features, so a batch's come in blocks, through an iterator UDF.
Score = Callable[[pa.RecordBatch], Iterable[pa.RecordBatch]]


class Output(NamedTuple):
    key: str  # its name in `Predictor.outputs`
    name: str
    type: pa.DataType
    as_vector: bool = False
    metadata: dict[str, Any] | None = None


def arrow_schema(outputs: list[Output]) -> pa.Schema:
    return pa.schema([(output.key, output.type) for output in outputs])


def check_names(available: Columns, outputs: list[Output]) -> None:
    folded = [available.fold(output.name) for output in outputs]
    for output in outputs:
        if output.name in available or folded.count(available.fold(output.name)) > 1:
            raise ValueError(
                f"The output column '{output.name}' already exists. Drop it, or give the model's "
                "output another name."
            )


def with_outputs(
    frame: DataFrame, fields: Fields, outputs: list[Output], score: Score
) -> DataFrame:
    if not outputs:
        return frame
    scores = temporary_name()
    if hasattr(F, "arrow_udf"):  # from Spark 4.1
        udf, fields = _arrow_udf(score, list(fields), outputs), fields | _SPACER
        values = {output.key: F.col(f"{scores}.{output.key}") for output in outputs}
    else:
        udf = _pandas_udf(score, list(fields), outputs)
        values = as_vectors({own.key: _put_together(scores, own) for own in outputs}, outputs)
    frame, added = beside(frame, fields, scores)
    with use_driver_interpreter(frame.sparkSession):
        frame = frame.withColumn(scores, udf(*(scores + name for name in fields)))
    return appended(frame, values, outputs, [*added, scores])


def as_vectors(values: Mapping[str, Column], outputs: list[Output]) -> dict[str, Column]:
    """The outputs' values, with arrays turned into vectors where that is their type."""
    arrays = {output.key: values[output.key] for output in outputs if output.as_vector}
    vectors = {key: F.when(F.isnotnull(own), array_to_vector(own)) for key, own in arrays.items()}
    return {**values, **vectors}


def appended(
    frame: DataFrame, values: Mapping[str, Column], outputs: list[Output], temporary: list[str]
) -> DataFrame:
    named = (values[own.key].alias(own.name, metadata=own.metadata or {}) for own in outputs)
    return frame.select("*", *named).drop(*temporary)


def _arrow_udf(score: Score, names: list[str], outputs: list[Output]) -> Any:
    """It returns vectors itself, since `array_to_vector` boxes every number."""
    guarded = Guarded(partial(_by_arrow, score, names, [own.as_vector for own in outputs]))

    def scores(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        for columns in batches:
            yield from guarded(columns)

    result_type = from_arrow_schema(arrow_schema(outputs))
    for field, output in zip(result_type, outputs, strict=True):
        field.dataType = VectorUDT() if output.as_vector else field.dataType
    return F.arrow_udf(scores, result_type)  # type: ignore[call-overload]


def _by_arrow(
    score: Score, names: list[str], are_vectors: list[bool], columns: Sequence[pa.Array]
) -> Iterator[pa.Array]:
    for result in score(pa.record_batch(list(columns[: len(names)]), names)):
        pairs = zip(result.columns, are_vectors, strict=True)
        arrays = [_dense_vectors(values) if is_vector else values for values, is_vector in pairs]
        yield pa.StructArray.from_arrays(arrays, result.schema.names)


def _dense_vectors(values: pa.Array) -> pa.Array:
    """As VectorUDT stores them."""
    rows = len(values)
    kinds, sizes = pa.array(np.ones(rows, np.int8)), pa.nulls(rows, pa.int32())
    parts = [kinds, sizes, pa.nulls(rows, pa.list_(pa.int32())), values]
    return pa.StructArray.from_arrays(parts, VectorUDT.sqlType().names, mask=values.is_null())


def _pandas_udf(score: Score, names: list[str], outputs: list[Output]) -> Any:
    guarded = Guarded(partial(_by_pandas, score, names, outputs))

    def scores(batches: Iterator[tuple[pd.Series, ...]]) -> Iterator[pd.DataFrame]:
        for columns in batches:  # Spark passes a single column without a tuple
            yield from guarded(columns if isinstance(columns, tuple) else (columns,))

    no_rows = _taken_apart(arrow_schema(outputs).empty_table(), outputs)
    return F.pandas_udf(scores, from_arrow_schema(no_rows.schema))  # type: ignore[call-overload]


def _by_pandas(
    score: Score, names: list[str], outputs: list[Output], columns: Sequence[pd.Series]
) -> Iterator[pd.DataFrame]:
    for result in score(pa.record_batch(list(map(_from_pandas, names, columns)), names)):
        yield _taken_apart(result, outputs).to_pandas()


def _places(output: Output) -> list[str]:
    """A short vector travels as a column for each place, since Spark converts lists one by one."""
    length = (output.metadata or {}).get("ml_attr", {}).get("num_attrs", 0)
    return [f"{output.key}_{at}" for at in range(length * (length <= _MOST_PLACES))]


def _taken_apart(result: pa.RecordBatch | pa.Table, outputs: list[Output]) -> pa.Table:
    columns: dict[str, Any] = {}
    for output, values in zip(outputs, result.columns, strict=True):
        places = {name: pc.list_element(values, at) for at, name in enumerate(_places(output))}
        columns |= places or {output.key: values}
    return pa.table(columns)


def _put_together(struct: str, output: Output) -> Column:
    if places := [f"{struct}.{name}" for name in _places(output)]:
        return F.expr(f"if({places[0]} IS NULL, NULL, array({', '.join(places)}))")
    return F.col(f"{struct}.{output.key}")


def _from_pandas(name: str, values: pd.Series) -> pa.Array:
    """pandas forgets the type of a column of nulls or of empty lists."""
    types = {"size": pa.int32(), "indices": pa.list_(pa.int32()), "values": DOUBLES}
    scalar = pa.float64() if pd.api.types.is_float_dtype(values) else pa.string()
    return pa.array(values, types.get(name.partition("_")[2], scalar), from_pandas=True)


# For each predictor: the context or session that it was sent to, and what holds it there.
_sent: "weakref.WeakKeyDictionary[Predictor, tuple[Any, Any]]" = weakref.WeakKeyDictionary()
_TRAVELS_IN_THE_PLAN = 2 * MB


def shipped(session: SparkSession, predictor: Predictor) -> Callable[[], Predictor]:
    """A function that gives tasks the predictor, which is sent once and decoded once a worker.

    A broadcast cannot be destroyed, since a lazy DataFrame may outlive its model. Spark frees it
    when neither is referred to any more.
    """
    home: Any = session.sparkContext if is_classic(session) else session
    if _sent.get(predictor, (None,))[0] is not home:
        sent = predictor.drop_history()
        if home is not session:
            _sent[predictor] = home, home.broadcast(sent)
        elif artifacts.size_of(sent) > _TRAVELS_IN_THE_PLAN:
            _sent[predictor] = home, artifacts.Artifact(session, sent)
        else:
            return lambda: sent
    return partial(getattr, _sent[predictor][1], "value")
