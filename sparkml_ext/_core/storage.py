"""The saved form of a predictor: numbered chunks of bytes, and a manifest that checks them.

docs/saved-format.md describes it. Nothing here is ever executed on load.
"""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from pyarrow import fs

from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.formats import FORMAT_VERSION
from sparkml_ext._core.predictor import Arrays, Predictor

CHUNK_BYTES = 2**21
SCHEME = re.compile(r"\w{2,}:/")
_FACTS = "facts"

P = TypeVar("P", bound=Predictor)


class DamagedModelError(ValueError):
    def __init__(self, path: str, cause: object) -> None:
        super().__init__(f"The model at '{path}' is damaged or incomplete: {cause}.")


def nothing_saved(path: str) -> FileNotFoundError:
    return FileNotFoundError(f"Nothing is saved at '{path}': it has no metadata directory.")


def file_system(location: str) -> tuple[fs.FileSystem, str]:
    """What pyarrow needs to open a path, or a URI as Spark spells it."""
    if location.startswith(("file:", "dbfs:/Volumes/")):
        location = "/" + location.partition(":")[2].lstrip("/")
    if not SCHEME.match(location):
        return fs.LocalFileSystem(), os.path.abspath(location)
    try:
        return fs.FileSystem.from_uri(location.rstrip("/").replace("s3a://", "s3://", 1))
    except (OSError, ValueError) as error:
        raise ValueError(f"pyarrow.fs cannot open '{location}': {error}") from None


def check_version(version: int, path: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"'{path}' was saved in format {version} by a newer sparkml_ext; this one reads "
            f"formats up to {FORMAT_VERSION}. Upgrade sparkml_ext."
        )


def to_arrays(predictor: Predictor) -> Arrays:
    facts, arrays = predictor.state()
    classes = predictor.classes and predictor.classes.to_json()
    text = json.dumps({"columns": predictor.schema.to_json(), "classes": classes, **facts})
    return {_FACTS: np.frombuffer(text.encode(), np.uint8), **arrays}


def from_arrays(kind: type[P], arrays: Arrays) -> P:
    facts = json.loads(arrays[_FACTS].tobytes())
    classes = facts["classes"] and Classes.from_json(facts["classes"])
    return kind.restore(FeatureSchema.from_json(facts["columns"]), classes, facts, arrays)


def manifest_of(arrays: Arrays) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "type": array.dtype.str,
            "shape": array.shape,
            "crc32": zlib.crc32(_bytes_of(array)),
            "layoutCrc32": _compute_layout_checksum(array.dtype.str, array.shape),
        }
        for name, array in arrays.items()
    ]


def _compute_layout_checksum(dtype: str, shape: Iterable[int]) -> int:
    return zlib.crc32(json.dumps([dtype, list(shape)]).encode())


def check_manifest(manifest: Iterable[Mapping[str, Any]]) -> None:
    """Raise ValueError if a dtype or shape was edited. Version 1 has no checksum of them."""
    for entry in manifest:
        name, dtype, shape = entry["name"], entry["type"], entry["shape"]
        if np.dtype(dtype).kind not in "biuf":
            raise ValueError(f"array '{name}' has dtype {dtype}, which is not numeric")
        if entry.get("layoutCrc32") not in (None, _compute_layout_checksum(dtype, shape)):
            raise ValueError(
                f"array '{name}' has dtype {dtype} and shape {shape}, but was not saved with them"
            )


def chunks_of(arrays: Arrays) -> Iterator[tuple[int, bytes]]:
    return enumerate(piece.tobytes() for piece in _pieces(arrays))


def count_chunks(manifest: Iterable[Mapping[str, Any]]) -> int:
    sizes = (np.dtype(e["type"]).itemsize * int(np.prod(e["shape"])) for e in manifest)
    return sum(-(-size // CHUNK_BYTES) for size in sizes)


def assemble(manifest: list[dict[str, Any]], chunks: Iterable[tuple[int, bytes]]) -> Arrays:
    """The reverse of `chunks_of`, from chunks in any order."""
    check_manifest(manifest)
    try:
        arrays = {entry["name"]: np.zeros(entry["shape"], entry["type"]) for entry in manifest}
    except MemoryError as error:
        raise ValueError(f"its arrays do not fit in memory ({error})") from None
    missing = dict(enumerate(_pieces(arrays)))
    for number, data in chunks:
        if number not in missing or len(data) != len(missing[number]):
            raise ValueError(f"chunk {number} is repeated or has the wrong size")
        missing.pop(number)[:] = np.frombuffer(data, np.uint8)
    if missing:
        raise ValueError(f"{len(missing)} chunks are missing")
    for entry in manifest:
        if zlib.crc32(_bytes_of(arrays[entry["name"]])) != entry["crc32"]:
            raise ValueError(f"the checksum of '{entry['name']}' is wrong")
    return arrays


def _bytes_of(array: np.ndarray) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _pieces(arrays: Arrays) -> Iterator[np.ndarray]:
    for data in map(_bytes_of, arrays.values()):
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]
