"""MLlib's gradient descent on a DataFrame of labels and vectors."""

import dataclasses
from typing import Any

import numpy as np

from sparkml_ext._core.errors import NoRowsError
from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.features.faults import LABEL
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.optim.classic import Gradient, Updater
from sparkml_ext._display.progress import progress
from sparkml_ext._ml.checks import number, whole
from sparkml_ext._spark import columns, points
from sparkml_ext._spark.fields import Fields, select
from sparkml_ext._spark.jobs import runner_for
from sparkml_ext._training.linear.classic import Schedule, check_width, descend, examples_of
from sparkml_ext._training.linear.objective import here_if_few
from sparkml_ext._training.reading import survey


def runMiniBatchSGD(
    data: Any,
    gradient: Gradient,
    updater: Updater,
    stepSize: float = 1.0,
    numIterations: int = 100,
    regParam: float = 0.0,
    miniBatchFraction: float = 1.0,
    initialWeights: Any = None,
    convergenceTol: float = 0.001,
    *,
    seed: int = 42,
    aggregationDepth: int | None = None,
) -> tuple[np.ndarray, list[float]]:
    """Mini-batch gradient descent, step for step as in MLlib's `GradientDescent`.

    `data` is a DataFrame of `label` and `features`, or an RDD of `LabeledPoint` or of
    `(label, vector)`. Each iteration sums `gradient` over a sample of `miniBatchFraction` of the
    rows, and lets `updater` take a step. It ends early when a step is shorter than
    `convergenceTol * max(norm(weights), 1)`. `initialWeights` defaults to zeros.

    Returns the weights, and for each step the sample's mean loss plus the penalty before it.
    """
    if not (isinstance(gradient, Gradient) and isinstance(updater, Updater)):
        raise TypeError("gradient and updater must be instances of Gradient and Updater.")
    schedule = schedule_of(
        stepSize, numIterations, regParam, miniBatchFraction, convergenceTol, seed, aggregationDepth
    )
    weights = None if initialWeights is None else weights_of(initialWeights)
    frame, name = points.as_frame(data), "runMiniBatchSGD"
    problem, fields = labelled_points(columns.Columns(frame))
    with progress(name) as listener, runner_for(frame, name, listener) as runner:
        try:
            found = survey(runner.read(select(frame, fields), reuse=True), problem)
        except NoRowsError:
            if weights is None:
                raise
            return weights, []
        dataset = found.dataset
        schedule.warn(dataset.rows)
        weights = np.zeros(dataset.schema.width) if weights is None else weights
        examples = examples_of(found.nearby or found.batches, dataset)
        # A user's own gradient may have any number of weights, and need not be safe on threads.
        if type(gradient).__module__ == Gradient.__module__:
            check_width(weights, dataset.schema.width)
            examples = here_if_few(examples, found.nbytes) or examples
        return descend(examples, gradient, updater, schedule, weights)


def schedule_of(
    stepSize: float,
    numIterations: int,
    regParam: float,
    miniBatchFraction: float,
    convergenceTol: float,
    seed: int = 42,
    aggregationDepth: int | None = None,
) -> Schedule:
    return Schedule(
        number(above=0).apply("stepSize", stepSize),
        whole(0).apply("numIterations", numIterations),
        number(0).apply("regParam", regParam),
        number(0, 1, above=0).apply("miniBatchFraction", miniBatchFraction),
        number(0, 1).apply("convergenceTol", convergenceTol),
        whole().apply("seed", seed),
        None if aggregationDepth is None else whole(1).apply("aggregationDepth", aggregationDepth),
    )


def weights_of(vector: Any) -> np.ndarray:
    weights = np.array(vector.toArray() if hasattr(vector, "toArray") else vector, np.float64)
    if weights.ndim != 1 or not np.isfinite(weights).all():
        raise ValueError("initialWeights must be a vector of finite numbers.")
    return weights


def labelled_points(available: columns.Columns) -> tuple[Problem, Fields]:
    """As in MLlib's RDD API: the label is a number, and so is every feature."""
    features, label = (available.find(name, "The column") for name in ("features", "label"))
    if columns.kind_of(features.type) != "vector":
        raise features.refuse("vectors or arrays of numbers")
    schema = FeatureSchema((plain_vector(features),))
    fields = columns.feature_fields(schema, [features]) | {LABEL: columns.as_double(label)}
    return Problem(schema, label.name, classification=False, finite=True, complete=True), fields


def plain_vector(found: columns.Found) -> FeatureColumn:
    return dataclasses.replace(columns.describe_feature(found, categorical=False), nominal_slots=())
