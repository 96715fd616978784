"""Learning from a stream, and scoring one with what has been learned."""

import dataclasses
import datetime
import json
import os
import shutil
import tempfile
import weakref
from types import EllipsisType
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkml_ext._core.errors import counted
from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.features.faults import LABEL
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.linear.model import PROBABLE_LOSS
from sparkml_ext._core.predictor import Asked, Scoring
from sparkml_ext._display.progress import log
from sparkml_ext._ml import checks
from sparkml_ext._ml.gradient import GradientEstimator
from sparkml_ext._ml.outputs import build_class_outputs, build_regression_outputs
from sparkml_ext._ml.shared import ClassifierParams
from sparkml_ext._reports.classification import ClassificationReport
from sparkml_ext._reports.regression import RegressionReport
from sparkml_ext._reports.report import Options
from sparkml_ext._spark import columns, scoring, streams
from sparkml_ext._spark.fields import select
from sparkml_ext._spark.guard import Guarded
from sparkml_ext._spark.jobs import runner_for
from sparkml_ext._spark.records import frame_of
from sparkml_ext._spark.scoring import Output
from sparkml_ext._training.stream.contract import FEATURES, KINDS, LABEL_TYPE, get_feature_kinds
from sparkml_ext._training.stream.follower import Follower, unreadable
from sparkml_ext._training.stream.initial import build_initial_state
from sparkml_ext._training.stream.knowledge import thresholds_so_far
from sparkml_ext._training.stream.learn import Course, Progress
from sparkml_ext._training.stream.lease import Lease
from sparkml_ext._training.stream.store import Store
from sparkml_ext._training.stream.writer import DSTREAM, OFFSETS, QUERY, Writer, continue_contract

_FEATURE_TYPES = {
    "number": "double",
    "category": "string",
    "time": "timestamp",
    "vector": "array<double>",
}
_LABEL_TYPES = {
    "string": pa.string(),
    "boolean": pa.bool_(),
    "double": pa.float64(),
}


