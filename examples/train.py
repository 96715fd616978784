"""Train a model on your own file, report on a fifth of its rows that are held out, and save it.

spark-submit examples/train.py people.csv income forest-classifier --save models/income
spark-submit examples/train.py sales.csv price linear-regressor --option 'sep=;' --decimal ,
"""

import argparse
import ast
import re
import sys
import time
import unicodedata

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from sparkml_ext import classification, regression
from sparkml_ext.session import getSession

KINDS = {
    "forest-classifier": classification.RandomForestClassifier,
    "forest-regressor": regression.RandomForestRegressor,
    "linear-classifier": classification.SGDClassifier,
    "linear-regressor": regression.SGDRegressor,
    "network-classifier": classification.MultilayerPerceptronClassifier,
    "network-regressor": regression.MultilayerPerceptronRegressor,
}
# As spreadsheets write: a quote inside a value is doubled.
CSV_OPTIONS = {
    "header": True,
    "escape": '"',
    "ignoreLeadingWhiteSpace": True,
    "ignoreTrailingWhiteSpace": True,
}
UNFIT, HELD_OUT = "_line_that_does_not_fit", "_held_out"
# Digits with marks, signs and units around them: what should have been read as a number or a date.
FIGURE = r"^[-+\u2212('\p{Sc}\h]*[.,]?\d[\d.,/:'\u2019\h-]*([eE][-+]?\d+)?[%)\p{Sc}\h]*$"
COMMA_NUMBER = r"^[-+]?(\d+|\d{1,3}([.\h]\d{3})+)(,\d+)?([eE][-+]?\d+)?$"
MOST_NAMES_WITH_DIGITS = 24  # a column of text with more may well be figures with units, or dates
MAX_CLASSES = 10_000  # the estimators refuse more
DOTTED_WHOLE = r"^[-+]?([1-9]\d{0,2}(\.\d{3})*|0)$"


def arguments():
    def pair(text):
        name, value = text.split("=", 1)
        return name, value

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    many = {"action": "append", "default": []}
    pairs = many | {"type": pair, "metavar": "NAME=VALUE"}
    parser.add_argument("path", help="a file or a directory")
    parser.add_argument("label", help="the column to predict; in a LIBSVM file it is 'label'")
    parser.add_argument("kind", choices=KINDS, metavar="kind", help=", ".join(KINDS))
    parser.add_argument(
        "--format", choices=["csv", "parquet", "libsvm"], help="by default from the path"
    )
    parser.add_argument("--option", **pairs, help="for Spark's reader, such as nullValue=NA")
    parser.add_argument(
        "--decimal", choices=".,", metavar="MARK", help="the decimal mark of a CSV file"
    )
    parser.add_argument("--ignore", **many, metavar="COLUMN", help="not a feature")
    parser.add_argument("--categorical", **many, metavar="COLUMN", help="holds codes")
    parser.add_argument("--param", **pairs, help="for the estimator, such as handleInvalid=skip")
    parser.add_argument(
        "--save", default=time.strftime("model-%Y%m%d-%H%M%S"), help="a new directory"
    )
    return parser.parse_args()


def column(name):
    return F.col(f"`{name.replace('`', '``')}`")


def read(spark, asked):
    endings = {"csv": "csv|tsv|txt", "parquet": "parquet", "libsvm": "libsvm|svm"}
    named = [
        kind
        for kind, ending in endings.items()
        if re.search(rf"(?i)\.({ending})\b[^/]*/?$", asked.path)
    ]
    if not (kind := asked.format or next(iter(named), None)):
        raise ValueError(f"The name '{asked.path}' does not tell its format. Pass --format.")
    if kind == "csv":
        return read_csv(spark, asked)
    return spark.read.options(**dict(asked.option)).load(asked.path, kind)


