"""The files of a saved model, read and written by pyarrow in the form that Spark gives them."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import fs, parquet

from sparkml_ext._core.storage import DamagedModelError, file_system, nothing_saved

METADATA, METADATA_COPY = "metadata", "metadata-b"
_CHUNK_FIELDS = pa.schema({"chunk": pa.int32(), "bytes": pa.binary()})


def write_metadata(directory: str, metadata: dict[str, Any]) -> None:
    files, root = file_system(directory)
    files.create_dir(root)
    with files.open_output_stream(f"{root}/part-00000.txt") as file:
        file.write(json.dumps(metadata).encode() + b"\n")


def read_metadata(directory: str, model_path: str) -> dict[str, Any]:
    try:
        return parsed_metadata(b"".join(_contents(directory)).splitlines(), model_path)
    except (FileNotFoundError, NotADirectoryError):
        raise nothing_saved(model_path) from None


def find_metadata(read: Callable[[str], dict[str, Any]]) -> tuple[str, dict[str, Any]]:
    """Return the name of the metadata directory in force, and what `read(name)` finds in it.

    The copy is in force only after an overwrite that died while it replaced the original.
    """
    try:
        return METADATA, read(METADATA)
    except (FileNotFoundError, DamagedModelError):
        with contextlib.suppress(FileNotFoundError, DamagedModelError):
            return METADATA_COPY, read(METADATA_COPY)
        raise


def parsed_metadata(lines: Iterable[bytes | str], model_path: str) -> dict[str, Any]:
    try:
        (line,) = lines
        return dict(json.loads(line))
    except (ValueError, TypeError):
        raise DamagedModelError(model_path, "its metadata is not one line of JSON") from None


def write_chunks(directory: str, chunks: Iterable[tuple[int, bytes]]) -> None:
    files, root = file_system(directory)
    files.create_dir(root)
    plain = {"use_dictionary": False, "write_statistics": False}
    with parquet.ParquetWriter(
        f"{root}/part-00000.parquet", _CHUNK_FIELDS, files, **plain
    ) as writer:
        for number, data in chunks:
            writer.write_batch(pa.record_batch([[number], [data]], schema=_CHUNK_FIELDS))


def read_chunks(directory: str) -> Iterator[tuple[int, bytes]]:
    try:
        for content in _contents(directory):
            file = parquet.ParquetFile(pa.BufferReader(content))
            for batch in file.iter_batches(4, use_threads=False):
                yield from zip(batch["chunk"].to_pylist(), batch["bytes"].to_pylist(), strict=True)
    except OSError as error:
        raise ValueError(f"its Parquet files cannot be read ({error})") from error


def _contents(directory: str) -> Iterator[bytes]:
    """Of the data files. Spark's other files start with a dot or an underscore."""
    files, root = file_system(directory)
    for info in files.get_file_info(fs.FileSelector(root)):
        if not info.base_name.startswith((".", "_")):
            with files.open_input_stream(info.path) as file:
                yield file.read()
