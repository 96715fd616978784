"""Training without a JVM: numpy columns become the Arrow batches that Spark would send."""

import dataclasses
from functools import partial

import numpy as np
import pyarrow as pa

from sparkml_ext._core.features.columns import FeatureColumn, key_of, vector_arrays
from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.linear.recipe import LinearSettings
from sparkml_ext._core.local_runner import LocalRunner
from sparkml_ext._core.neural.recipe import NetworkSettings
from sparkml_ext._core.predictor import DEFAULTS, PREDICTION, PROBABILITY
from sparkml_ext._core.tree.recipe import ForestSettings
from sparkml_ext._core.tree.sample import ValueSample
from sparkml_ext._training.forest.fit import fit_forests
from sparkml_ext._training.linear.fit import fit_linear
from sparkml_ext._training.neural.fit import fit_network
from sparkml_ext._training.neural.preparation import prepare_input
from sparkml_ext._training.reading import survey, survey_statistics


def as_fields(features):
    """`features` is a matrix, or a list of matrices and columns of numbers or strings."""
    columns, fields = [], {}
    for position, values in enumerate(features if isinstance(features, list) else [features]):
        key = key_of(position)
        if values.ndim == 2:
            columns.append(FeatureColumn(key, "vector", None))
            fields |= vector_arrays(key, values)
        elif values.dtype.kind in "OU":
            columns.append(FeatureColumn(key, "category", data_type="string"))
            fields[key] = pa.array(values, pa.string())
        else:
            columns.append(FeatureColumn(key, "number"))
            fields[key] = pa.array(values.astype(float))
    return FeatureSchema(tuple(columns)), fields


def as_batch(fields):
    return pa.RecordBatch.from_pydict(fields)


def partitioned(batch, partitions, slots=2):
    """`partitions` is their number, or a list of their sizes."""
    if isinstance(partitions, int):
        partitions = map(len, np.array_split(np.arange(batch.num_rows), partitions))
    parts, start = [], 0
    for size in partitions:
        parts.append([batch.slice(start, size)] if size else [])
        start += size
    return LocalRunner(slots=slots).blocks(parts)


def training_input(features, labels, classify, weights=None, held_out=None, **problem):
    schema, fields = as_fields(features)
    labels = np.asarray(labels)
    if labels.ndim == 2:
        fields |= vector_arrays("label", labels)
        problem["array_label"] = True
    else:
        fields["label"] = pa.array(labels.astype(float) if labels.dtype.kind in "iu" else labels)
    if weights is not None:
        fields["weight"] = pa.array(np.asarray(weights, float))
    if held_out is not None:
        fields["held_out"], problem["held_out"] = pa.array(held_out), "v"
    weight = None if weights is None else "w"
    return as_batch(fields), Problem(schema, "y", classify, weight, **problem)


def forest(*inputs, **settings):
    return forest_and_facts(*inputs, **settings)[0]


def forest_and_facts(
    features, labels, classify=True, weights=None, partitions=1, problem=None, **settings
):
    batch, problem = training_input(features, labels, classify, weights, **(problem or {}))
    settings = ForestSettings(**({"trees": 10} | settings))
    data = survey(
        partitioned(batch, partitions), problem, partial(ValueSample, settings.max_bins, classify)
    )
    return fit_forests(data, [settings])[0]


def linear(
    features,
    labels,
    weights=None,
    partitions=1,
    held_out=None,
    initial=None,
    problem=None,
    **settings,
):
    """The model and the facts of its fit."""
    settings = LinearSettings(**settings)
    classify = settings.loss in ("logistic", "hinge")
    batch, problem = training_input(
        features, labels, classify, weights, held_out, finite=True, **(problem or {})
    )
    problem = dataclasses.replace(problem, initial_schema=getattr(initial, "schema", None))
    return fit_linear(
        survey_statistics(partitioned(batch, partitions), problem, True, None), settings, initial
    )


def network(
    features,
    labels,
    classify=True,
    weights=None,
    partitions=1,
    held_out=None,
    initial=None,
    **settings,
):
    """The model and the facts of its fit."""
    settings.setdefault("activations", ("relu",) * len(settings.get("hidden", [64, 64])))
    batch, problem = training_input(features, labels, classify, weights, held_out, finite=True)
    problem = dataclasses.replace(problem, initial_schema=getattr(initial, "schema", None))
    return fit_network(
        prepare_input(partitioned(batch, partitions), problem),
        NetworkSettings(**settings),
        initial,
    )


def matrix_of(predictor, features):
    return predictor.schema.encode(as_batch(as_fields(features)[1]))


def output(predictor, features, key=None, asked=DEFAULTS):
    key = key or (PREDICTION if predictor.classes is None else PROBABILITY)
    return predictor.predict(matrix_of(predictor, features), [key], asked)[key]


def predictions(predictor, features):
    chosen = output(predictor, features, PREDICTION)
    return chosen if predictor.classes is None else np.array(predictor.classes.values)[chosen]


def messy(rows, seed=0):
    """Numbers with gaps, few and many levels, and a signal that depends on all of them."""
    random = np.random.default_rng(seed)
    numbers = random.normal(size=(rows, 4)).round(1)
    few, many = random.integers(0, 5, rows), random.integers(0, 300, rows)
    signal = numbers[:, 0] + numbers[:, 1] * numbers[:, 2] + (few % 2) + np.sin(many)
    numbers[random.random((rows, 4)) < 0.1] = np.nan
    names = [
        np.char.add(prefix, c.astype(str)).astype(object) for prefix, c in [("f", few), ("m", many)]
    ]
    names[0][random.random(rows) < 0.05] = None
    return [numbers, *names], signal + random.normal(size=rows) * 0.3


def take(features, index):
    return [values[index] for values in features]


def rename_columns(problem, names):
    pairs = zip(problem.schema.columns, names, strict=True)
    columns = tuple(dataclasses.replace(column, name=name) for column, name in pairs)
    return dataclasses.replace(problem, schema=FeatureSchema(columns))
