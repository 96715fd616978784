"""Choosing how to reach a saved directory. Both modules have the same functions."""

import os
from pathlib import PurePath
from typing import Any

from pyspark.sql import SparkSession

from sparkml_ext._core.storage import SCHEME
from sparkml_ext._spark import connect_files, hadoop_files
from sparkml_ext._spark.runner import is_classic


def files_of(session: SparkSession) -> Any:
    return hadoop_files if is_classic(session) else connect_files


def resolve_path(session: SparkSession, path: str) -> str:
    """Resolve a relative local path against Python's working directory, not the JVM's.

    Spark's pipelines and tuners write their own metadata against the JVM's, then pass a
    subdirectory to each stage. That path stays relative, or they would be split in two.
    """
    files = files_of(session)
    if (
        SCHEME.match(path)
        or os.path.isabs(path)
        or not files.has_local_default_file_system(session)
    ):
        return path
    parents = PurePath(path).parents[:-1]
    if any(files.exists(session, f"./{parent}/metadata") for parent in parents):
        return path
    return os.path.abspath(path)
