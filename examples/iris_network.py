"""A small tanh network on Fisher's irises, with the parameters averaged after every batch."""

from sklearn.datasets import load_iris

from sparkml_ext.classification import MultilayerPerceptronClassifier
from sparkml_ext.evaluation import ClassificationEvaluator
from sparkml_ext.session import getSession

spark = getSession("iris_network", {"spark.ui.showConsoleProgress": "false"})
spark.sparkContext.setLogLevel("ERROR")

iris = load_iris(as_frame=True)
flowers = spark.createDataFrame(iris.data.assign(species=iris.target_names[iris.target]))

network = MultilayerPerceptronClassifier(
    featuresCols=iris.feature_names,
    labelCol="species",
    layers=[4, 3, 2, 3],
    activation="tanh",
    weightInit="xavier",
    solver="sgd",
    stepSize=0.5,
    regParam=1e-4,
    numWorkers=2,
    batchSize=8,
    averagingFrequency=1,
    maxIter=100,
    patience=100,
    validationFraction=0,
)
model = network.fit(flowers)
print(model.summary, end="\n\n")
print(ClassificationEvaluator(labelCol="species").report(model.transform(flowers)))