def read_csv(spark, asked):
    """Spark reads what it cannot parse as text or as null. Here that ends in a message instead."""
    spark.conf.set("spark.sql.csv.parser.columnPruning.enabled", "false")  # it hides short lines

    def load(schema=None, **options):
        return spark.read.options(**CSV_OPTIONS | options | dict(asked.option)).csv(
            asked.path, schema
        )

    types = load(inferSchema=True).schema
    check_header(types.names, asked)
    as_text = StructType([StructField(name, StringType()) for name in (*types.names, UNFIT)])
    several = len(load(as_text).inputFiles()) > 1  # then their headers must agree
    text = load(as_text, columnNameOfCorruptRecord=UNFIT, enforceSchema=not several)
    exempt = {name.lower() for name in asked.ignore + asked.categorical}
    classes = asked.label.lower() if asked.kind.endswith("classifier") else None
    fields = [field for field in types if field.name.lower() not in (*exempt, classes)]
    unfit, *found = text.agg(F.min(UNFIT), *(survey(column(f.name)) for f in fields)).first()
    if text.isEmpty():
        raise ValueError("The file has a header, but no rows.")
    if unfit is not None:
        raise ValueError(
            f"A line does not have the header's {len(types)} columns: {unfit[:200]!r}. If it holds "
            "decimal commas, quote them; if a quoted value spans lines, pass --option "
            "multiLine=true."
        )
    other_separator = any(
        name in ("sep", "delimiter") and mark != "," for name, mark in asked.option
    )
    commas = {
        f.name
        for f, own in zip(fields, found, strict=True)
        if has_commas(f, own, asked.decimal, other_separator)
    }
    texts = commas | {name for name in types.names if name.lower() in exempt}
    rows = load(StructType([as_text[f.name] if f.name in texts else f for f in types]))
    numbers = {
        name: F.translate(F.regexp_replace(column(name), r"[.\h]", ""), ",", ".").cast("double")
        for name in commas
    }
    return rows.withColumns(numbers).where(
        F.coalesce(*(column(n).cast("string") for n in types.names)).isNotNull()
    )


def check_header(names, asked):
    line = ",".join(names)
    if "\0" in line or "\ufffd" in line:
        raise ValueError(
            "The file is not in UTF-8. Pass --option encoding=ISO-8859-1, or for UTF-16 --option "
            "encoding=UTF-16 --option multiLine=true."
        )
    if line.lower().startswith("sep="):
        raise ValueError(
            "The first line is Excel's note of the separator. Delete it, and pass --option sep=..."
        )
    if len(names) < 2 or asked.label.lower() not in map(str.lower, names):
        for mark in ";\t|,":
            if any(mark in name for name in names):
                shown = mark.replace("\t", r"\t")
                raise ValueError(
                    f"The first line, {line[:200]!r}, seems to have another separator. Pass "
                    f"--option 'sep={shown}'."
                )
        raise ValueError(
            f"The first line should name '{asked.label}' and the features, but it has {names[:30]}."
        )


def survey(values):
    """Some counts, and an example of each kind of value."""

    def example(condition):
        return F.max(F.when(condition, values))

    return F.struct(
        F.count(values).alias("values"),
        F.count(F.when(values.rlike(FIGURE), 1)).alias("figures"),
        example(~values.rlike(FIGURE)).alias("word"),
        example(values.rlike(FIGURE) & ~values.rlike(r"^[-+]?\d*\.?\d*$")).alias("odd"),
        example(values.rlike(r"^[-+]?\d*,\d+$")).alias("comma"),
        example(~values.rlike(COMMA_NUMBER)).alias("not_comma_number"),
        example(values.contains(".")).alias("dotted"),
        example(~values.rlike(DOTTED_WHOLE)).alias("not_dotted_whole"),
        example(~values.contains(".")).alias("undotted"),
        example(values.rlike(r"^\d\d?:\d\d")).alias("clock"),
        example(values.rlike(r"\d")).alias("with_digits"),
        F.approx_count_distinct(F.when(values.rlike(r"\d"), values)).alias("kinds_with_digits"),
        example(values.contains("\ufffd")).alias("garbled"),
    )


