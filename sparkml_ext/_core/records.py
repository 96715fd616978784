"""Records as JSON values and numeric arrays, under the keys of `formats`, without pickle."""

import dataclasses
import pkgutil
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from sparkml_ext._core.formats import ANY, RECORD_FORMATS, Field

Arrays = dict[str, np.ndarray]
R = TypeVar("R")

_RECORD_NAMES = {entry.class_path: name for name, entry in RECORD_FORMATS.items()}


def get_class_path(record_class: type) -> str:
    return f"{record_class.__module__.removeprefix('sparkml_ext.')}:{record_class.__qualname__}"


def import_class(class_path: str) -> Any:
    return pkgutil.resolve_name(f"sparkml_ext.{class_path}")


def get_values(source: Any, fields: Mapping[str, Field]) -> dict[str, Any]:
    """Return stored key -> value for the attributes of `source` that `fields` lists."""
    values = {key: attrgetter(field.attribute)(source) for key, field in fields.items()}
    check_arrays(values, fields)
    return values


def check_arrays(values: Mapping[str, Any], fields: Mapping[str, Field]) -> None:
    """Raise ValueError for an array in `values` whose dtype or shape its field does not allow."""
    for key, field in fields.items():
        array = values.get(key)
        if not (field.dtypes and isinstance(array, np.ndarray)):
            continue
        dtypes = [np.dtype(code) for code in field.dtypes.split()]
        if array.size and array.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise ValueError(f"array '{key}' has dtype {array.dtype}; expected {expected}")
        if field.shape is not None and not _matches_shape(array, field.shape):
            expected = str(field.shape).replace("None", "n")
            raise ValueError(f"array '{key}' has shape {array.shape}; expected {expected}")


def _matches_shape(array: np.ndarray, shape: tuple[int | None, ...]) -> bool:
    return array.ndim == len(shape) and all(
        expected in (ANY, actual) for expected, actual in zip(shape, array.shape, strict=True)
    )


def get_stored_values(record: Any, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Return stored key -> value for the fields of `record`, except the keys in `exclude`."""
    fields = RECORD_FORMATS[_get_record_name(type(record))].fields
    return get_values(record, {key: field for key, field in fields.items() if key not in exclude})


def build_record(record_class: type[R], stored: Mapping[str, Any]) -> R:
    """Invert `get_stored_values`. An absent key takes its default; other keys are ignored."""
    fields = RECORD_FORMATS[_get_record_name(record_class)].fields
    check_arrays(stored, fields)
    present = {field.attribute: stored[key] for key, field in fields.items() if key in stored}
    return record_class(**{name: _lists_to_tuples(value) for name, value in present.items()})


def split_arrays(values: Mapping[str, Any]) -> tuple[dict[str, Any], Arrays]:
    """Return the JSON values and the arrays of `values`."""
    arrays = {key: value for key, value in values.items() if isinstance(value, np.ndarray)}
    return {key: value for key, value in values.items() if key not in arrays}, arrays


def _get_record_name(record_class: type) -> str:
    return _RECORD_NAMES[get_class_path(record_class)]


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value


def pack(value: Any, arrays: Arrays) -> Any:
    """The value as JSON data. Its arrays are added to `arrays`, and referred to by name."""
    if isinstance(value, np.ndarray):
        name = f"array_{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if dataclasses.is_dataclass(value):
        fields = {key: pack(item, arrays) for key, item in get_stored_values(value).items()}
        return {"record": _get_record_name(type(value)), "fields": fields}
    if isinstance(value, list | tuple):
        return [pack(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def unpack(packed: Any, arrays: Arrays) -> Any:
    """The reverse of `pack`, with tuples for lists. It builds only classes in RECORD_FORMATS."""
    if isinstance(packed, list):
        return tuple(unpack(item, arrays) for item in packed)
    if not isinstance(packed, dict):
        return packed
    if "array" in packed:
        return arrays[packed["array"]]
    record_class = import_class(RECORD_FORMATS[packed["record"]].class_path)
    stored = {key: unpack(item, arrays) for key, item in packed["fields"].items()}
    return build_record(record_class, stored)


def pack_table(table: pa.Table) -> np.ndarray:
    """Return the table in Arrow's IPC stream format, as bytes."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def unpack_table(data: np.ndarray) -> pa.Table:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)
    return table


class FieldsOnly:
    """A dataclass that travels to tasks without what its cached properties hold."""

    def __getstate__(self) -> dict[str, object]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields}
