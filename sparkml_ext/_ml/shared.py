"""The params of every estimator and model."""

from collections.abc import Mapping, Sequence

from sparkml_ext._core.features.labels import Label
from sparkml_ext._ml import checks
from sparkml_ext._ml.params import Setting, param
from sparkml_ext._ml.persistence import Saveable

_names = checks.list_of(checks.text)


class LabelledParams(Saveable):
    labelCol: Setting[str] = param("label", "The true values.", checks.text, scoring=True)
    weightCol: Setting[str | None] = param(None, "Each row's weight.", checks.text, scoring=True)
    handleInvalid: Setting[str] = param(
        "error",
        "Whether rows that cannot be used, such as those with a null label, raise an error or are "
        "skipped and counted.",
        checks.one_of("error", "skip"),
        scoring=True,
    )

    @property
    def _skips_invalid(self) -> bool:
        return bool(self._get("handleInvalid") == "skip")


class PredictorParams(LabelledParams):
    featuresCol: Setting[str] = param(
        "features", "A column of vectors, or of arrays of numbers.", checks.text, scoring=True
    )
    featuresCols: Setting[Sequence[str] | None] = param(
        None,
        "Instead of featuresCol: any mix of number, boolean, string, date, timestamp, vector and "
        "array columns. Strings are categories.",
        _names,
        scoring=True,
    )
    categoricalCols: Setting[Sequence[str] | None] = param(
        None,
        "Those of featuresCols whose numbers, or strings of digits, are category codes.",
        _names,
    )
    predictionCol: Setting[str] = param(
        "prediction", "The output column of predictions; '' for none.", checks.text, scoring=True
    )
    seed: Setting[int] = param(0, "The seed of all randomness.", checks.whole())

    def _feature_names(self) -> tuple[list[str], str]:
        """The feature columns, and the param that names them."""
        several = self._get("featuresCols")
        if several is None:
            return [self._get("featuresCol")], "featuresCol"
        if self.isSet("featuresCol"):
            raise ValueError("Set featuresCol or featuresCols, not both.")
        if not several:
            raise ValueError("featuresCols is empty. List at least one column.")
        return several, "featuresCols"


class ExplainedParams(PredictorParams):
    contributionsCol: Setting[str] = param(
        "",
        "An output column of exact SHAP values: one for each of featureNames, then the base value.",
        checks.text,
        scoring=True,
    )


class ClassifierParams(PredictorParams):
    rawPredictionCol: Setting[str] = param(
        "rawPrediction", "The output column of raw scores; '' for none.", checks.text, scoring=True
    )
    probabilityCol: Setting[str] = param(
        "probability",
        "The output column of probabilities, in the order of the model's classes; '' for none.",
        checks.text,
        scoring=True,
    )
    thresholds: Setting[Sequence[float] | None] = param(
        None,
        "One for each class: the class predicted has the largest probability / threshold.",
        checks.list_of(checks.number(0)),
        scoring=True,
    )
    classWeight: Setting[str | Mapping[Label, float] | None] = param(
        None,
        "A factor on the weight of each class's rows. 'balanced' gives all classes the same total.",
        checks.either(
            checks.one_of("balanced"), checks.mapping_of(checks.label, checks.number(above=0))
        ),
    )
    positiveLabel: Setting[Label | None] = param(
        None, "Which of two classes is the positive one; by default the later.", checks.label
    )


class ExplainedClassifierParams(ExplainedParams, ClassifierParams):
    contributionsLabel: Setting[Label | None] = param(
        None,
        "The class that contributionsCol is about; by default the positive one of two, or else "
        "the one predicted for the row.",
        checks.label,
        scoring=True,
    )
