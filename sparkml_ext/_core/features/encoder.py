"""From Arrow batches to the blocks on which gradient methods train."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkml_ext._core.arrays import gathered
from sparkml_ext._core.features.dataset import Dataset, Examples
from sparkml_ext._core.features.matrix import Matrix, stacked
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.scaling import Scaling


class Block(NamedTuple):
    features: Matrix  # scaled, in the encoder's dtype
    labels: np.ndarray  # a class's rank, or scaled values
    weights: np.ndarray
    held_out: bool = False  # whether these are validation rows

    @property
    def nbytes(self) -> int:
        stored = self.features.size * (4 if isinstance(self.features, np.ndarray) else 8)
        return int(stored + self.labels.nbytes + self.weights.nbytes)

    def take(self, rows: np.ndarray | slice) -> "Block":
        return Block(self.features[rows], self.labels[rows], self.weights[rows], self.held_out)

    @classmethod
    def join(cls, parts: Sequence["Block"]) -> "Block":
        features, labels, weights, held_out = zip(*parts, strict=True)
        return cls(
            stacked(list(features)), np.concatenate(labels), np.concatenate(weights), held_out[0]
        )


@dataclass(frozen=True)
class Encoder:
    dataset: Dataset
    one_hot: OneHot
    scaling: Scaling
    label_shift: np.ndarray | float = 0.0
    label_scale: np.ndarray | float = 1.0
    dtype: type = np.float32  # of the features

    def blocks(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
        for batch in batches:
            for held_out in (False, True)[: 1 + self.dataset.problem.validated]:
                if examples := self.dataset.examples(batch, held_out):
                    yield self.encode_examples(examples, held_out)

    def encode_examples(self, examples: Examples, held_out: bool = False) -> Block:
        features, labels, weights = examples
        return Block(
            self.scaling.apply(self.one_hot.apply(features), self.dtype),
            (labels - self.label_shift) / self.label_scale,
            np.ones(len(labels)) if weights is None else weights,
            held_out,
        )


def joined(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    """Blocks of about this many bytes. Training and validation rows stay apart."""
    return map(Block.join, gathered(blocks, size, lambda block: block.held_out))
