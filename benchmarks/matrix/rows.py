"""What is timed on a shape."""

import itertools
import tempfile
import warnings
from functools import partial

from pyspark.ml import evaluation as mllib_evaluation
from pyspark.sql import functions as F
from pyspark.sql.utils import is_remote

from benchmarks.data import cached
from benchmarks.harness import OURS, bare_arrow_pass, consume
from benchmarks.matrix.contenders import FAMILIES
from benchmarks.matrix.shapes import Shape
from benchmarks.matrix.timing import race, settled_time
from sparkml_ext import evaluation, optimization

_SAMPLE = 5000  # rows that are held out, and on which the models to score and save are fitted


def warm_up(spark):
    shape = Shape("warm-up", rows=50_000)
    rows = shape.frame(spark, None)
    for contenders in FAMILIES.values():
        for estimator in contenders(shape).values():
            consume(_fitted_quickly(estimator, rows).transform(rows))
    rows.unpersist()


def _fitted_quickly(estimator, rows):
    return estimator.fit(rows, {estimator.maxIter: 5} if estimator.hasParam("maxIter") else {})


def on_shape(spark, shape):
    with tempfile.TemporaryDirectory() as folder:
        track = _Track(spark, shape, folder)
        for family in shape.families:
            yield from track.rows_of(family)
        if "descend" in shape.works and not is_remote():
            yield track.classic_descent()
    spark.catalog.clearCache()


class _Track:
    def __init__(self, spark, shape, folder):
        self.shape, self.folder = shape, folder
        self.train = shape.frame(spark, folder)
        self.sample = shape.frame(spark, folder, min(_SAMPLE, shape.rows), seed=1)
        self.floor = settled_time(partial(bare_arrow_pass, self.train, shape.layout == "sparse"))[0]
        self._race = partial(race, spark, shape=shape.name)

    def rows_of(self, family):
        shape, estimators = self.shape, FAMILIES[family](self.shape)

        def row(work, run, contenders, **options):
            runs = {name: partial(run, name, own) for name, own in contenders.items()}
            return self._race(f"{family} {work}", runs=runs, **options)

        if "fit" in shape.works:
            yield row("fit", self._fit, estimators, floor=self.floor, quality=self._quality)
        if "transform" not in shape.works:
            return
        if shape.in_parquet:  # its transform of vectors from Parquet fails on Spark 4.3
            estimators.pop("xgboost", None)
        models = {
            name: _fitted_quickly(own, self._given(name, self.sample))
            for name, own in estimators.items()
        }
        yield row("transform", self._transform, models, floor=self.floor)
        if "evaluate" in shape.works and family == "forest":
            yield from self._evaluations(models[OURS].transform(self.train))
        if "serve" in shape.works:
            vector, numbers = self.sample.first().features, itertools.count()
            paths = {name: f"{self.folder}/{family}-{name}" for name in models}
            for name, model in models.items():
                model.save(paths[name])
            yield row("save", lambda name, own: own.save(f"{paths[name]}-{next(numbers)}"), models)
            yield row("load", lambda name, own: type(own).load(paths[name]), models)
            models.pop("xgboost", None)  # which has no predict
            yield row(
                "predict, 100 rows", lambda _, own: [*map(own.predict, [vector] * 100)], models
            )

    def _given(self, name, frame):
        return frame if name == OURS else self.shape.as_vectors(frame)

    def _fit(self, name, estimator):
        return estimator.fit(self._given(name, self.train))

    def _transform(self, name, model):
        scored = model.transform(self._given(name, self.train))
        consume(scored.drop("features", *self.shape.params.get("featuresCols", ())))

    def _quality(self, name, model):
        accuracy = "avg(int(label = prediction))"
        r2 = "1 - avg(pow(label - prediction, 2)) / var_pop(label)"
        scored = model.transform(self._given(name, self.sample))
        return scored.selectExpr(accuracy if self.shape.classes else r2).collect()[0][0]

    def _evaluations(self, scored):
        scored = cached(scored.drop("features"))
        if not self.shape.classes:
            yield self._evaluation("rmse", "Regression", scored, "prediction")
            return
        yield self._evaluation("f1", "MulticlassClassification", scored, "prediction")
        if self.shape.classes == 2:
            yield self._evaluation("areaUnderROC", "BinaryClassification", scored, "rawPrediction")
        else:
            sets = (f"array_distinct(array({c}, {c} % 7)) AS {c}" for c in ("label", "prediction"))
            scored = cached(scored.selectExpr(*sets))
            yield self._evaluation(
                "multi-label f1", "MultilabelClassification", scored, "prediction"
            )

    def _evaluation(self, metric, kind, scored, column):
        runs = {
            name: partial(getattr(module, f"{kind}Evaluator")().evaluate, scored)
            for name, module in {OURS: evaluation, "MLlib": mllib_evaluation}.items()
        }
        floor = settled_time(partial(bare_arrow_pass, scored.select("label", F.col(column))))[0]
        return self._race(f"evaluate {metric}", runs=runs, floor=floor)

    def classic_descent(self):
        """Each side gets the input that suits it: a DataFrame, and an RDD of LabeledPoints."""
        from pyspark.mllib.regression import LabeledPoint, LinearRegressionWithSGD

        warnings.simplefilter("ignore", FutureWarning)
        points = self.train.rdd.map(lambda row: LabeledPoint(row.label, row.features.toArray()))
        points.cache().count()
        rules = (optimization.LeastSquaresGradient(), optimization.SimpleUpdater())
        runs = {
            OURS: partial(
                optimization.runMiniBatchSGD, self.train, *rules, 0.005, 50, convergenceTol=0
            ),
            "MLlib": partial(LinearRegressionWithSGD.train, points, 50, 0.005, convergenceTol=0.0),
        }
        row = self._race("runMiniBatchSGD, 50 steps", runs=runs, floor=self.floor)
        points.unpersist()
        return row
