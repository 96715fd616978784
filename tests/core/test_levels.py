"""Which levels and classes training keeps, and which of them a value matches at scoring."""

import dataclasses
import datetime
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.compatibility import check_same_labels
from sparkml_ext._core.features.levels import MAX_UNPOOLED_SINGLETONS
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.features.tables import compute_unseen_shares, encode
from sparkml_ext._training.reading import survey
from tests.local import as_batch, partitioned, training_input


def build_dataset(features, labels, weights=None, classify=False, partitions=3, **problem):
    batch, problem = training_input(features, labels, classify, weights, **problem)
    return survey(partitioned(batch, partitions), problem).dataset


def get_levels(features, labels, weights=None, **options):
    return build_dataset(features, labels, weights, **options).schema.columns[0].levels


def format_levels(codes):
    return np.char.add("level ", np.asarray(codes).astype(str)).astype(object)


@pytest.mark.parametrize("common_count", [3, 200, 243, 244, 300])
@pytest.mark.parametrize("extra", [0, 1])
def test_singletons_do_not_depend_on_the_level_count(common_count, extra):
    singleton_count = MAX_UNPOOLED_SINGLETONS + extra
    codes = np.append(np.arange(common_count).repeat(2), -1 - np.arange(singleton_count))
    levels = get_levels([format_levels(codes)], np.sin(codes))
    assert set(levels) == set(format_levels(codes[codes >= 0] if extra else codes))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("distinct_values", [1, 3, 40, 10**9])
def test_weights_and_repeated_rows_give_the_same_levels(seed, distinct_values):
    random = np.random.default_rng(seed)
    names, weights = format_levels(random.integers(0, 600, 700)), random.integers(0, 4, 700)
    numbers, labels = random.integers(0, distinct_values, 700), random.integers(0, 2, 700)
    rows = random.permutation(np.arange(700).repeat(weights))
    expected = get_levels([names[rows], numbers[rows]], labels[rows], classify=True, partitions=7)
    assert get_levels([names, numbers], labels, weights, classify=True) == expected
    table = pd.DataFrame({"level": names, "number": numbers, "label": labels})[weights > 0]
    counts = table.drop_duplicates().level.value_counts()
    assert set(counts.index[counts > 1]) <= set(expected) < set(counts.index)


@pytest.mark.parametrize("row_count", [50, 255, 256, 3000])
@pytest.mark.parametrize("positive_weight", [0.5, 1, 10])
def test_identifiers_have_no_levels(row_count, positive_weight):
    numbers = np.random.default_rng(0).normal(size=row_count)
    weights = np.where(numbers > 0, positive_weight, 1)
    features = [format_levels(np.arange(row_count)), numbers]
    assert get_levels(features, numbers > 0, weights, classify=True) == ()


def test_levels_of_an_initial_model_are_not_singletons():
    names = format_levels(np.arange(100))
    known_levels = tuple(sorted(names[:50]))
    initial_schema = FeatureSchema((FeatureColumn("f0", "category", levels=known_levels),))
    assert get_levels([names], np.arange(100), initial_schema=initial_schema) == known_levels


def test_aggregated_rows_keep_their_levels():
    random, codes = np.random.default_rng(0), np.arange(400)
    names, rates, counts = format_levels(codes), random.random(400), np.full(400, 100)
    assert len(get_levels([names], rates, counts)) == 400
    assert len(get_levels([names, codes % 3], rates, counts)) == 400
    # A continuous attribute of the level, and 20 levels that have only one of the two classes.
    rows, labels = np.append(codes, codes[20:]), np.arange(780) < 400
    assert len(get_levels([names[rows], rates[rows]], labels, counts[rows], classify=True)) == 400


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_nominal_slots_without_codes_are_numbers(container):
    slots = [[0, 1, 2], [0.2, 0, 1], [100, 200, 300], [-5, -9, 0], [-1, 3, np.nan], [0, 1, 7]]
    batch, problem = training_input(container(np.transpose(slots)), np.arange(3), False)
    column = FeatureColumn(
        "features",
        "vector",
        6,
        nominal_slots=tuple(enumerate([3, 3, 3, 3, 3, 0])),
        indexer_labels=((0, ("a", "b", "c")), (1, ("0.2", "0.0", "1.0"))),
    )
    problem = dataclasses.replace(problem, schema=FeatureSchema((column,)))
    (resolved,) = survey(partitioned(batch, 3), problem).dataset.schema.columns
    assert resolved.nominal_slots == ((0, 3), (4, 3), (5, 8))
    assert resolved.indexer_labels == column.indexer_labels[:1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["no", "no "], "'no' and 'no '"), (["é", "e\u0301"], r"'e\\u0301' and '\\xe9'")],
)
def test_classes_that_print_alike_are_refused(labels, message):
    with pytest.raises(ValueError, match=f"labelCol 'y' has the classes {message}"):
        build_dataset([np.arange(4)], labels * 2, classify=True)


