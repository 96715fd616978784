"""Streams without a JVM, on the public estimators' params and defaults."""

from sparkml_ext._core import records
from sparkml_ext._training.stream.learn import Course, Progress
from tests import local
from tests.generated.fitting import ESTIMATORS


def create_estimator(family, table, **params):
    return ESTIMATORS[family][table.is_classification](**params)


def create_model(family, table, **params):
    """Return the model of a batch fit, as `fit` would."""
    estimator = create_estimator(family, table, **params)
    batch, problem = build_input(estimator, table)
    dataset, ((predictor, facts),) = estimator._train(
        local.partitioned(batch, 1), problem, [estimator]
    )
    return estimator._model(predictor, facts | {"numInstances": dataset.rows})


def build_input(estimator, table, names=None):
    batch, problem = local.training_input(
        table.features,
        table.labels,
        table.is_classification,
        table.weights,
        finite=True,
        class_weight=estimator._get_if_any("classWeight"),
    )
    return batch, local.rename_columns(problem, names) if names else problem


def learn_batches(estimator, tables, progress=None, half_life=None, names=None, partition_count=1):
    course, progress = Course(estimator._stream_method(), half_life, 5), progress or Progress()
    for table in tables:
        batch, problem = build_input(estimator, table, names)
        progress = course.advance(progress, local.partitioned(batch, partition_count), problem)
    return progress


def split_table(table, batch_size):
    starts = range(0, table.row_count, batch_size)
    return [table.take_rows(slice(start, start + batch_size)) for start in starts]


def store_and_load(progress):
    """Return the progress as a restarted stream reads it, and the size of its arrays."""
    arrays = {}
    packed = records.pack(progress, arrays)
    return records.unpack(packed, arrays), sum(array.nbytes for array in arrays.values())
