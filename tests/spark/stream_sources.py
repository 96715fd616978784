"""Sources for tests of streams."""

import time

import numpy as np
import pandas as pd

NOW = {"availableNow": True}


class Files:
    """A directory that a stream reads, one file a batch."""

    def __init__(self, spark, path, schema="x double, label double"):
        self.path, self.count = path, 0
        path.mkdir()
        self.stream = (
            spark.readStream.schema(schema).option("maxFilesPerTrigger", 1).parquet(str(path))
        )

    def add(self, table):
        self.count += 1
        table.to_parquet(self.path / ".hidden")
        (self.path / ".hidden").rename(self.path / f"{self.count:04d}.parquet")
        time.sleep(0.01)  # files are taken in the order of their times


def line(slope, rows=50):
    x = np.linspace(0, 10, rows)
    return pd.DataFrame({"x": x, "label": slope * x + 10})
