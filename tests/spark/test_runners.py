"""The distributed paths on each runner, on threads, and on compute that refuses to cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pyspark.errors import AnalysisException
from pyspark.sql import functions as F

from sparkml_ext._spark import jobs, scoring
from sparkml_ext._spark.frames import FrameRunner
from sparkml_ext._training import reading
from sparkml_ext._training.forest import whole_trees
from sparkml_ext._training.linear import objective
from sparkml_ext._training.neural import shards
from sparkml_ext.classification import (
    MultilayerPerceptronClassifier,
    RandomForestClassifier,
    SGDClassifier,
)
from tests import local
from tests.spark.helpers import main_output

pytestmark = pytest.mark.contract

FITS = {
    "whole trees": RandomForestClassifier(numTrees=2, maxDepth=3),
    "rounds": RandomForestClassifier(numTrees=2, maxDepth=3, maxLocalMemoryInMB=0.1),
    "linear": SGDClassifier(maxIter=3),
    "network": MultilayerPerceptronClassifier(hiddenLayers=[4], maxIter=2, numWorkers=2),
}


@pytest.fixture(scope="module")
def rows(spark):
    x = spark.range(0, 3000, 1, 3).select(
        "id", F.array(F.randn(10), F.randn(200)).alias("features")
    )
    return x.withColumn("label", (x.features[0] + F.randn(3000) > 0).cast("double"))


@pytest.fixture(scope="module")
def expected(rows):
    """From the same algorithms in this process, on the same partitions."""
    table = rows.toPandas()
    x, y = np.stack(table.features), table.label.to_numpy()
    forest = local.forest(x, y, trees=2, max_depth=3)
    predictors = {
        "whole trees": forest,
        "rounds": forest,
        "linear": local.linear(x, y, partitions=3, max_iter=3)[0],
        "network": local.network(x, y, partitions=3, hidden=(4,), epochs=2, workers=2)[0],
    }
    return x[:20], {kind: local.output(predictor, x[:20]) for kind, predictor in predictors.items()}


@pytest.fixture
def distributed(monkeypatch):
    monkeypatch.setattr(reading, "SMALL_INPUT_BYTES", 0)
    monkeypatch.setattr(objective, "_NEARBY_BYTES", 0)
    for module in (whole_trees, shards):
        monkeypatch.setattr(module, "_NOT_WORTH_A_JOB", 0)


@pytest.fixture
def serverless(monkeypatch, rows):
    def refuse(*_):
        raise AnalysisException("PERSIST TABLE is not supported on serverless compute.")

    monkeypatch.setattr(type(rows), "persist", refuse)
    monkeypatch.setattr(jobs, "is_classic", lambda _: False)
    monkeypatch.delenv("SPARKML_TEMP_DFS_PATH", raising=False)


def check(kind, model, expected):
    found = [model.predictProbability(probe) for probe in expected[0]]
    np.testing.assert_allclose(found, expected[1][kind], atol=1e-5 if kind == "network" else 1e-9)


def test_fits_on_threads_give_what_one_process_gives(rows, expected, distributed):
    with ThreadPoolExecutor(2) as pool:
        for kind, model in zip(
            FITS, pool.map(lambda own: own.fit(rows), FITS.values()), strict=True
        ):
            check(kind, model, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FITS)
def test_blocks_are_staged_where_caching_is_refused(
    kind, rows, expected, distributed, serverless, monkeypatch, tmp_path
):
    monkeypatch.setenv("SPARKML_TEMP_DFS_PATH", str(tmp_path))
    check(kind, FITS[kind].fit(rows), expected)
    assert not list(tmp_path.iterdir())


def test_without_a_place_to_stage_one_pass_works_and_more_name_the_variable(
    rows, expected, serverless, monkeypatch
):
    check("linear", FITS["linear"].fit(rows), expected)
    monkeypatch.setattr(reading, "SMALL_INPUT_BYTES", 0)
    with pytest.raises(ValueError, match=r"refuses to cache.*SPARKML_TEMP_DFS_PATH"):
        FITS["linear"].fit(rows)


def test_values_too_large_for_a_request_reach_the_tasks(rows, expected, distributed, monkeypatch):
    monkeypatch.setattr(scoring, "_TRAVELS_IN_THE_PLAN", 0)
    monkeypatch.setattr(FrameRunner, "task_bytes", 0)
    model = FITS["whole trees"].fit(rows, {FITS["whole trees"].maxLocalMemoryInMB: 100})
    np.testing.assert_allclose(main_output(model, rows)[:20], expected[1]["whole trees"])


@pytest.mark.classic
def test_a_reused_worker_is_settled_between_tasks(spark):
    def look(_):
        import gc
        import sys

        importers = [type(importer).__name__ for importer in sys.path_importer_cache.values()]
        return gc.get_freeze_count() > 0 and "zipimporter" not in importers

    with jobs.runner_for(spark.range(0), "test") as runner:
        assert any(runner.tasks(16).map(look).collect())
