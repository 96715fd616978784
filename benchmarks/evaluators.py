"""Evaluators beside MLlib's, on a million cached predictions of a real forest."""

from pyspark.ml import evaluation as mllib
from pyspark.ml.functions import vector_to_array
from pyspark.sql import functions as F
from sklearn.metrics import roc_auc_score

from benchmarks.data import cached, generated, nonlinear
from benchmarks.harness import OURS, Bench, Contender
from sparkml_ext import evaluation
from sparkml_ext.classification import RandomForestClassifier

FIVE = ["accuracy", "f1", "weightedPrecision", "weightedRecall", "logLoss"]


def seven_calls(frame):
    for name in FIVE:
        mllib.MulticlassClassificationEvaluator(metricName=name).evaluate(frame)
    areas = ("areaUnderPR", "areaUnderROC")
    return [mllib.BinaryClassificationEvaluator(metricName=n).evaluate(frame) for n in areas][-1]


def whole_report(frame):
    return evaluation.ClassificationEvaluator().report(frame).toDict()["areaUnderROC"]


def evaluators(bench, spark):
    rows = generated(spark, 1_000_000, nonlinear(2))
    model = RandomForestClassifier(numTrees=50, maxDepth=10).fit(
        generated(spark, 200_000, nonlinear(2), 1)
    )
    scored = cached(model.transform(rows).drop("features"))
    bench.compare(
        "whole report; seven calls",
        scored,
        {OURS: Contender(whole_report, float), "MLlib": Contender(seven_calls, float)},
    )
    for kind, metric in [
        ("BinaryClassificationEvaluator", "areaUnderROC"),
        ("MulticlassClassificationEvaluator", "accuracy"),
        ("RegressionEvaluator", "rmse"),
    ]:
        pair = {OURS: getattr(evaluation, kind), "MLlib": getattr(mllib, kind)}
        bench.compare(
            metric,
            scored,
            {n: Contender(k(metricName=metric).evaluate, float) for n, k in pair.items()},
        )

    rare = scored.withColumn("label", F.col("label") * (F.rand(0) < 0.01).cast("double"))
    for name, frame in {"balanced": scored, "0.5% positive": cached(rare)}.items():
        exact = roc_auc_score(
            *zip(*frame.select("label", vector_to_array("probability")[1]).collect(), strict=True)
        )
        report = evaluation.ClassificationEvaluator().report(frame)
        print(
            f"| AUC error, {name} | {abs(report.areaUnderROC - exact):.1e} | bound "
            f"{report.areaUnderROCErrorBound:.1e} |"
        )


if __name__ == "__main__":
    Bench(__doc__).run(evaluators)
