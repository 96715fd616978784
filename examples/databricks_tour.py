# Databricks notebook source
# MAGIC %md
# MAGIC # A tour of sparkml_ext
# MAGIC Import this file as a notebook. Upload the package's wheel (`pip wheel --no-deps .`) to a
# MAGIC Volume, and put that Volume's path in the next cell and in the `volume` widget.

# COMMAND ----------

# MAGIC %pip install /Volumes/main/default/ml/sparkml_ext-0.2.0-py3-none-any.whl matplotlib mlflow

# COMMAND ----------

dbutils.library.restartPython()

# COMMAND ----------

import os
import uuid

dbutils.widgets.text("volume", "/Volumes/main/default/ml")
folder = f"{dbutils.widgets.get('volume')}/tour-{uuid.uuid4().hex[:8]}"
# Standard and serverless compute keep their temporary files in a Volume.
os.environ["SPARKML_TEMP_DFS_PATH"] = os.environ["MLFLOW_DFS_TMP"] = f"{folder}/tmp"

# COMMAND ----------

# MAGIC %md ## Strings and nulls, as they come

# COMMAND ----------

spark.range(20_000).selectExpr(
    "if(rand(1) < 0.05, null, floor(18 + 50 * rand(20))) AS age",
    "array('clerk', 'nurse', 'pilot')[cast(id % 3 AS int)] AS job",
    "round(40 + 8 * randn(300)) AS hours",
).selectExpr(
    "*", "coalesce(age, 40) + hours + if(job = 'pilot', 30, 0) + 8 * randn(4000) AS pay"
).selectExpr("*", "if(pay > 100, 'high', 'low') AS income").write.parquet(f"{folder}/people")

people = spark.read.parquet(f"{folder}/people")
train, test = people.randomSplit([0.8, 0.2], seed=0)
features = ["age", "job", "hours"]

# COMMAND ----------

from sparkml_ext.classification import RandomForestClassifier

forest = RandomForestClassifier(
    featuresCols=features, labelCol="income", positiveLabel="high", maxDepth=8, computeOob=True
)
model = forest.fit(train)
displayHTML(model.describe()._repr_html_())

# COMMAND ----------

report = model.evaluate(test)
displayHTML(report._repr_html_())
display(report.plot())

# COMMAND ----------

# MAGIC %md ## Why it predicts what it does

# COMMAND ----------

print(model.permutationImportances(test))
display(model.transform(test.limit(20), {model.contributionsCol: "why"}))
display(model.plotTree(maxDepth=2))

# COMMAND ----------

# MAGIC %md ## Tuning: one read of each fold serves the whole grid

# COMMAND ----------

from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from sparkml_ext.evaluation import RegressionEvaluator
from sparkml_ext.regression import SGDRegressor

linear = SGDRegressor(featuresCols=features, labelCol="pay")
search = CrossValidator(
    estimator=linear,
    estimatorParamMaps=ParamGridBuilder().addGrid(linear.regParam, [0.0, 10.0]).build(),
    evaluator=RegressionEvaluator(labelCol="pay"),
    numFolds=2,
)
displayHTML(search.fit(train).bestModel.describe()._repr_html_())

# COMMAND ----------

# MAGIC %md ## Learning from a stream

# COMMAND ----------

from sparkml_ext.streaming import StreamingLearner

learner = StreamingLearner(linear, checkpointLocation=f"{folder}/state")
events = spark.readStream.schema(people.schema).parquet(f"{folder}/people")
learner.trainOn(events, trigger={"availableNow": True}).awaitTermination()
print(learner.latestModel().predict({"age": 30, "job": "pilot", "hours": 40}))

# COMMAND ----------

# MAGIC %md ## Saving, MLflow, and scoring without Spark

# COMMAND ----------

import mlflow

from sparkml_ext import local

model.save(f"{folder}/income")
with mlflow.start_run() as run:
    mlflow.log_metrics({name: report[name] for name in ("accuracy", "areaUnderROC", "logLoss")})
    mlflow.log_text(report._repr_html_(), "report.html")
    mlflow.log_artifacts(f"{folder}/income", "model")

served = local.load(mlflow.artifacts.download_artifacts(f"runs:/{run.info.run_id}/model"))
print(served.predict({"age": 60, "job": "pilot", "hours": 45}))
