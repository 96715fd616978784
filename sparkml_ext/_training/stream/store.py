"""A stream's records. docs/saved-format.md describes them.

A record is one file, written whole before its batch ends. Nothing is renamed, because on object
stores that is not atomic: a checksum tells a finished record from one that a crash cut short.
"""

import json
import re
import uuid
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyarrow import fs

from sparkml_ext._core import records, storage
from sparkml_ext._core.formats import FORMAT_VERSION
from sparkml_ext._training.stream.contract import StreamStateError
from sparkml_ext._training.stream.learn import Progress

KEPT_RECORDS = 3
_RECORD_NAME = re.compile(r"record-(\d{12})")


@dataclass(frozen=True)
class Record:
    number: int
    contract: str  # JSON of what a restart may not change
    source: str  # the kind of stream that `batch` counts in
    batch: int | None  # the last one learned: its id, or for a DStream its time in milliseconds
    progress: Progress


class Store:
    def __init__(self, location: str) -> None:
        self._files, self._root = storage.file_system(location)
        self.location = self.local_path or location

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.location,)

    @property
    def local_path(self) -> str | None:
        return self._root if isinstance(self._files, fs.LocalFileSystem) else None

    def exists(self, name: str) -> bool:
        return bool(self._files.get_file_info(f"{self._root}/{name}").type != fs.FileType.NotFound)

    def read(self, name: str) -> bytes | None:
        try:
            with self._files.open_input_stream(f"{self._root}/{name}") as file:
                return bytes(file.read())
        except FileNotFoundError:
            return None

    def write(self, name: str, *parts: Any) -> None:
        path = f"{self._root}/{name}"
        self._files.create_dir(path.rpartition("/")[0])
        with self._files.open_output_stream(path) as file:
            for part in parts:
                file.write(part)

    def identity(self) -> bytes:
        """Bytes by which a process can tell that it sees this very directory."""
        if not (identity := self.read("identity")):
            self.write("identity", identity := uuid.uuid4().hex.encode())
        return identity

    def numbers(self) -> list[int]:
        """Of the records, finished or not, the newest first."""
        listed = self._files.get_file_info(
            fs.FileSelector(f"{self._root}/model", allow_not_found=True)
        )
        matches = (_RECORD_NAME.fullmatch(info.base_name) for info in listed)
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def latest(self, known: Record | None = None) -> Record | None:
        """The newest finished record. If that is `known`, it is not read again."""
        numbers = self.numbers()
        for number in numbers:
            if known and known.number == number:
                return known
            if record := self._read_record(_name_of(number)):
                return record
        if numbers != self.numbers():  # the writer has pruned those that were listed
            return self.latest(known)
        if numbers not in ([], [0]):
            raise storage.DamagedModelError(self.location, "none of its records is whole")
        return None

    def append(self, record: Record) -> None:
        numbers = self.numbers()
        if any(self._read_record(_name_of(other)) for other in numbers if other >= record.number):
            raise StreamStateError(
                f"Another stream has begun to write to '{self.location}', so this one stops."
            )
        arrays: records.Arrays = {}
        packed = records.pack(record, arrays)
        header = {
            "format": FORMAT_VERSION,
            "record": packed,
            "arrays": storage.manifest_of(arrays),
        }
        parts = [
            json.dumps(header).encode() + b"\n",
            *(chunk for _, chunk in storage.chunks_of(arrays)),
        ]
        body = b"".join(parts)
        self.write(_name_of(record.number), body, zlib.crc32(body).to_bytes(4, "little"))
        for number in numbers:
            if number <= record.number - KEPT_RECORDS:
                self._files.delete_file(f"{self._root}/{_name_of(number)}")

    def _read_record(self, name: str) -> Record | None:
        """Return None for a file that is absent, or that a crash left incomplete."""
        data = self.read(name) or b""
        offset = data.find(b"\n") + 1
        try:
            header = json.loads(data[:offset])
        except ValueError:
            return None
        storage.check_version(header["format"], self.location)
        try:
            # A crash does not change a dtype or a shape, so that is an error, not a reason to skip.
            storage.check_manifest(header["arrays"])
            is_complete = zlib.crc32(memoryview(data)[:-4]).to_bytes(4, "little") == data[-4:]
            return _decode_record(header, data, offset) if is_complete else None
        except (ValueError, TypeError, LookupError) as error:
            raise storage.DamagedModelError(f"{self.location}/{name}", error) from error


def _decode_record(header: dict[str, Any], data: bytes, offset: int) -> Record:
    arrays = {}
    for entry in header["arrays"]:
        flat = np.frombuffer(data, entry["type"], int(np.prod(entry["shape"])), offset)
        arrays[entry["name"]] = flat.reshape(entry["shape"]).copy()
        offset += flat.nbytes
    if offset != len(data) - 4:
        raise ValueError("the shapes of its arrays do not match its length")
    record: Record = records.unpack(header["record"], arrays)
    if record.progress.knowledge:
        predictor = record.progress.knowledge.predictor
        # `restore` raises unless the arrays match each other and the schema.
        predictor.restore(predictor.schema, predictor.classes, *predictor.state())
    return record


def _name_of(number: int) -> str:
    return f"model/record-{number:012d}"
