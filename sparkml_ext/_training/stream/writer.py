"""The one writer of a stream's records, which makes each batch count exactly once."""

import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from sparkml_ext._training.stream.contract import Contract, StreamStateError, merge_contracts
from sparkml_ext._training.stream.learn import Progress
from sparkml_ext._training.stream.store import Record, Store

QUERY, DSTREAM = "Structured Streaming", "DStream"
OFFSETS = "offsets"  # the directory of Spark's own checkpoint


@dataclass(frozen=True)
class Writer:
    """It keeps nothing in memory, so a copy in another process works as well as the original."""

    store: Store
    source: str
    token: bytes

    @classmethod
    def begin(cls, store: Store, source: str, new_stream: bool, contract: Contract) -> "Writer":
        """Check that this stream continues the stored one, and become its writer."""
        writer = cls(store, source, uuid.uuid4().hex.encode())
        record = store.latest()
        contract = continue_contract(store, record, contract, new_stream)
        broken = record is not None and not writer._continues(record)
        if broken and not new_stream:
            raise StreamStateError(
                f"'{store.location}' holds a model, but not the offsets of the stream that it "
                "learned from, so its rows could be learned twice. To go on from this model with "
                "whatever the source now gives, pass newStream=True."
            )
        store.identity()
        store.write("writer", writer.token)
        if record is None:
            store.append(Record(0, json.dumps(contract), source, None, Progress()))
            return writer
        # A recovered DStream does not come here, so this one has no batches to replay.
        batch = None if broken or source == DSTREAM else record.batch
        resumed = (json.dumps(contract), source, batch)
        if resumed != (record.contract, record.source, record.batch):
            store.append(Record(record.number + 1, *resumed, record.progress))
        return writer

    def _continues(self, record: Record) -> bool:
        if record.batch is None:
            return True
        remembered = self.source == DSTREAM or self.store.exists(
            f"{OFFSETS}/offsets/{record.batch}"
        )
        return record.source == self.source and remembered

    def learn(
        self, batch: int, contract: Contract, advance: Callable[[Progress], Progress]
    ) -> bool:
        """Store what `advance` makes of the stored progress. Return False for a replayed batch."""
        store, record = self.store, self.store.latest()
        last = None if record is None else record.batch
        if last is not None and (batch == last or (batch < last and self.source == DSTREAM)):
            if self.source == DSTREAM and 1000 * time.time() < last:
                raise StreamStateError(
                    f"The clock is {last / 1000 - time.time():.0f} s earlier than the last batch "
                    f"in '{store.location}', so new batches cannot be told from replayed ones. "
                    "Correct the clock, or restart without the StreamingContext's checkpoint."
                )
            return False
        if record is None or (self.source == QUERY and batch != (0 if last is None else last + 1)):
            raise StreamStateError(
                f"Spark is at batch {batch}, but the model in '{store.location}' has learned "
                f"{'none' if last is None else f'up to batch {last}'}. Restore both from the same "
                f"moment, or delete the directory '{OFFSETS}' there and pass newStream=True."
            )
        contract = continue_contract(store, record, contract)
        progress = advance(record.progress)
        if store.read("writer") != self.token:
            raise StreamStateError(
                f"Another stream has begun to write to '{store.location}', so this one stops."
            )
        store.append(Record(record.number + 1, json.dumps(contract), self.source, batch, progress))
        return True


def continue_contract(
    store: Store, record: Record | None, contract: Contract, columns_may_change: bool = False
) -> Contract:
    """Return `contract`, checked against that of `record` if that has learned anything."""
    if record is None or record.progress.knowledge is None:
        return contract
    stored = json.loads(record.contract)
    return merge_contracts(stored, contract, store.location, columns_may_change)
