"""Temporary directories that the driver and all executors can reach."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator

from pyspark.sql import SparkSession

from sparkml_ext._spark.files import files_of
from sparkml_ext._spark.hadoop_files import has_local_default_file_system
from sparkml_ext._spark.runner import is_classic, is_one_machine

VARIABLE = "SPARKML_TEMP_DFS_PATH"  # MLlib's tuners read the same one


def is_named() -> bool:
    return bool(os.environ.get(VARIABLE))


def new_directory(session: SparkSession, need: str) -> str:
    """A path that nothing has been written to. `need` says what for, should there be none."""
    parent = os.environ.get(VARIABLE)
    if not parent and is_classic(session):
        if not has_local_default_file_system(session):
            parent = "/tmp"
        elif is_one_machine(session):
            parent = "file:" + tempfile.gettempdir()
    if not parent:
        raise missing(need)
    return f"{parent.rstrip('/')}/sparkml_ext-{uuid.uuid4().hex}"


@contextlib.contextmanager
def for_mllib(session: SparkSession) -> Iterator[str]:
    path = new_directory(session, "Models pass to and from MLlib through files.")
    try:
        yield f"{path}/model"
    finally:
        files_of(session).remove(session, path)


def missing(need: str) -> ValueError:
    return ValueError(
        f"{need} Set the environment variable {VARIABLE} to a directory that the whole cluster can "
        "write, such as /Volumes/<catalog>/<schema>/<volume>/tmp on Databricks."
    )
