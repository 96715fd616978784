"""The table of stored keys is complete, and it alone decides what a file contains."""

import dataclasses
import inspect
import json
from pathlib import Path

import numpy as np
import pytest

from sparkml_ext._core import formats, records
from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._reports.report import Report
from tests.core.test_streams import course, streamed

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "stored_streams_v1"
EXPECTED_METRICS = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())["metrics"]


@pytest.mark.parametrize("name", formats.RECORD_FORMATS)
def test_every_field_of_a_stored_class_has_a_key(name):
    class_path, fields = formats.RECORD_FORMATS[name]
    record_class = records.import_class(class_path)
    assert records.get_class_path(record_class) == class_path
    attributes = sorted(field.attribute for field in fields.values())
    assert attributes == sorted(inspect.signature(record_class).parameters)


def test_class_without_a_format_cannot_be_stored():
    with pytest.raises(KeyError, match="Unlisted"):
        records.pack(dataclasses.make_dataclass("Unlisted", ["value"])(1), {})


def test_renamed_class_and_field_keep_their_stored_keys(monkeypatch):
    expected = records.pack(Classes(("a", "b"), (0, 1), 1), {})
    renamed_class = dataclasses.make_dataclass("LabelEncoder", ["labels", "seen", "positive"])
    class_path = records.get_class_path(renamed_class)
    fields = formats.RECORD_FORMATS["Classes"].fields
    fields = {key: fields[key] for key in ("seen", "positive")}
    entry = formats.RecordFormat(class_path, {"values": formats.Field("labels"), **fields})
    monkeypatch.setitem(formats.RECORD_FORMATS, "Classes", entry)
    monkeypatch.setitem(records._RECORD_NAMES, class_path, "Classes")
    record = renamed_class(("a", "b"), (0, 1), 1)
    packed = records.pack(record, {})
    assert packed["record"] == expected["record"]
    assert packed["fields"].items() <= expected["fields"].items()
    assert records.build_record(renamed_class, expected["fields"]) == record


def test_absent_key_takes_the_default():
    column = records.build_record(FeatureColumn, {"name": "x", "kind": "number"})
    assert column == FeatureColumn("x", "number")


def test_version_1_column_metadata_opens():
    text = '{"values": ["no", "yes"], "seen": [0, 1], "positive": 1}'
    assert Classes.from_json(json.loads(text)) == Classes(("no", "yes"), (0, 1), 1)


@pytest.mark.parametrize("name", EXPECTED_METRICS)
def test_version_1_report_opens_merges_and_is_written_as_version_2(name):
    report = Report.fromJson((FIXTURE_DIRECTORY / f"{name}_report.json").read_text())
    text = report.toJson()
    assert json.loads(text)["format"] == 2
    for opened in (report, Report.fromJson(text)):
        metrics = {key: opened[key] for key in EXPECTED_METRICS[name]}
        assert metrics == pytest.approx(EXPECTED_METRICS[name], nan_ok=True)
    assert report.merge(report).numInstances == 2 * report.numInstances


def test_first_record_of_an_unweighted_classifier_stream_round_trips():
    values, arrays = np.arange(10.0), {}
    progress = streamed(course("logistic"), [values], values > 6, 10, classify=True)
    restored = records.unpack(records.pack(progress, arrays), arrays)
    assert sorted(restored.knowledge.class_totals) == [3, 7]
