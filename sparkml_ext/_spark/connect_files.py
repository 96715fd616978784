"""A saved directory under Spark Connect, which reaches files only through DataFrames."""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from typing import Any

from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from sparkml_ext._core.directories import METADATA, parsed_metadata
from sparkml_ext._core.storage import DamagedModelError, nothing_saved

_CHUNK_SCHEMA = "chunk int, bytes binary"
_CHUNKS_PER_JOB = 16


def _literal(path: str) -> str:
    """Spark's readers take a path as a pattern, though its writers do not."""
    return re.sub(r"[][{}*?]", r"\\\g<0>", path)


def has_local_default_file_system(session: SparkSession) -> bool:
    """Whether PySpark started the server for this process, so that both see the same files."""
    return "SPARK_LOCAL_REMOTE" in os.environ


def exists(session: SparkSession, location: str) -> bool:
    try:
        session.read.format("binaryFile").load(_literal(location)).inputFiles()
    except AnalysisException:
        return False
    return True


def is_empty(session: SparkSession, location: str) -> bool:
    reader = session.read.format("binaryFile").option("recursiveFileLookup", "true")
    return not reader.load(_literal(location)).inputFiles()


def remove(session: SparkSession, location: str) -> None:
    """Connect cannot delete, but it can empty a directory, which may be mounted here too."""
    clear(session, location)
    shutil.rmtree(location.removeprefix("file:"), ignore_errors=True)


def clear(session: SparkSession, directory: str) -> None:
    session.createDataFrame([], _CHUNK_SCHEMA).coalesce(1).write.mode("overwrite").parquet(
        directory
    )


def write_metadata(
    session: SparkSession, path: str, metadata: dict[str, Any], name: str = METADATA
) -> None:
    line = session.range(0, 1, 1, 1).select(F.lit(json.dumps(metadata)))
    line.write.mode("overwrite").text(f"{path}/{name}")


def read_metadata(session: SparkSession, path: str, name: str) -> dict[str, Any]:
    try:
        lines = session.read.text(_literal(f"{path}/{name}")).collect()
    except AnalysisException as error:
        raise nothing_saved(path) from error
    except PySparkException as error:
        raise DamagedModelError(path, "Spark cannot read its metadata") from error
    return parsed_metadata((line[0] for line in lines), path)


def write_chunks(session: SparkSession, path: str, chunks: Iterable[tuple[int, bytes]]) -> None:
    chunks, mode = iter(chunks), "overwrite"
    while batch := list(itertools.islice(chunks, _CHUNKS_PER_JOB)):
        session.createDataFrame(batch, _CHUNK_SCHEMA).coalesce(1).write.mode(mode).parquet(path)
        mode = "append"


def read_chunks(session: SparkSession, path: str, count: int) -> Iterator[tuple[int, bytes]]:
    try:
        frame = session.read.schema(_CHUNK_SCHEMA).parquet(_literal(path))
        for first in range(0, count, _CHUNKS_PER_JOB):
            own = frame.where(F.col("chunk").between(first, first + _CHUNKS_PER_JOB - 1))
            if not (rows := own.collect()):  # a damaged manifest may give any `count`
                return
            yield from ((number, data) for number, data in rows)
    except PySparkException as error:
        raise ValueError("Spark cannot read its Parquet files") from error


@contextlib.contextmanager
def stage_directory(session: SparkSession, path: str) -> Iterator[str]:
    """Connect cannot rename, so a new directory is written at `path` itself."""
    yield path
