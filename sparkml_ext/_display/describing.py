"""The sections of `describe()`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparkml_ext._core.features.columns import FeatureColumn
from sparkml_ext._core.features.labels import Classes
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.predictor import Predictor
from sparkml_ext._core.tree.forest import Forest
from sparkml_ext._display.document import Curves, Table, name_of

OOB = "oob"
_SHOWN = 20
_HISTORIES = {"objectiveHistory": "training", "validationHistory": "validation"}
_HEADLINES = ("accuracy", "f1", "areaUnderROC", "logLoss", "rmse", "mae", "r2")


def sections(
    predictor: Predictor, params: Mapping[str, Any], facts: Mapping[str, Any]
) -> list[Table | Curves]:
    columns = [(c.name, c.kind, _size(c)) for c in predictor.schema.columns]
    curves = {name: values for name, values in histories(facts).items() if len(values) > 1}
    report = facts.get(OOB, {})
    return [
        _first_of("Classes", _classes(predictor.classes)),
        _first_of("Feature columns", columns),
        Table("Params set", (), [(name, str(value)) for name, value in params.items()]),
        Table("Training", (), list(single_values(facts).items())),
        Curves("Loss by iteration", curves),
        Table(
            "Out of the bag", (), [(name, report[name]) for name in _HEADLINES if name in report]
        ),
        *(_of_forest(predictor) if isinstance(predictor, Forest) else ()),
        *(_of_linear(predictor) if isinstance(predictor, Linear) else ()),
    ]


def histories(facts: Mapping[str, Any]) -> dict[str, Sequence[float]]:
    return {title: facts[name] for name, title in _HISTORIES.items() if name in facts}


def single_values(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if np.isscalar(value)}


def _size(column: FeatureColumn) -> str:
    sizes = {"vector": f"{column.width:,} long", "category": f"{len(column.levels):,} levels"}
    return sizes.get(column.kind, "")


def _classes(classes: Classes | None) -> list[tuple[str, str]]:
    if classes is None:
        return []
    return [
        (name_of(classes.values[at]), "positive" * (at == classes.positive)) for at in classes.seen
    ]


def _first_of(title: str, rows: Sequence[Sequence[Any]]) -> Table:
    return Table(
        title, (), rows[:_SHOWN], f"and {len(rows) - _SHOWN:,} more" * (len(rows) > _SHOWN)
    )


def _largest(title: str, names: Sequence[str], values: np.ndarray) -> Table:
    order, nonzero = np.argsort(-np.abs(values), kind="stable"), int(np.count_nonzero(values))
    rows = [(names[at], float(values[at])) for at in order[: min(_SHOWN, nonzero)]]
    return Table(
        title, (), rows, f"and {nonzero - _SHOWN:,} smaller" * (nonzero > _SHOWN), bars=True
    )


def _of_forest(forest: Forest) -> list[Table]:
    sizes = {"trees": len(forest), "nodes": len(forest.joined.nodes), "depth": max(forest.depths)}
    importances = forest.feature_importances()
    used = np.flatnonzero(importances)
    return [
        Table("Size", (), list(sizes.items())),
        _largest("Most important features", forest.schema.get_names(used), importances[used]),
    ]


def _of_linear(model: Linear) -> list[Table]:
    names, classes = model.one_hot.names(), model.classes
    if len(model.intercepts) > 1:
        return [
            _largest(
                "Coefficients' range over the classes", names, np.ptp(model.coefficients, axis=1)
            )
        ]
    sign = -1 if classes and classes.positive == classes.seen[0] else 1
    weights = sign * np.append(model.coefficients, model.intercepts)
    return [_largest("Largest coefficients", [*names, "(intercept)"], weights)]
