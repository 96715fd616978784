"""What learning from a stream needs of Spark."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.storage import SCHEME
from sparkml_ext._spark.hadoop_files import hadoop_path
from sparkml_ext._spark.runner import is_classic


def is_dstream(stream: Any) -> bool:
    return hasattr(type(stream), "foreachRDD")  # to a Connect DataFrame, any name is a column


def anchored(location: str) -> str:
    """A path that means the same to Spark and to Python, whatever their working directories."""
    if SCHEME.match(location):
        return location
    session = SparkSession.getActiveSession()
    if session and is_classic(session):
        files, path = hadoop_path(session, location)
        if files.getUri().getScheme() not in ("file", "dbfs"):
            return str(path.toString())
    return os.path.abspath(location)


def qualify_location(location: str) -> str:
    """Return an `anchored` location as a URI, so that Spark's default file system cannot apply.

    A Databricks volume has one path for Spark and for Python.
    """
    return (
        location
        if SCHEME.match(location) or location.startswith("/Volumes/")
        else f"file:{location}"
    )


def consume_batch(frame: DataFrame) -> None:
    """Spark commits the state of a stateful operator only if the whole batch was computed."""
    frame.write.format("noop").mode("append").save()


@contextlib.contextmanager
def report_cause_first() -> Iterator[None]:
    """Put the message of a DataError at the start of the exception that fails the query.

    Spark embeds the formatted Python traceback, which begins with the chained cause. A cause that
    was never raised has no frames, so it takes one line.
    """
    try:
        yield
    except DataError as error:
        raise error from DataError(str(error))


def while_running(context: Any) -> Callable[[], bool]:
    """Whether a StreamingContext has not been stopped."""
    return lambda: str(context._jssc.getState().toString()) != "STOPPED"
