"""The path that data larger than a worker takes. `fit` picks it by itself; here it is forced."""

from flights import NUMBERS, STRINGS, read_flights

from sparkml_ext.regression import RandomForestRegressor
from sparkml_ext.session import getSession

spark = getSession("large_forest", {"spark.ui.showConsoleProgress": "false"})
spark.sparkContext.setLogLevel("ERROR")
flights = read_flights(spark).dropna(subset="arr_delay").cache()

forest = RandomForestRegressor(
    featuresCols=[*NUMBERS, *STRINGS, "dep_delay"], labelCol="arr_delay", numTrees=10, maxDepth=12
)
for megabytes in (None, 2):
    model = forest.setMaxLocalMemoryInMB(megabytes).fit(flights)
    print(f"{model.summary.mode}: {model.totalNumNodes:,} nodes, RMSE {model.summary.rmse:.6f}")