class Learner:
    """All that it has learned is in storage, so any copy of it, in any process, sees the same."""

    def __init__(
        self,
        estimator: GradientEstimator[Any],
        checkpointLocation: str | os.PathLike[str] | EllipsisType | None = ...,
        halfLife: float | None = None,
        recentBatches: int = 10,
    ) -> None:
        if not isinstance(estimator, GradientEstimator):
            raise TypeError(
                f"A stream needs an SGD or network estimator, not a {type(estimator).__name__}."
            )
        for name in ("validationIndicatorCol", "validationFraction"):
            if estimator._get_if_any(name):
                raise ValueError(f"A stream scores each batch before it learns it. Unset {name}.")
        if estimator._get_if_any("contributionsCol"):
            raise ValueError(
                "predictOn gives no contributions. Set contributionsCol on latestModel() instead."
            )
        self.estimator = estimator.copy()
        self._half_life = (
            None if halfLife is None else checks.number(above=0).apply("halfLife", halfLife)
        )
        self._window = checks.whole(1).apply("recentBatches", recentBatches)
        if checkpointLocation is ...:
            raise TypeError(
                "StreamingLearner needs a checkpointLocation: the directory that keeps the model "
                "over a restart. For a model that ends with this process, pass "
                "checkpointLocation=None."
            )
        if checkpointLocation is None:
            checkpointLocation = "file:" + (directory := tempfile.mkdtemp(prefix="sparkml_ext-"))
            weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        self.checkpointLocation = streams.anchored(os.fspath(checkpointLocation))
        self._store = Store(self.checkpointLocation)

    def trainOn(
        self,
        stream: Any,
        trigger: dict[str, Any] | None = None,
        *,
        queryName: str | None = None,
        schema: Any = None,
        newStream: bool = False,
    ) -> Any:
        """Learn from each batch of a streaming DataFrame, and return the started query.

        `trigger` holds the keywords of `DataStreamWriter.trigger`. A DStream of Rows, dicts,
        `LabeledPoint`s or `(label, vector)` pairs is learned once its context starts; `schema`
        gives the types of its rows. `newStream` lets a stored model go on when the offsets of the
        stream that it learned from are gone, or with feature columns added or dropped.
        """
        is_dstream = streams.is_dstream(stream)
        if not (is_dstream or getattr(stream, "isStreaming", False)):
            raise TypeError(
                "trainOn needs a streaming DataFrame or a DStream. For other data, use fit."
            )
        if (trigger or queryName) if is_dstream else schema:
            raise ValueError(
                "trigger and queryName are for DataFrames, and schema is for DStreams."
            )
        contract = self._identity() if is_dstream else self._read(stream)[2]
        lease = Lease(self._store)
        try:
            writer = Writer.begin(
                self._store, DSTREAM if is_dstream else QUERY, newStream, contract
            )
            if is_dstream:
                stream.foreachRDD(lambda time, rdd: self._learn_rdd(writer, schema, time, rdd))
                return lease.keep_while(streams.while_running(stream.context()))
            sink = stream.writeStream.foreachBatch(
                Guarded(lambda frame, batch: self._learn(writer, frame, batch))
            )
            location = streams.qualify_location(self.checkpointLocation)
            sink = sink.option("checkpointLocation", f"{location}/{OFFSETS}")
            sink = sink.trigger(**trigger) if trigger else sink
            query = (sink.queryName(queryName) if queryName else sink).start()
        except BaseException:
            lease.release()
            raise
        lease.keep_while(lambda: bool(query.isActive))
        return query

    def _read(self, frame: DataFrame) -> tuple[Problem, DataFrame, dict[str, Any]]:
        """The problem, the fields to read, and what a restart may not change."""
        # A stream matches the columns of initialModel by name, and may have outgrown them.
        estimator = self.estimator.copy()
        estimator.clear(estimator.getParam("initialModel"))
        problem, fields = estimator._problem(columns.Columns(frame))
        selected, label_type = select(frame, fields), "array"
        if not problem.array_label:
            data_type = selected.schema[LABEL].dataType
            label_type = "string" if columns.is_string(data_type) else data_type.simpleString()
        contract = self._identity() | {
            KINDS: list(problem.schema.kinds),
            "label": problem.label.lower(),
            LABEL_TYPE: label_type,
        }
        return problem, selected, contract

    def _learn(self, writer: Writer, frame: DataFrame, batch: int) -> None:
        problem, selected, contract = self._read(frame)
        course = Course(
            self.estimator._stream_method(), self._half_life, self._window, self._thresholds()
        )

        def advance(progress: Progress) -> Progress:
            with runner_for(frame, "StreamingLearner") as runner:
                advanced = course.advance(progress, runner.read(selected, reuse=True), problem)
            if outlier_count := advanced.outlier_count - progress.outlier_count:
                log.warning(
                    "StreamingLearner: left out %s with a feature or label far beyond all others.",
                    counted(outlier_count, "row"),
                )
            return advanced

        with streams.report_cause_first():
            is_new = writer.learn(batch, contract, advance)
        if not is_new and writer.source == QUERY:
            streams.consume_batch(frame)
        log.info("StreamingLearner: batch %d is stored.", batch)

    def _learn_rdd(self, writer: Writer, schema: Any, time: datetime.datetime, rdd: Any) -> None:
        if not Lease.is_held(self._store):  # a recovered context has not called trainOn
            from pyspark.streaming import StreamingContext

            Lease(self._store).keep_while(lambda: StreamingContext.getActive() is not None)
        if rdd.getNumPartitions() == 0:
            return
        rdd = rdd.map(lambda row: row).cache()  # a copy, so that the caller's cache stays as it is
        try:
            if (frame := frame_of(rdd, schema, self._feature_types())) is not None:
                self._learn(writer, frame, round(time.timestamp() * 1000))
        finally:
            rdd.unpersist()

    def _feature_types(self) -> dict[str, str]:
        """Of the batches so far."""
        kinds, names = get_feature_kinds(self._stored()[1]), self.estimator._feature_names()[0]
        return {name: _FEATURE_TYPES[kind] for name in names if (kind := kinds.get(name.lower()))}

    def _thresholds(self) -> list[float] | None:
        return self.estimator._get_if_any("thresholds")

    def _stored(self) -> tuple[Progress, dict[str, Any]]:
        """What has been learned and under which contract, if it was by an estimator like ours."""
        record = self._store.latest()
        contract = (record and json.loads(record.contract)) or {}
        if record and record.progress.knowledge:
            continue_contract(self._store, record, self._identity())
        return record.progress if record else Progress(), contract

    def _identity(self) -> dict[str, Any]:
        return {
            FEATURES: [name.lower() for name in self.estimator._feature_names()[0]],
            "classification": isinstance(self.estimator, ClassifierParams),
            **self.estimator._stream_method().identity(),
        }

    def latestModel(self) -> Any:
        """An ordinary model of all batches so far. Before the first, `initialModel` or None."""
        progress, initial = self._stored()[0], self.estimator._get_initial_model()
        state = progress.knowledge
        if state is None:
            return initial and self.estimator._model(
                initial.predictor, self.estimator._get("initialModel")._facts
            )
        facts = {
            "numInstances": progress.rows,
            "skippedRows": progress.skipped_rows,
            "outlierRows": state.outlier_count,
            "numBatches": state.batches,
            "numericFeaturesWithGaps": state.features.columns_with_missing,
            **({"initialInstances": initial.row_count} if initial else {}),
        }
        model = self.estimator._model(state.predictor, facts)
        # Added or dropped columns reach the model with the next batch.
        names = [column.name for column in state.predictor.schema.columns]
        if {name.lower() for name in names} != set(self._identity()[FEATURES]):
            model._set(featuresCols=names)
        thresholds = thresholds_so_far(self._thresholds(), state.predictor)
        return model._set(thresholds=thresholds) if thresholds else model

    def metrics(self, recent: bool = False) -> Any:
        """A report on each batch as scored before it was learned, or None before there is one.

        With `recent`, it covers only the last `recentBatches` batches, or up to twice as many.
        """
        progress = self._stored()[0]
        tally = progress.recent if recent else progress.total
        if tally is None or progress.knowledge is None:
            return None
        classes = progress.knowledge.predictor.classes
        skipped = 0 if recent else progress.skipped_rows
        if classes is None:
            return RegressionReport(tally, Options(), skipped)
        if classes.positive is not None and set(tally.declared) == set(classes.seen_values):
            tally = dataclasses.replace(tally, positive=classes.values[classes.positive])
        return ClassificationReport(tally, Options(), skipped)

    def predictOn(self, stream: Any, *, schema: Any = None) -> Any:
        """The stream with the outputs of the latest model, which are null until there is one.

        A DStream gives a DStream of Rows.
        """
        if streams.is_dstream(stream):
            return stream.transform(lambda rdd: self._score_rdd(schema, rdd))
        available, estimator = columns.Columns(stream), self.estimator
        features, found = estimator._features(available)
        outputs = [output for output in self._outputs(available) if output.name]
        scoring.check_names(available, outputs)
        score = Scoring(scoring.arrow_schema(outputs), Asked(self._thresholds()))
        initial = estimator._get_initial_model() if self._stored()[0].knowledge is None else None
        predictor = build_initial_state(initial, features).predictor if initial else None
        store = self._store
        follower = Follower(store.location, store.identity(), features, score, predictor)
        with runner_for(stream.sparkSession.range(0), "StreamingLearner") as runner:
            runner.announce("checking that executors can read the model")
            problems = runner.tasks(runner.slots).map(lambda _: follower.problem()).collect()
        if any(problems):
            raise ValueError(unreadable(self._store.location, max(problems)))
        return scoring.with_outputs(
            stream, columns.feature_fields(features, found), outputs, follower
        )

    def _score_rdd(self, schema: Any, rdd: Any) -> Any:
        frame = frame_of(rdd, schema, self._feature_types())
        if frame is None:
            return rdd
        if model := self.latestModel():
            return model.transform(frame).rdd
        names = [output.name for output in self._build_outputs("double", None)]
        return frame.withColumns({name: F.lit(None) for name in names if name}).rdd

    def _outputs(self, available: columns.Columns) -> list[Output]:
        """A stream's types are fixed when it starts, so that of the label must be known by then."""
        (progress, contract), estimator = self._stored(), self.estimator
        predictor: Any = progress.knowledge.predictor if progress.knowledge else None
        predictor = predictor or estimator._initial_predictor()
        label_type = _get_label_type(predictor) if predictor else contract.get(LABEL_TYPE)
        if label_type is None and estimator._get("labelCol") in available:
            label_type = self._read(available.frame)[2][LABEL_TYPE]
        if label_type is None and (
            isinstance(estimator, ClassifierParams) or estimator._several_outputs
        ):
            raise ValueError(
                "The type of the labels is not known yet. Call trainOn before predictOn."
            )
        return self._build_outputs(label_type or "double", predictor and predictor.classes)

    def _build_outputs(self, label_type: str, classes: Classes | None) -> list[Output]:
        estimator = self.estimator
        if not isinstance(estimator, ClassifierParams):
            return build_regression_outputs(estimator, label_type == "array")
        if label_type == "boolean":
            both = Classes((False, True), (0, 1))
            classes = (classes.append_classes(both) if classes else both).with_positive(
                estimator._get("positiveLabel")
            )
        elif classes and classes.are_indices and classes.positive in (None, 1):
            classes = None  # what evaluators assume anyway, and it holds if more classes come
        has_probabilities = estimator._get_if_any("loss") in (None, PROBABLE_LOSS)
        arrow_type = _LABEL_TYPES[label_type]
        return build_class_outputs(estimator, arrow_type, has_probabilities, classes, False)


def _get_label_type(predictor: Any) -> str:
    if predictor.classes is None:
        return "array" if getattr(predictor, "array_label", False) else "double"
    return {str: "string", bool: "boolean", float: "double"}[type(predictor.classes.values[0])]
