"""A saved directory on classic Spark. The driver copies it through Hadoop, which takes no job."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from pyspark.sql import SparkSession

from sparkml_ext._core import directories
from sparkml_ext._core.storage import SCHEME


def hadoop_path(session: Any, location: str) -> tuple[Any, Any]:
    """The JVM's file system, and the full path in it."""
    if not (SCHEME.match(location) or os.path.isabs(location)):
        location = f"./{location}"  # or Hadoop would take "run:1" for a scheme and a path
    path = session.sparkContext._jvm.org.apache.hadoop.fs.Path(location)
    files = path.getFileSystem(session._jsparkSession.sessionState().newHadoopConf())
    return files, files.makeQualified(path)


def has_local_default_file_system(session: SparkSession) -> bool:
    return bool(hadoop_path(session, "/")[0].getUri().getScheme() == "file")


@contextlib.contextmanager
def _on_this_machine(session: SparkSession, directory: str, writing: bool) -> Iterator[str]:
    files, path = hadoop_path(session, directory)
    if writing and files.exists(path):
        files.delete(path, True)
    if path.toUri().getScheme() == "file":
        yield path.toUri().getPath()
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = hadoop_path(session, f"file:{folder}/copy")[1]
        if not writing and files.exists(path):
            files.copyToLocalFile(False, path, copy, True)
        yield f"{folder}/copy"
        if writing:
            files.copyFromLocalFile(copy, path)


def exists(session: SparkSession, location: str) -> bool:
    files, path = hadoop_path(session, location)
    return bool(files.exists(path))


def is_empty(session: SparkSession, location: str) -> bool:
    files, path = hadoop_path(session, location)
    return len(files.listStatus(path)) == 0


def remove(session: SparkSession, location: str) -> None:
    files, path = hadoop_path(session, location)
    files.delete(path, True)


clear = remove


def write_metadata(
    session: SparkSession, path: str, metadata: dict[str, Any], name: str = directories.METADATA
) -> None:
    with _on_this_machine(session, f"{path}/{name}", writing=True) as directory:
        directories.write_metadata(directory, metadata)


def read_metadata(session: SparkSession, path: str, name: str) -> dict[str, Any]:
    with _on_this_machine(session, f"{path}/{name}", writing=False) as directory:
        return directories.read_metadata(directory, path)


def write_chunks(session: SparkSession, path: str, chunks: Iterable[tuple[int, bytes]]) -> None:
    with _on_this_machine(session, path, writing=True) as directory:
        directories.write_chunks(directory, chunks)


def read_chunks(session: SparkSession, path: str, _count: int) -> Iterator[tuple[int, bytes]]:
    with _on_this_machine(session, path, writing=False) as directory:
        yield from directories.read_chunks(directory)


@contextlib.contextmanager
def stage_directory(session: SparkSession, path: str) -> Iterator[str]:
    """Yield a sibling of `path`, which does not exist, and rename it to `path` on success."""
    files, target = hadoop_path(session, path)
    # Path.suffix would take a colon in the name for the end of a scheme.
    location = f"{target.toString()}.new-{uuid.uuid4().hex[:8]}"
    staging = hadoop_path(session, location)[1]
    try:
        yield location
        if not files.rename(staging, target):
            raise OSError(f"Cannot save to '{path}': the file system refused a rename.")
    finally:
        if files.exists(staging):
            files.delete(staging, True)
