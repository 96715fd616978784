"""Scoring with whatever a stream has learned last."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.column_mapping import align_batch, check_matched_columns
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.predictor import Asked, Predictor, Scoring
from sparkml_ext._training.stream.knowledge import thresholds_so_far
from sparkml_ext._training.stream.store import Record, Store

# By a follower's key: the record that this process decoded last. A store's identity would not do,
# since a copy of its directory has the same.
_decoded: dict[str, Record | None] = {}
_MAX_CACHED_RECORDS = 8


@dataclass(frozen=True)
class Follower:
    """Runs on executors. It looks for a newer record for each batch of rows."""

    location: str
    identity: bytes
    schema: FeatureSchema  # of the feature columns that it is given
    scoring: Scoring
    initial: Predictor | None = None  # which scores until a batch has been learned
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def problem(self) -> str:
        """Why this process cannot read the records; empty if it can."""
        try:
            found = Store(self.location).read("identity")
        except (OSError, ValueError) as error:
            return str(error)
        return "" if found == self.identity else "they do not see the directory that the driver saw"

    def predictor(self) -> Predictor | None:
        if problem := self.problem():
            raise DataError(unreadable(self.location, problem))
        known = _decoded.pop(self.key, None)
        record = Store(self.location).latest(known)
        _decoded[self.key] = record or known
        if len(_decoded) > _MAX_CACHED_RECORDS:
            del _decoded[next(iter(_decoded))]
        if known and not record:
            raise DataError(unreadable(self.location, "its records are gone"))
        knowledge = record and record.progress.knowledge
        return knowledge.predictor if knowledge else self.initial

    def __call__(self, batch: pa.RecordBatch) -> Iterable[pa.RecordBatch]:
        predictor = self.predictor()
        if predictor is None:
            return [self.scoring.blank(batch.num_rows)]
        check_matched_columns(predictor.schema, self.schema)
        batch = align_batch(batch, self.schema, predictor.schema)
        asked = Asked(thresholds_so_far(self.scoring.asked.thresholds, predictor))
        predictor.check((), asked)
        return Scoring(self.scoring.fields, asked)(predictor, batch)


def unreadable(location: str, problem: str) -> str:
    return (
        f"Executors cannot read the model in '{location}': {problem}. Use a checkpointLocation "
        "that every machine can open with pyarrow.fs, such as a shared mount, hdfs:// or s3://."
    )
