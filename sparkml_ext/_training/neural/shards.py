"""The rows, dealt out so that each worker's piece of each round is a fair sample of them all."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from sparkml_ext._core.arrays import indices_by_value, offsets_of
from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.encoder import Block, Encoder, joined
from sparkml_ext._core.local_runner import brought_here
from sparkml_ext._core.runner import MB, Blocks, Shared
from sparkml_ext._training.neural.validation import ValidationSplit

MAX_PIECES = 50_000
_PIECE_BYTES = 64 * MB
_DEALT_AT_ONCE = 16 * MB
# A round with fewer operations than this is over before a Spark job could start.
_NOT_WORTH_A_JOB = 1e10
_SPLIT_STREAM = 2**31  # a seed component that no piece's generator has

# The block's `weights` are (rows, 1 + folds): a row's weight, then what each fold holds out of it.
Piece = tuple[int, Block]


@dataclass(frozen=True)
class Deal:
    """Piece `round * workers + worker` holds what that worker trains on in that round."""

    rows: int
    workers: int
    batch_size: int
    frequency: int

    @classmethod
    def of(
        cls,
        rows: int,
        row_bytes: float,
        workers: int,
        batch_size: int | None,
        frequency: int | None,
        visits_per_row: float = 1.0,
    ) -> "Deal":
        workers = min(workers, rows)
        shard = math.ceil(rows / workers)
        batch_size = batch_size or int(np.clip(shard * visits_per_row // 64, 16, 256))
        steps = math.ceil(shard / batch_size)
        return cls(
            rows,
            workers,
            batch_size,
            frequency or math.ceil(steps / math.ceil(shard * row_bytes / _PIECE_BYTES)),
        )

    @property
    def round_rows(self) -> int:
        return min(self.rows, self.workers * self.batch_size * self.frequency)

    @property
    def rounds(self) -> int:
        return math.ceil(self.rows / self.round_rows)

    def places(self, first: int, count: int) -> np.ndarray:
        """A permutation of the rows. Multiples of the golden ratio spread any run evenly."""
        stride = round(self.rows * 0.6180339887)
        while math.gcd(stride, self.rows) != 1:
            stride += 1
        return (first * stride % self.rows + np.arange(count) * stride) % self.rows

    def pieces(self, places: np.ndarray) -> np.ndarray:
        return places // self.round_rows * self.workers + places % self.workers


class Shards:
    def __init__(
        self,
        batches: Blocks[pa.RecordBatch],
        encoder: Encoder,
        deal: Deal,
        row_bytes: float,
        weights: int,
        unit_weight: float,
        split: ValidationSplit | None,
    ) -> None:
        runner, dataset, self.deal = batches.runner, encoder.dataset, deal
        blocks = batches.transform(partial(_encode, runner.share((encoder, split)), unit_weight))
        size = (dataset.rows + dataset.held_out_rows) * row_bytes
        small = (
            size <= min(runner.result_bytes, 128 * MB)
            and 6 * weights * deal.round_rows < _NOT_WORTH_A_JOB
        )
        if small and not runner.is_local:
            blocks = brought_here(blocks)
            runner = blocks.runner
        count = deal.rounds * deal.workers
        if count > MAX_PIECES and not runner.is_local:
            raise DataError(
                f"An epoch would take {deal.rounds:,} rounds of {deal.workers:,} tasks; the limit "
                f"is {MAX_PIECES:,} tasks. Raise averagingFrequency or batchSize."
            )
        self.runner = runner
        dealt = blocks.transform(partial(_deal, deal, offsets_of(list(dataset.partition_rows))))
        self._pieces = dealt.shuffle(count).transform(_gather).cache()
        self.held_out: Blocks[Block] | None = None  # its `weights` are (rows, folds)
        if split:
            selected = self._pieces.flat_map(partial(_select_held_out_rows, deal.workers))
            self.held_out = selected.shuffle(deal.workers).cache()
        elif dataset.held_out_rows:
            self.held_out = blocks.flat_map(lambda block: [block] * block.held_out).cache()

    def of_round(self, number: int) -> Blocks[Piece]:
        return self._pieces.only(
            range(number * self.deal.workers, (number + 1) * self.deal.workers)
        )


def select_training_rows(block: Block, fold: int | None) -> Block:
    """Return a piece's block with the weights that `fold` trains on. None holds nothing out."""
    held_out = 0 if fold is None else block.weights[:, 1 + fold]
    return block._replace(weights=block.weights[:, 0] - held_out)


def _select_held_out_rows(workers: int, piece: Piece) -> list[tuple[int, Block]]:
    index, block = piece
    selected = block.take(np.flatnonzero(block.weights[:, 1:].any(axis=1)))
    selected = selected._replace(weights=selected.weights[:, 1:])
    return [(index % workers, selected)] if len(selected.labels) else []


def _encode(
    shared: Shared[tuple[Encoder, ValidationSplit | None]],
    unit_weight: float,
    partition: int,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[Block]:
    encoder, split = shared.value

    def encode_batches() -> Iterator[tuple[Block, np.ndarray]]:
        if split is None:
            for block in encoder.blocks(batches):
                yield block, np.empty((len(block.labels), 0))
            return
        random = np.random.default_rng([split.seed % 2**64, partition, _SPLIT_STREAM])
        for examples in filter(None, map(encoder.dataset.examples, batches)):
            yield encoder.encode_examples(examples), split.compute_shares(examples, random)

    blocks = (
        block._replace(weights=block.weights[:, None] / unit_weight * np.insert(shares, 0, 1, 1))
        for block, shares in encode_batches()
    )
    return joined(blocks, _DEALT_AT_ONCE)


def _deal(
    deal: Deal, firsts: np.ndarray, partition: int, blocks: Iterator[Block]
) -> Iterator[tuple[int, tuple[np.ndarray, Block]]]:
    first = int(firsts[min(partition, len(firsts) - 1)])
    for block in (block for block in blocks if not block.held_out):
        places = deal.places(first, len(block.labels))
        first += len(places)
        for piece, rows in indices_by_value(deal.pieces(places)):
            yield piece, (places[rows], block.take(rows))


def _gather(piece: int, arrivals: Iterator[tuple[np.ndarray, Block]]) -> Iterator[Piece]:
    """Sorted, since they arrive in any order."""
    if parts := list(arrivals):
        places, blocks = zip(*parts, strict=True)
        yield piece, Block.join(blocks).take(np.argsort(np.concatenate(places)))
