"""What a model remembers of its training."""

from functools import cached_property
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from sparkml_ext._display import plots
from sparkml_ext._display.describing import OOB, histories, single_values
from sparkml_ext._reports.outcomes import RATES

# MLlib's summaries have a list, with a value for each of `labels`, under each of these + "ByLabel".
_LISTED = ("precision", "recall", "truePositiveRate", "falsePositiveRate")


class Summary:
    """Facts about a fit, such as `numInstances` and `skippedRows`, as attributes.

    Any metric of a report, such as `accuracy` or `rmse`, is an attribute too. The first use of
    one scores the training rows, so it needs the model that `fit` returned, not a loaded one.
    """

    def __init__(
        self, facts: dict[str, Any], model: Any = None, training: DataFrame | None = None
    ) -> None:
        vars(self).update(facts)
        self._facts, self._model, self._training = facts, model, training

    @property
    def predictions(self) -> DataFrame:
        """The training rows, scored."""
        scored: DataFrame = self._model.transform(self._training)
        return scored

    @cached_property
    def report(self) -> Any:
        """Every metric on the training rows."""
        return self._model.evaluate(self._training)

    def __getattr__(self, name: str) -> Any:
        if name == OOB:
            raise AttributeError("summary.oob needs a forest that was fitted with computeOob=True.")
        if name.startswith("_") or name in ("report", "predictions") or self._model is None:
            raise AttributeError(
                f"This summary has no {name}. That of a loaded or streamed model has only facts: "
                "use model.evaluate(df) for metrics."
            )
        if name.endswith("ByLabel") and name.removesuffix("ByLabel") in _LISTED:
            return self.report.byClass[name.removesuffix("ByLabel")].tolist()
        return getattr(self.report, "classes" if name == "labels" else name)

    def fMeasureByLabel(self, beta: float = 1.0) -> list[float]:
        """As in MLlib, one for each of `labels`."""
        return list(RATES["fMeasure"].compute(self.report._subject.outcomes, beta).tolist())

    def weightedFMeasure(self, beta: float = 1.0) -> float:
        return float(np.average(self.fMeasureByLabel(beta), weights=self.report.byClass.support))

    def plot(self) -> Any:
        """The objective, and any validation loss, by iteration, as a matplotlib figure."""
        curves = histories(self._facts)
        if not curves:
            raise ValueError("This model has no history of losses. Use summary.report.plot().")
        last = max(map(len, curves.values()))
        series = {k: (np.arange(last - len(v), last) + 1, np.array(v)) for k, v in curves.items()}
        return plots.figure([plots.lines("Loss", "iteration", "loss", series)])

    def toDict(self) -> dict[str, Any]:
        return {k: v.toDict() if k == OOB else v for k, v in self._facts.items()}

    def __repr__(self) -> str:
        facts = (f"{name}={value!r}" for name, value in single_values(self._facts).items())
        return f"Summary({', '.join(facts)})"
