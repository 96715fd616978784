"""Where numba keeps the kernels' machine code between processes.

Its own choice watches only a kernel's file, so it would miss a change to a helper in another. It
also follows the package's path, which --py-files changes for each application, and it cannot
serve a zip before numba 0.61. Its index file, shared by all signatures of a kernel, can pair one
signature with another's code when two processes write at once.
"""

import contextlib
import hashlib
import os
import pickle
import uuid
import zlib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

import numba
from numba.core import caching, serialize


def _sources(folder: Any) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _sources(entry)
        elif entry.name.endswith(".py"):
            yield entry.read_bytes()


def _writable_directory() -> str | None:
    """Named after the text of all compiled code."""
    texts = _sources(resources.files("sparkml_ext") / "_core")
    digest = hashlib.sha256(
        b"".join(text for text in texts if b"_core.jit" in text or b"njit" in text)
    )
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = f"{numba.__version__}-{digest.hexdigest()[:16]}"
    directory = Path(numba.config.CACHE_DIR or home, "sparkml_ext", name)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return str(directory) if os.access(directory, os.W_OK) else None


_DIRECTORY = _writable_directory()


class _Locator(caching._CacheLocator):
    def __init__(self, function: Any) -> None:
        self._module = function.__module__

    @classmethod
    def from_function(cls, function: Any, _file: str) -> "_Locator":
        return cls(function)

    def get_cache_path(self) -> str | None:
        return _DIRECTORY

    def get_source_stamp(self) -> int:
        return 0  # the directory's name stands for the source

    def get_disambiguator(self) -> str:
        return self._module


class _Serializer(caching.CompileResultCacheImpl):
    _locator_classes: ClassVar = [_Locator]


class _SignatureFiles:
    """One self-contained file for each signature of a kernel, so writers share no state."""

    def __init__(self, path_prefix: str) -> None:
        self._path_prefix = path_prefix

    def _get_path(self, key: Any) -> Path:
        return Path(f"{self._path_prefix}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}")

    def save(self, key: Any, compiled: Any) -> None:
        path, payload = self._get_path(key), serialize.dumps((key, compiled))
        temporary_path = path.with_name(f"{uuid.uuid4().hex}.tmp")
        try:
            temporary_path.write_bytes(zlib.crc32(payload).to_bytes(4, "little") + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def load(self, key: Any) -> Any:
        content = self._get_path(key).read_bytes()
        if zlib.crc32(content[4:]).to_bytes(4, "little") != content[:4]:
            return None
        stored_key, compiled = pickle.loads(content[4:])
        return compiled if stored_key == key else None  # two types may have the same repr


class _Cache(caching.FunctionCache):
    """A file that cannot be read or written costs a compilation, and raises nothing."""

    _impl_class = _Serializer

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _SignatureFiles(os.path.join(self.cache_path, self._impl.filename_base))

    def _guard_against_spurious_io_errors(self) -> contextlib.suppress:
        return contextlib.suppress(Exception)


def keep_on_disk(dispatcher: Any) -> None:
    """With nowhere to write, each process compiles for itself."""
    if _DIRECTORY:
        dispatcher._cache = _Cache(dispatcher.py_func)
