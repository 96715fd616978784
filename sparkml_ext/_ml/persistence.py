"""Saving and loading in Spark's directory convention. docs/saved-format.md describes the format."""

import time
from functools import partial
from typing import Any, Generic, Self, TypeVar

from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter

from sparkml_ext import __version__
from sparkml_ext._core import storage
from sparkml_ext._core.directories import METADATA, METADATA_COPY, find_metadata
from sparkml_ext._core.formats import FORMAT_VERSION
from sparkml_ext._core.predictor import Arrays
from sparkml_ext._ml.params import Configurable
from sparkml_ext._spark.files import files_of, resolve_path

S = TypeVar("S", bound="Saveable")

_DATA, _ALTERNATE_DATA = "data", "data-b"


class Saveable(Configurable, MLWritable, MLReadable):
    def write(self) -> MLWriter:
        return _Writer(self)

    def save(self, path: Any) -> None:
        """Save to a new directory on any file system that Spark can write."""
        self.write().save(path)

    @classmethod
    def read(cls) -> "MLReader[Self]":
        return _Reader(cls)

    def _saved_state(self) -> tuple[dict[str, Any], Arrays]:
        """What is stored besides the params."""
        return {}, {}

    def _restore_state(self, facts: dict[str, Any], arrays: Arrays) -> None:
        pass


class _Writer(MLWriter):
    def __init__(self, instance: Saveable) -> None:
        super().__init__()
        self.instance = instance

    def save(self, path: Any) -> None:
        session = self.sparkSession
        files, path = files_of(session), resolve_path(session, str(path))
        if not files.exists(session, path):
            with files.stage_directory(session, path) as directory:
                self._create(directory)
        elif not self.shouldOverwrite:
            raise FileExistsError(
                f"'{path}' already exists. Use write().overwrite().save(path) to replace it."
            )
        elif files.is_empty(session, path):
            self._create(path)
        else:
            self._replace(path)

    def _create(self, path: str) -> None:
        """Metadata first, so that a later overwrite recognizes what a crash leaves."""
        session = self.sparkSession
        metadata, arrays = self._serialize(_DATA)
        files_of(session).write_metadata(session, path, metadata)
        self._write_data(f"{path}/{_DATA}", arrays)

    def _replace(self, path: str) -> None:
        """After a crash at any step, the old or the new instance loads. Other files are kept."""
        session = self.sparkSession
        files = files_of(session)
        try:
            source, old_metadata = find_metadata(partial(files.read_metadata, session, path))
        except (FileNotFoundError, storage.DamagedModelError):
            source, old_metadata = METADATA, {}
        if not {"class", "uid"} <= old_metadata.keys():
            raise FileExistsError(
                f"'{path}' is not empty and has no readable metadata of a saved model, so "
                "overwrite() does not replace it. Delete it, or save to another path."
            )
        old = old_metadata.get("sparkmlExt", {})
        uses_alternate = old.get("data") == _ALTERNATE_DATA
        old_data, data = (_ALTERNATE_DATA, _DATA) if uses_alternate else (_DATA, _ALTERNATE_DATA)
        metadata, arrays = self._serialize(data)
        self._write_data(f"{path}/{data}", arrays)
        for name in (METADATA_COPY if source == METADATA else METADATA, source):
            files.write_metadata(session, path, metadata, name)
        for suffix in ("", *(f"-{name}" for name in old.get("nested", ()) if name.isidentifier())):
            files.clear(session, f"{path}/{old_data}{suffix}")

    def _get_nested(self) -> dict[str, Saveable]:
        values = self.instance._paramMap.items()
        return {setting.name: value for setting, value in values if isinstance(value, Saveable)}

    def _write_data(self, directory: str, arrays: Arrays) -> None:
        session = self.sparkSession
        files_of(session).write_chunks(session, directory, storage.chunks_of(arrays))
        for name, model in self._get_nested().items():
            _Writer(model).session(session)._create(f"{directory}-{name}")

    def _serialize(self, data_directory: str) -> tuple[dict[str, Any], Arrays]:
        """Return the metadata, and the arrays that it lists."""
        instance, nested = self.instance, self._get_nested()
        facts, arrays = instance._saved_state()
        metadata = {
            # Spark's pipelines and tuners import the class by this public name.
            "class": f"{type(instance).__module__}.{type(instance).__name__}",
            "timestamp": round(time.time() * 1000),
            "sparkVersion": self.sparkSession.version,
            "uid": instance.uid,
            "paramMap": {s.name: v for s, v in instance._paramMap.items() if s.name not in nested},
            "defaultParamMap": {s.name: value for s, value in instance._defaultParamMap.items()},
            "sparkmlExt": {
                "format": FORMAT_VERSION,
                "version": __version__,
                "data": data_directory,
                "arrays": storage.manifest_of(arrays),
                "nested": list(nested),
                "facts": facts,
            },
        }
        return metadata, arrays


class _Reader(MLReader, Generic[S]):
    def __init__(self, kind: type[S]) -> None:
        super().__init__()
        self.kind = kind

    def load(self, path: Any) -> S:
        session = self.sparkSession
        files, path = files_of(session), resolve_path(session, str(path))
        _, metadata = find_metadata(partial(files.read_metadata, session, path))
        stored, wanted = metadata.get("class", ""), self.kind.__name__
        if "sparkmlExt" not in metadata or stored.rpartition(".")[2] != wanted:
            raise TypeError(f"'{path}' holds a {stored}, not a {wanted} of sparkml_ext.")
        ours = metadata["sparkmlExt"]
        storage.check_version(ours["format"], path)
        instance = self.kind()
        try:
            instance._resetUid(metadata["uid"])
            instance._setDefault(**metadata["defaultParamMap"])._set(**metadata["paramMap"])
            directory, count = f"{path}/{ours['data']}", storage.count_chunks(ours["arrays"])
            chunks = files.read_chunks(session, directory, count) if count else ()
            instance._restore_state(ours["facts"], storage.assemble(ours["arrays"], chunks))
        except (ValueError, TypeError, LookupError) as error:
            raise storage.DamagedModelError(path, error) from error
        for name in ours["nested"]:
            model_kind = instance._model_class  # type: ignore[attr-defined]
            instance._set(**{name: model_kind.read().session(session).load(f"{directory}-{name}")})
        return instance
