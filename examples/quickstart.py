"""Train a forest on real flights, evaluate it, save it and load it again."""

import tempfile

from flights import NUMBERS, STRINGS, read_flights
from pyspark.sql import functions as F

from sparkml_ext.classification import RandomForestClassificationModel, RandomForestClassifier
from sparkml_ext.evaluation import ClassificationEvaluator
from sparkml_ext.session import getSession

spark = getSession("quickstart", {"spark.ui.showConsoleProgress": "false"})
spark.sparkContext.setLogLevel("ERROR")

# A cancelled flight has no delay, so its label is null.
late = F.col("arr_delay") > 15
flights = read_flights(spark).withColumn("label", F.when(late, "late").when(~late, "on time"))
train, test = flights.cache().randomSplit([0.8, 0.2], seed=0)

forest = RandomForestClassifier(
    featuresCols=NUMBERS + STRINGS, positiveLabel="late", handleInvalid="skip", maxDepth=16
)
model = forest.fit(train)
print(model.describe(), end="\n\n")
print(ClassificationEvaluator(handleInvalid="skip").report(model.transform(test)), end="\n\n")

with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/late")
    loaded = RandomForestClassificationModel.load(f"{folder}/late")
flight = test.first()
print(f"Saved and loaded. {flight.carrier} to {flight.dest}: {loaded.predict(flight)}")
