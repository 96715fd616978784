"""Large values under Spark Connect, which has no broadcast and ends a request at 128 MB."""

import pickle
import tempfile
import uuid
from functools import lru_cache
from pathlib import Path
from typing import Any

from sparkml_ext._core.runner import Shared, T


class Artifact(Shared[T]):
    """A file that the server hands to executors, and deletes when the session ends."""

    def __init__(self, session: Any, value: T) -> None:
        self._name = f"sparkml_ext-{uuid.uuid4().hex}"
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, self._name).open("wb") as file:
                pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
            session.addArtifact(file.name, file=True)

    @property
    def value(self) -> T:
        return _read(self._name)


@lru_cache(maxsize=2)
def _read(name: str) -> Any:
    from pyspark import SparkFiles  # which a Connect-only client lacks

    with open(SparkFiles.get(name), "rb") as file:
        return pickle.load(file)


def size_of(value: object) -> int:
    """When pickled. Its arrays are not copied to find out."""
    buffers: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
    return len(rest) + sum(buffer.raw().nbytes for buffer in buffers)
