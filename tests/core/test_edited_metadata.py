"""An edited dtype or shape is an error at load, in models, stream records and reports."""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sparkml_ext import local
from sparkml_ext._core import directories, storage
from sparkml_ext._core.storage import DamagedModelError
from sparkml_ext._reports.report import Report
from sparkml_ext._training.stream.store import Store

TEST_DIRECTORY = Path(__file__).parents[1]
MODEL_NAMES = sorted(path.name for path in TEST_DIRECTORY.glob("stored/*Model"))
STREAM_NAMES = ["linear_classifier", "network_classifier", "network_regressor"]


def generate_edits(manifest, skipped_names=()):
    """Yield the manifest with one array's bytes given another dtype or shape."""
    for index, entry in enumerate(manifest):
        dtype, shape = np.dtype(entry["type"]), list(entry["shape"])
        if entry["name"] in ("facts", "oob") or 0 in shape:  # these have the same meaning anyway
            continue
        if entry["name"] in skipped_names:
            continue
        other_kind = "i" if dtype.kind != "i" else "u"
        changes = [{"type": f"<{other_kind}{dtype.itemsize}"}, {"shape": [10**14, *shape[1:]]}]
        if len(shape) == 1:
            changes.append({"shape": [*shape, 1]})
        elif entry["name"] in ("coefficients", "nodes", "starts"):
            changes.append({"shape": shape[::-1]})
        if dtype.itemsize > 1:
            changes.append({"type": dtype.newbyteorder().str})
        for change in changes:
            yield [*manifest[:index], entry | change, *manifest[index + 1 :]]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_edited_model_is_refused(name, version, tmp_path):
    path = shutil.copytree(TEST_DIRECTORY / "stored" / name, tmp_path / name)
    (metadata_file,) = (path / "metadata").iterdir()
    metadata = json.loads(metadata_file.read_text())
    manifest = metadata["sparkmlExt"]["arrays"]
    if version == 2:
        arrays = storage.assemble(manifest, directories.read_chunks(str(path / "data")))
        manifest = storage.manifest_of(arrays)
    for edited in generate_edits(manifest):
        metadata["sparkmlExt"]["arrays"] = edited
        metadata_file.write_text(json.dumps(metadata))
        with pytest.raises(DamagedModelError):
            local.load(path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", STREAM_NAMES)
def test_edited_stream_record_is_refused(name, version, tmp_path):
    path = shutil.copytree(TEST_DIRECTORY / "stored_streams_v1" / name, tmp_path / name)
    store = Store(str(path))
    if version == 2:
        record = store.latest()
        store.append(replace(record, number=record.number + 1))
    record_file = max((path / "model").iterdir())
    header_line, _, content = record_file.read_bytes().partition(b"\n")
    header = json.loads(header_line)
    # Version 1 wrote class_totals as integers or as floats, so either dtype is valid there.
    knowledge = header["record"]["fields"]["progress"]["fields"]["knowledge"]["fields"]
    totals = knowledge["class_totals"]
    skipped_names = [totals["array"]] if totals and version == 1 else []
    for edited in generate_edits(header["arrays"], skipped_names):
        body = json.dumps(header | {"arrays": edited}).encode() + b"\n" + content[:-4]
        # In version 1, a record with a wrong checksum cannot be told from an incomplete one.
        checksum = zlib.crc32(body).to_bytes(4, "little") if version == 1 else content[-4:]
        record_file.write_bytes(body + checksum)
        with pytest.raises(DamagedModelError, match=record_file.name):
            store.latest()


def test_edited_report_is_refused():
    stored = json.loads((TEST_DIRECTORY / "stored_streams_v1/multilabel_report.json").read_text())
    stored["arrays"]["array_0"][0] = "<i8"
    with pytest.raises(ValueError, match="has dtype int64; expected float64"):
        Report.fromJson(json.dumps(stored))