def test_class_weight_for_an_absent_class():
    def get_class_weights(class_weight, **problem):
        inputs = [np.arange(4)], [1, 2, 1, 2]
        dataset = build_dataset(*inputs, classify=True, class_weight=class_weight, **problem)
        return dataset.class_weights.tolist()

    with pytest.raises(ValueError, match=r"classWeight names 0, but the classes are 1\.0, 2\.0"):
        get_class_weights({0: 1, 1: 3})
    # A fold of a cross-validation may lack a class.
    assert get_class_weights({0: 5, 1: 1, 2: 3}) == [1, 3]
    assert get_class_weights({0: 5}, indexed_classes=3, label_indexer_labels=tuple("abc")) == [1, 1]


def test_an_indexer_may_append_labels():
    check_same_labels("c", ["a", "b", "__unknown"], ["a", "b", "c", "__unknown"])
    check_same_labels("c", ["a", "b"], ["a"])
    with pytest.raises(ValueError, match="code 1 was 'b', but is now '__unknown'"):
        check_same_labels("c", ["a", "b", "__unknown"], ["a", "__unknown"])


def test_an_unseen_level_matches_its_only_equivalent():
    column = FeatureColumn("f0", "category", levels=("AB", "ab", "café", "straße", "07"))
    values = ["ab", "Ab", " CAFE\u0301\xa0", "STRASSE", "7", "07 ", None, "other"]
    for data_type, expected in (
        ("string", [1, np.nan, 2, 3, np.nan, 4, np.nan, np.nan]),
        (None, [1] + [np.nan] * 7),  # a version 1 model
    ):
        schema = FeatureSchema((dataclasses.replace(column, data_type=data_type),))
        for matrix in (
            schema.encode(as_batch({"f0": pa.array(values)})),
            encode(schema, {"f0": values})[0],
            encode(schema, [{"f0": value} for value in values])[0],
        ):
            np.testing.assert_array_equal(matrix[:, 0], expected)
        unseen_share = (np.isnan(expected).sum() - 1) / len(values)
        assert compute_unseen_shares(schema, pd.DataFrame({"f0": values})) == {"f0": unseen_share}


@pytest.mark.parametrize(
    ("data_type", "levels", "values", "expected"),
    [
        ("int", ("3", "-4"), ["3.0", "03", "-4e0", "5", "x", "nan"], [0, 0, 1, *[np.nan] * 3]),
        ("boolean", ("false", "true"), ["1", "0.0", "True", "2"], [1, 0, 1, np.nan]),
        ("float", ("0.10000000149011612", "16777216"), ["0.1", "16777217"], [0, 1]),
        ("double", ("1.0E19",), ["10000000000000000000"], [0]),
    ],
)
def test_numeric_codes_match_in_any_spelling(data_type, levels, values, expected):
    schema = FeatureSchema((FeatureColumn("f0", "category", levels=levels, data_type=data_type),))
    for matrix in (schema.encode(as_batch({"f0": values})), encode(schema, {"f0": values})[0]):
        np.testing.assert_array_equal(matrix[:, 0], expected)


def test_invalid_utf8_is_an_unseen_level_at_scoring():
    schema = FeatureSchema((FeatureColumn("c", "category", levels=("a",), data_type="string"),))
    values = pa.array([b"caf\xe9", b"A"]).view(pa.string())
    np.testing.assert_array_equal(schema.encode(as_batch({"f0": values}))[:, 0], [np.nan, 0])


@pytest.mark.parametrize(
    ("levels", "value", "expected"),
    [
        (("1", "2", "other"), 2.0, 1),
        (("False", "True"), True, 1),
        (("01234", "12345"), 12345, "'01234', but now has type int"),
        (("1.0", "2.0"), 2.0, "'1.0', but now has type float"),
        (("0", "1"), True, "'0', but now has type bool"),
        (("N", "Y"), 1, "'N', but now has type int"),
    ],
)
def test_string_codes_scored_as_other_types(levels, value, expected):
    column = FeatureColumn(
        "c", "category", 1, levels, declared_categorical=True, data_type="string"
    )
    if isinstance(expected, str):
        with pytest.raises(TypeError, match=expected):
            encode(FeatureSchema((column,)), {"c": value})
    else:
        assert encode(FeatureSchema((column,)), {"c": value})[0] == expected


@pytest.mark.parametrize(
    ("zone_id", "zone"),
    [
        ("America/Los_Angeles", zoneinfo.ZoneInfo("America/Los_Angeles")),
        ("Australia/Lord_Howe", zoneinfo.ZoneInfo("Australia/Lord_Howe")),
        ("GMT+5:30", datetime.timezone(datetime.timedelta(hours=5.5))),
        ("-08", datetime.timezone(datetime.timedelta(hours=-8))),
        ("Z", datetime.UTC),
    ],
)
def test_naive_pandas_times_are_in_the_training_time_zone(zone_id, zone):
    schema = FeatureSchema((FeatureColumn("t", "time", data_type="timestamp", time_zone=zone_id),))
    times = pd.date_range("2024-01-01", "2025-01-01", freq="29min")
    expected = [time.replace(tzinfo=zone).timestamp() for time in times.to_pydatetime()]
    matrix = encode(schema, pd.DataFrame({"t": times.append(pd.DatetimeIndex([None]))}))[0]
    np.testing.assert_array_equal(matrix[:, 0], [*expected, np.nan])
    assert encode(schema, {"t": times[9000]})[0] == expected[9000]
