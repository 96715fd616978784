"""Networks beside MLlib's perceptron and scikit-learn's."""

import time
import warnings

import numpy as np
from pyspark.ml import classification
from sklearn import neural_network, pipeline, preprocessing
from threadpoolctl import threadpool_limits

from benchmarks.data import cached, generated, nonlinear
from benchmarks.forests import quality_on
from benchmarks.harness import OURS, Bench, Contender, median_time
from benchmarks.real import read_split
from sparkml_ext.classification import MultilayerPerceptronClassifier

LAYERS = [28, 64, 32, 2]


def race(bench, spark):
    """MLlib runs on its defaults. We get the fewest epochs that reach its test AUC."""
    train, test = (
        generated(spark, rows, nonlinear(2), seed) for seed, rows in enumerate([200_000, 50_000])
    )
    auc, peer = (
        quality_on(test),
        classification.MultilayerPerceptronClassifier(layers=LAYERS, blockSize=1024, seed=0),
    )
    peer.copy().setMaxIter(3).fit(train)
    theirs, model = median_time(lambda: peer.fit(train), most=1)
    goal = auc(model)
    for epochs in (1, 2, 3, 4, 6, 8, 12, 16, 100):
        estimator = MultilayerPerceptronClassifier(layers=LAYERS, maxIter=epochs)
        if (reached := auc(estimator.fit(train))) >= goal:
            break
    ours = median_time(lambda: estimator.fit(train))[0]
    print(
        f"| 200k x 28 | {OURS} {ours:.2f} s ({epochs} epochs, {reached:.4f}) | MLlib {theirs:.1f} "
        f"s ({theirs / ours:.1f}x, {goal:.4f}) |"
    )
    bench.compare(
        "on our defaults",
        train,
        {OURS: Contender(MultilayerPerceptronClassifier(layers=LAYERS).fit, auc)},
    )


def epoch(bench, spark):
    train = generated(spark, 200_000, nonlinear(2))
    x, y = nonlinear(2)(np.random.default_rng(0), 200_000)
    with threadpool_limits(1):
        ours = MultilayerPerceptronClassifier(
            layers=LAYERS, numWorkers=1, batchSize=200, maxIter=5
        ).fit(train)
        peer, x = neural_network.MLPClassifier(LAYERS[1:-1]), x.astype(np.float32)
        theirs = median_time(lambda: peer.partial_fit(x, y, classes=[0, 1]))[0]
    print(
        f"| one worker's epoch | {OURS} {np.median(ours.summary.computeSeconds):.2f} s | "
        f"scikit-learn {theirs:.2f} s |"
    )


def real(bench, spark):
    """Test accuracy with one hidden layer of 100, on rows sorted by label. Needs --data."""
    warnings.simplefilter("ignore")
    for name in ("letter", "mnist_10k") if bench.options.data else ():
        train, test = read_split(bench.options.data, name)
        features = list(train.columns.drop("label"))
        frames = [
            cached(
                spark.createDataFrame(
                    zip(rows[features].to_numpy(float).tolist(), map(str, rows.label), strict=True),
                    ["features", "label"],
                )
            )
            for rows in (train.sort_values("label"), test)
        ]
        cells = []
        for workers in (2, 8):
            model = MultilayerPerceptronClassifier(hiddenLayers=[100], numWorkers=workers).fit(
                frames[0]
            )
            cells.append(
                f"{workers} workers {model.evaluate(frames[1]).accuracy:.4f} "
                f"({model.summary.seconds:.1f} s)"
            )
        start = time.perf_counter()
        peer = pipeline.make_pipeline(
            preprocessing.StandardScaler(), neural_network.MLPClassifier(random_state=0)
        )
        score = peer.fit(train[features], train.label).score(test[features], test.label)
        print(
            f"| {name} | {' | '.join(cells)} | scikit-learn {score:.4f} "
            f"({time.perf_counter() - start:.1f} s) |",
            flush=True,
        )


if __name__ == "__main__":
    Bench(__doc__).run(race, epoch, real)
