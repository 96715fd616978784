"""The metric that a mistyped name, or another library's name, most likely refers to."""

import difflib
import re
from collections.abc import Collection

# Names from MLlib's summaries, scikit-learn and XGBoost, normalized as in `_normalize_name`.
_SYNONYMS = {
    "rootmeansquarederror": "rmse",
    "meansquarederror": "mse",
    "meanabsoluteerror": "mae",
    "meanabsolutepercentageerror": "mape",
    "explainedvariance": "var",
    "rsquared": "r2",
    "auc": "areaUnderROC",
    "auroc": "areaUnderROC",
    "roc": "areaUnderROC",
    "rocauc": "areaUnderROC",
    "aucroc": "areaUnderROC",
    "aucpr": "areaUnderPR",
    "auprc": "areaUnderPR",
    "prauc": "areaUnderPR",
    "crossentropy": "logLoss",
    "mcc": "matthewsCorrelation",
    "ks": "kolmogorovSmirnov",
    "f1": "f1Measure",
    "precision": "precisionByLabel",
    "recall": "recallByLabel",
    "sensitivity": "recallByLabel",
}


def format_suggestion(name: str, metric_names: Collection[str]) -> str:
    """Return ' Did you mean rmse?', or '' if none of `metric_names` resembles `name`."""
    candidates = {
        synonym: metric for synonym, metric in _SYNONYMS.items() if metric in metric_names
    }
    candidates |= {_normalize_name(metric): metric for metric in metric_names}
    matches = difflib.get_close_matches(_normalize_name(name), candidates, 1)
    return f" Did you mean {candidates[matches[0]]}?" if matches else ""


def _normalize_name(name: str) -> str:
    return re.sub(r"^neg_|_score$|[\W_]", "", name.lower())
