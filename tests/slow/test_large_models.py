"""Models that are larger than Spark lets a job return, loaded in a new process."""

import pytest

from tests.slow.test_installed import python

pytestmark = pytest.mark.slow

START = """
import sys
from pyspark.sql import functions as F
from sparkml_ext.regression import RandomForestRegressionModel, RandomForestRegressor
from sparkml_ext.session import getSession
spark = getSession(conf={"spark.master": "local[2]", "spark.driver.maxResultSize": "16m"})
rows = spark.range(0, 65_000, 1, 4).select(F.rand(1).alias("x"), F.rand(20).alias("y"))
rows = rows.withColumn("label", F.rand(300))
"""
TRAIN = """
forest = RandomForestRegressor(featuresCols=["x", "y"], numTrees=60, maxBins=2000, leafShrinkage=0)
model = forest.setMaxLocalMemoryInMB(float(sys.argv[2])).fit(rows)
model.save(sys.argv[1])
"""
LOAD = "model = RandomForestRegressionModel.load(sys.argv[1])\n"
SHOW = "print(model.totalNumNodes, model.evaluate(rows).rmse)"


def test_millions_of_nodes_train_save_load_and_score(tmp_path):
    whole, subtrees = (
        python("-c", START + TRAIN + SHOW, tmp_path / mb, mb).split() for mb in ("64", "2")
    )
    loaded = python("-c", START + LOAD + SHOW, tmp_path / "2").split()
    assert whole == subtrees == loaded
    assert int(loaded[0]) > 4_000_000
