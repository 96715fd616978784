"""The same work on 1M x 28 on each runner. Run it twice: with and without --connect."""

from benchmarks.data import generated, nonlinear
from benchmarks.harness import Bench, consume, median_time
from sparkml_ext.classification import (
    MultilayerPerceptronClassifier,
    RandomForestClassifier,
    SGDClassifier,
)


def runners(bench, spark):
    rows = generated(spark, 1_000_000, nonlinear(2), partitions=2)
    forest = RandomForestClassifier(numTrees=20, maxDepth=10, maxBins=32)
    model = forest.fit(rows)
    works = {
        "forest": lambda: forest.fit(rows),
        "forest in rounds": lambda: forest.fit(rows, {forest.maxLocalMemoryInMB: 8}),
        "linear": lambda: SGDClassifier().fit(rows),
        "network, 3 epochs": lambda: MultilayerPerceptronClassifier(maxIter=3).fit(rows),
        "transform": lambda: consume(model.transform(rows).drop("features")),
        "evaluate": lambda: model.evaluate(rows),
    }
    for name, work in works.items():
        work()
        print(f"| {name} | {median_time(work, enough=2)[0]:.2f} s |", flush=True)


if __name__ == "__main__":
    Bench(__doc__).run(runners)