def has_commas(field, found, decimal, other_separator):
    """Whether a column holds numbers with decimal commas. Raises if it would be misread."""
    name, is_text = f"Column '{field.name}'", field.dataType == StringType()
    if found.garbled:
        raise ValueError(
            f"{name} holds {found.garbled!r}, so the file is not in UTF-8. Pass --option "
            "encoding=ISO-8859-1, or the like."
        )
    if decimal == "," and found.values and not found.not_comma_number:
        return True
    grouped = found.dotted and not found.not_dotted_whole and (other_separator or found.undotted)
    if decimal is None and grouped:
        raise ValueError(
            f"{name} holds {found.dotted!r}, whose dot may group thousands. Pass --decimal with "
            "the decimal mark."
        )
    if found.clock and not is_text:
        raise ValueError(
            f"{name} holds times of day, such as {found.clock!r}, which Spark would put on today's "
            "date. Save them as hours."
        )
    if not is_text:
        return False
    if 2 * found.figures <= found.values and found.kinds_with_digits <= MOST_NAMES_WITH_DIGITS:
        return False
    if found.word and found.figures:
        raise ValueError(
            f"{name} holds figures, but also {found.word!r}. If that means missing, pass --option "
            f"'nullValue={found.word}'; if these are codes, --categorical '{field.name}'."
        )
    if found.comma and decimal is None:
        raise ValueError(
            f"{name} holds {found.comma!r}. If the comma is the decimal mark, pass --decimal ,"
        )
    raise ValueError(
        f"{name} holds {found.odd or found.with_digits!r}, which Spark cannot read as a number or "
        "a date. Save plain numbers, or give --option dateFormat=... or timestampFormat=... For "
        f"codes, pass --categorical '{field.name}'; for an id, --ignore."
    )


def check_class_spellings(rows, label):
    """Raise if two classes differ only in letter case, surrounding spaces or Unicode form."""
    classes = rows.select(column(label)).dropna()
    if classes.schema[0].dataType != StringType():
        return
    spellings = {}
    for (name,) in sorted(classes.distinct().limit(MAX_CLASSES).collect()):
        other = spellings.setdefault(unicodedata.normalize("NFKC", name.strip().casefold()), name)
        if other != name:
            raise ValueError(
                f"Column '{label}' has the classes {other!a} and {name!a}, which look like two "
                "spellings of one class. Spell them alike."
            )


def literal(text):
    try:
        return ast.literal_eval(text.title() if text in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def exists(spark, path):
    try:
        spark.read.format("binaryFile").load(path).inputFiles()
    except AnalysisException:
        return False
    return True


def train(spark, asked):
    if exists(spark, asked.save):
        raise ValueError(f"'{asked.save}' already exists. Give --save a new directory.")
    rows = read(spark, asked)
    if unknown := [
        name for name in asked.ignore if name.lower() not in map(str.lower, rows.columns)
    ]:
        raise ValueError(f"--ignore names {unknown}, but the columns are {rows.columns}.")
    left_out = {name.lower() for name in (asked.label, *asked.ignore)}
    params = {name: literal(value) for name, value in asked.param}
    left_out |= {str(params.get(name)).lower() for name in ("weightCol", "validationIndicatorCol")}
    features = [name for name in rows.columns if name.lower() not in left_out]
    estimator = KINDS[asked.kind](
        featuresCols=features, categoricalCols=asked.categorical, labelCol=asked.label
    )
    rows = rows.withColumn(HELD_OUT, F.rand(0) < 0.2).cache()
    if asked.kind.endswith("classifier") and asked.label.lower() in map(str.lower, rows.columns):
        check_class_spellings(rows, asked.label)
    model = estimator.setParams(**params).fit(rows.where(~F.col(HELD_OUT)))
    print(model.describe(), model.evaluate(rows.where(F.col(HELD_OUT))), sep="\n\n")
    model.save(asked.save)
    print(f"\nSaved in {asked.save}")


if __name__ == "__main__":
    asked = arguments()
    spark = getSession("train", {"spark.log.level": "OFF"})
    try:
        train(spark, asked)
    except (ValueError, TypeError) as error:
        sys.exit(f"train.py: {error}")
    except PySparkException as error:
        sys.exit(f"train.py: {str(error).splitlines()[0]}")
    except Py4JJavaError as error:
        cause = error.java_exception
        while cause.getCause():
            cause = cause.getCause()
        sys.exit(f"train.py: Spark stopped: {cause.getMessage()}")
