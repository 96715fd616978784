"""A loss of your own, in a few lines of numpy, summed on the executors."""

import numpy as np
from pyspark.sql import functions as F

from sparkml_ext.optimization import Gradient, SimpleUpdater, runMiniBatchSGD
from sparkml_ext.session import getSession


class LogCosh(Gradient):
    """Like the squared error near 0, and like the absolute error far from it."""

    def compute(self, features, labels, weights):
        errors = features @ weights - labels
        return np.tanh(errors) @ features, (np.logaddexp(errors, -errors) - np.log(2)).sum()


spark = getSession("own_gradient", {"spark.ui.showConsoleProgress": "false"})
spark.sparkContext.setLogLevel("ERROR")

x = spark.range(400_000).select(F.array(F.randn(100), F.randn(200)).alias("features"))
outliers = F.when(F.rand(300) < 0.05, 1000).otherwise(0)
rows = x.withColumn("label", 2 * x.features[0] - x.features[1] + outliers)

weights, losses = runMiniBatchSGD(rows, LogCosh(), SimpleUpdater(), stepSize=2.0)
print(f"The slopes are 2 and -1. After {len(losses)} steps: {weights.round(2)}")
