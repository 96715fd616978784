"""Linear models on their defaults beside MLlib's on its own. The last figure is the objective."""

from pyspark.ml import Pipeline
from pyspark.ml.classification import LinearSVC, LogisticRegression
from pyspark.ml.feature import Imputer, OneHotEncoder, StringIndexer, VectorAssembler
from pyspark.ml.regression import LinearRegression
from pyspark.sql import functions as F

from benchmarks.data import cached, generated, linear_signal, long_tailed
from benchmarks.harness import OURS, Bench, Contender, bare_arrow_pass, consume
from benchmarks.real import read_split
from sparkml_ext.classification import SGDClassifier
from sparkml_ext.regression import SGDRegressor


def objective(model):
    summary = model.summary() if callable(model.summary) else model.summary
    return summary.objectiveHistory[-1]


def half_mse(model):
    summary = model.summary
    return (
        summary.mse if isinstance(model, SGDRegressor._model_class) else summary.meanSquaredError
    ) / 2


def race(bench, work, train, ours, theirs, quality=objective, **more):
    contenders = {OURS: Contender(ours.fit, quality), "MLlib": Contender(theirs.fit, quality)}
    bench.compare(work, train, contenders | more)


def correlated(bench, spark):
    train = generated(spark, 500_000, linear_signal(2, 50, True))
    race(bench, "logistic, 500k x 50, correlated", train, SGDClassifier(), LogisticRegression())
    race(bench, "SVM, 500k x 50, correlated", train, SGDClassifier(loss="hinge"), LinearSVC())
    train = generated(spark, 500_000, linear_signal(10, 50, True))
    race(bench, "10 classes, 500k x 50, correlated", train, SGDClassifier(), LogisticRegression())


def independent(bench, spark):
    train, floor = (
        generated(spark, 1_000_000, linear_signal(2, 28, False)),
        Contender(bare_arrow_pass),
    )
    race(bench, "logistic, 1M x 28, independent", train, SGDClassifier(), LogisticRegression())
    race(
        bench,
        "least squares, 1M x 28",
        train,
        SGDRegressor(),
        LinearRegression(),
        half_mse,
        floor=floor,
    )
    for name, kinds in {
        "regression": (SGDRegressor, LinearRegression),
        "logistic": (SGDClassifier, LogisticRegression),
    }.items():
        models = zip((OURS, "MLlib"), (kind().fit(train) for kind in kinds), strict=True)
        scorers = {
            k: Contender(lambda frame, m=m: consume(m.transform(frame).drop("features")))
            for k, m in models
        }
        bench.compare(f"transform, {name}, 1M x 28", train, scorers | {"floor": floor})


def wide(bench, spark):
    params = {"regParam": 0.01}
    race(
        bench,
        "sparse logistic, 1M x 2^20",
        long_tailed(spark, 1_000_000),
        SGDClassifier(**params),
        LogisticRegression(**params),
        floor=Contender(lambda frame: bare_arrow_pass(frame, sparse=True)),
    )


def real(bench, spark):
    """How far above MLlib's objective we end, on rows sorted by label. Needs --data."""
    for name in ("adult", "a9a", "flights", "bike_hourly") if bench.options.data else ():
        rows = read_split(bench.options.data, name)[0].drop(columns=["ts"], errors="ignore")
        classify, strings = (
            rows.label.nunique() == 2,
            list(rows.drop(columns="label").select_dtypes(object)),
        )
        rows = rows.assign(
            label=(rows.label == rows.label.max()) * 1.0 if classify else rows.label * 1.0
        )
        numbers = [c for c in rows.columns if c not in (*strings, "label")]
        rows = rows.astype(dict.fromkeys(numbers, float)).sort_values("label")
        frame = spark.createDataFrame(rows.assign(place=range(len(rows))))
        codes, hot = ([f"{c}_{role}" for c in strings] for role in ("code", "hot"))
        encoders = [
            StringIndexer(inputCols=strings, outputCols=codes, handleInvalid="keep"),
            OneHotEncoder(inputCols=codes, outputCols=hot, dropLast=False),
        ]
        stages = [
            *encoders[: 2 * bool(strings)],
            Imputer(inputCols=numbers, outputCols=numbers),
            VectorAssembler(inputCols=numbers + hot, outputCol="features"),
        ]
        prepared = cached(
            Pipeline(stages=stages)
            .fit(frame)
            .transform(frame)
            .select("features", "label")
            .coalesce(2)
        )
        pairs = (
            {"logistic": LogisticRegression(), "hinge": LinearSVC()}
            if classify
            else {"squaredError": LinearRegression()}
        )
        quality = objective if classify else half_mse
        for loss, peer in pairs.items():
            theirs, cells = quality(peer.fit(prepared)), []
            for partitions in (2, 64):
                ours = (SGDClassifier if classify else SGDRegressor)(
                    featuresCols=numbers + strings, loss=loss, regParam=0.0
                )
                model = ours.fit(frame.repartitionByRange(partitions, F.col("place")))
                cells.append(f"{quality(model) / theirs - 1:+.3%} ({model.summary.passes} passes)")
            print(f"| {name}, {loss} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    Bench(__doc__).run(correlated, independent, wide, real)
