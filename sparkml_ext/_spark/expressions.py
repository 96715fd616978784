"""A narrow linear model as Spark expressions, which score without sending any row to Python.

A test holds them to the results of `Linear.outputs`.
"""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkml_ext._core.features.columns import FeatureColumn, key_of, vector_fields
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.predictor import CONTRIBUTIONS, PREDICTION, PROBABILITY, RAW
from sparkml_ext._spark.fields import Fields, beside, temporary_name
from sparkml_ext._spark.scoring import Output, appended, as_vectors

_MAX_FEATURES = 128  # beyond this, the code that Spark generates is too long to be fast


def suits(model: Linear, outputs: list[Output], thresholds: Sequence[float] | None) -> bool:
    if any(output.key == CONTRIBUTIONS for output in outputs):
        return False
    plain = model.classes is None or (len(model.classes.seen) == 2 and thresholds is None)
    return plain and model.schema.width <= _MAX_FEATURES and not model.schema.has_categories


def with_outputs(
    frame: DataFrame, fields: Fields, outputs: list[Output], model: Linear
) -> DataFrame:
    margin = temporary_name()
    frame, added = beside(frame, fields, margin)
    frame = frame.withColumn(margin, _margin(model, margin))

    def finite(value: str) -> Column:
        """An infinite feature makes the margin infinite or NaN, which Spark orders last."""
        return F.expr(f"if(abs({margin}) < double('inf'), {value}, NULL)")

    if model.classes is None:
        values = {PREDICTION: finite(f"exp({margin})" if model.loss == "poisson" else margin)}
    else:
        labels, (first, second) = model.classes.values, model.classes.seen

        def by_class(of_first: str, of_second: str, absent: str) -> Column:
            own = {first: of_first, second: of_second}
            return finite(f"array({', '.join(own.get(at, absent) for at in range(len(labels)))})")

        wins = f"{margin} {'>' if first < second else '>='} 0"
        values = {
            RAW: by_class(f"-{margin}", margin, "double('-inf')"),
            PROBABILITY: by_class(f"1 / (1 + exp({margin}))", f"1 / (1 + exp(-{margin}))", "0D"),
            PREDICTION: F.when(finite(wins), labels[second]).when(finite("true"), labels[first]),
        }
    return appended(frame, as_vectors(values, outputs), outputs, [*added, margin])


def _margin(model: Linear, prefix: str) -> Column:
    """Only numbers and our own names enter the SQL text."""
    weights, means = (
        [f"{value!r}D" for value in array.tolist()]
        for array in (model.coefficients[:, 0], model.means)
    )
    terms, vectors = [f"{model.intercepts.item()!r}D"], []
    starts = model.schema.starts.tolist()
    for position, column in enumerate(model.schema.columns):
        key, own = prefix + key_of(position), slice(*starts[position : position + 2])
        if column.kind == "vector":
            vectors.append(_product(key, column, means[own], weights[own]))
        else:
            terms.append(_term(key, means[own.start], weights[own.start]))
    return sum(vectors, F.expr(_sum(terms)))


def _product(key: str, column: FeatureColumn, means: list[str], weights: list[str]) -> Column:
    """A full dense vector takes a compiled sum. Any other goes entry by entry, which is slower."""
    size, indices, values = vector_fields(key)
    is_dense = f"size({values}) = {size}"
    full = _sum(["0D", *(f"{values}[{at}] * {weight}" for at, weight in enumerate(weights))])
    mean, weight = (f"array({', '.join(['0D', *own])})[at + 1]" for own in (means, weights))
    places = f"if({is_dense}, sequence(0, {len(weights) - 1}), {indices})"
    entries = f"zip_with({places}, {values}, (at, value) -> {_term('value', mean, weight)})"
    product = (
        f"coalesce(if({is_dense}, nanvl({full}, NULL), NULL), "
        f"if({size} IS NULL, NULL, aggregate({entries}, 0D, (a, b) -> a + b)))"
    )
    before, _, after = str(column.wrong_width(len(weights), -1)).rpartition("-1")
    complaint = F.raise_error(F.concat(F.lit(before), F.expr(f"string({size})"), F.lit(after)))
    return F.when(F.expr(f"{size} != {len(weights)}"), complaint).otherwise(F.expr(product))


def _term(value: str, mean: str, weight: str) -> str:
    return f"nanvl(coalesce({value}, {mean}), {mean}) * {weight}"


def _sum(terms: list[str]) -> str:
    """As a balanced tree, since Spark walks expressions by recursion."""
    half = len(terms) // 2
    return f"({_sum(terms[:half])} + {_sum(terms[half:])})" if half else terms[0]
