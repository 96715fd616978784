"""A 3-fold search of 8 forests on 200k rows under Spark's CrossValidator, beside MLlib's."""

from pyspark.ml import Pipeline, classification, evaluation
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from benchmarks.data import generated, nonlinear
from benchmarks.forests import MLLIB_AT_ITS_BEST
from benchmarks.harness import OURS, Bench, Contender
from sparkml_ext.classification import RandomForestClassifier
from sparkml_ext.evaluation import BinaryClassificationEvaluator


def search(forest, evaluator, parallelism, as_pipeline=False):
    grid = (
        ParamGridBuilder()
        .addGrid(forest.numTrees, [20, 50])
        .addGrid(forest.maxDepth, [6, 10])
        .addGrid(forest.featureSubsetStrategy, ["sqrt", "onethird"])
    )
    validator = CrossValidator(
        estimator=Pipeline(stages=[forest]) if as_pipeline else forest,
        estimatorParamMaps=grid.build(),
        evaluator=evaluator,
        parallelism=parallelism,
        seed=0,
    )
    return Contender(validator.fit, lambda model: max(model.avgMetrics))


def forests(bench, spark):
    train = generated(spark, 200_000, nonlinear(2))
    ours = RandomForestClassifier(maxBins=32), BinaryClassificationEvaluator()
    theirs = (
        classification.RandomForestClassifier(**MLLIB_AT_ITS_BEST),
        evaluation.BinaryClassificationEvaluator(),
    )
    contenders = {
        OURS: search(*ours, 1),
        f"{OURS}, 2 threads": search(*ours, 2),
        f"{OURS}, as a Pipeline": search(*ours, 1, as_pipeline=True),
        "MLlib": search(*theirs, 1),
        "MLlib, 2 threads": search(*theirs, 2),
    }
    bench.compare("3 folds x 8 forests, 200k x 28", train, contenders)


if __name__ == "__main__":
    Bench(__doc__).run(forests)
