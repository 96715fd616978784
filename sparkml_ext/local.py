"""Scoring with a saved model in plain Python. It needs no JVM and no PySpark."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkml_ext._core import directories, storage
from sparkml_ext._core.features.labels import Label
from sparkml_ext._core.features.tables import compute_unseen_shares, encode
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.neural.model import Network
from sparkml_ext._core.predictor import (
    CONTRIBUTIONS,
    PREDICTION,
    PROBABILITY,
    QUANTILES,
    RAW,
    VARIANCE,
    Asked,
    Predictor,
)
from sparkml_ext._core.tree.forest import Forest

__all__ = ["LocalModel", "load"]

_FAMILIES: dict[str, type[Predictor]] = {
    "RandomForest": Forest,
    "SGD": Linear,
    "MultilayerPerceptron": Network,
}


class LocalModel:
    """A fitted model without Spark. Threads may share one.

    Each method takes one row (a dict, a list, a pandas Series or a 1-D array) and gives one
    result, or takes many (a pandas DataFrame, an Arrow table, a dict of columns, a list of rows,
    a 2-D array or a SciPy sparse matrix) and gives an array with a result for each.
    """

    def __init__(self, predictor: Predictor, asked: Asked) -> None:
        self._predictor, self._asked = predictor, asked
        self._labels = np.array(predictor.classes.values) if predictor.classes else None

    @property
    def classes(self) -> list[Label] | None:
        """A classifier's labels, in the order of its probabilities."""
        return None if self._labels is None else self._labels.tolist()

    @property
    def featuresCols(self) -> list[str]:
        """The columns that it was trained on, in the order of a list or an array."""
        return [column.name for column in self._predictor.schema.columns]

    @property
    def featureNames(self) -> list[str]:
        """One for each contribution."""
        return self._predictor.feature_names()

    def predict(self, data: Any) -> Any:
        """The predicted number or label."""
        return self._output(data, PREDICTION, self._asked)

    def predictProbability(self, data: Any) -> Any:
        """A probability for each of `classes`."""
        return self._output(data, PROBABILITY, self._asked)

    def predictRaw(self, data: Any) -> Any:
        """A raw score for each of `classes`."""
        if self._labels is None:
            raise ValueError("Only a classifier has raw predictions. Use predict.")
        return self._output(data, RAW, self._asked)

    def predictContributions(self, data: Any, label: Label | None = None) -> Any:
        """As `contributionsCol`: one value for each of `featureNames`, then the base value."""
        asked = self._asked if label is None else self._asked._replace(contributionsLabel=label)
        return self._output(data, CONTRIBUTIONS, asked)

    def predictQuantiles(self, data: Any, quantiles: Sequence[float] | None = None) -> Any:
        """Of a regression forest: these quantiles of the label, or those that it was saved with."""
        quantiles = self._asked.quantiles if quantiles is None else np.ravel(quantiles).tolist()
        if not quantiles or not all(0 < quantile < 1 for quantile in quantiles):
            raise ValueError(f"quantiles must be numbers between 0 and 1, but got {quantiles}.")
        return self._output(data, QUANTILES, self._asked._replace(quantiles=quantiles))

    def predictVariance(self, data: Any) -> Any:
        """Of a regression forest: as `varianceCol`."""
        return self._output(data, VARIANCE, self._asked)

    def unseenLevelShares(self, data: Any) -> dict[str, float]:
        """For each category column, the share of rows whose level the model does not know."""
        return compute_unseen_shares(self._predictor.schema, data)

    def _output(self, data: Any, key: str, asked: Asked) -> Any:
        features, one_row = encode(self._predictor.schema, data)
        rows = features.shape[0]
        some = features if rows else np.zeros((1, features.shape[1]))  # for the result's shape
        values = self._predictor.predict_all(some, key, asked)[:rows]
        if key == PREDICTION and self._labels is not None:
            values = self._labels[values]
        if not one_row:
            return values
        return values[0].item() if values.ndim == 1 else values[0]


def load(path: str | os.PathLike[str]) -> LocalModel:
    """The model that `model.save(path)` wrote: a local directory, or a URI for pyarrow.fs."""
    path = os.fspath(path)
    _, metadata = directories.find_metadata(
        lambda name: directories.read_metadata(f"{path}/{name}", path)
    )
    name = metadata.get("class", "").rpartition(".")[2]
    kinds = [kind for family, kind in _FAMILIES.items() if name.startswith(family)]
    if "sparkmlExt" not in metadata or not (kinds and name.endswith("Model")):
        raise TypeError(
            f"'{path}' holds a {metadata.get('class')}, not a fitted model of sparkml_ext. Name "
            "the model's own directory; in a saved pipeline it is under stages/."
        )
    ours = metadata["sparkmlExt"]
    storage.check_version(ours["format"], path)
    try:
        arrays = storage.assemble(ours["arrays"], directories.read_chunks(f"{path}/{ours['data']}"))
        params = metadata["defaultParamMap"] | metadata["paramMap"]
        return LocalModel(
            storage.from_arrays(kinds[0], arrays), Asked(*map(params.get, Asked._fields))
        )
    except (ValueError, TypeError, LookupError) as error:
        raise storage.DamagedModelError(path, error) from error
