"""Hourly demand for bicycles arrives as one file a week. The model follows a rise in its level.

The data is generated, with the columns and the rhythm of a bike-sharing scheme.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sparkml_ext.regression import SGDRegressor
from sparkml_ext.session import getSession
from sparkml_ext.streaming import StreamingLearner

WEEKS, HOURS = 30, 7 * 24


def week(number):
    random, hour = np.random.default_rng(number), np.arange(HOURS) % 24
    temperature = (
        10 + number / 3 + 5 * np.sin((hour - 9) / 24 * 2 * np.pi) + random.normal(size=HOURS)
    )
    weather = random.choice(["clear", "cloudy", "rain"], HOURS, p=[0.6, 0.3, 0.1])
    rush = 0.1 + np.exp(-((hour - 8) ** 2) / 3) + np.exp(-((hour - 17) ** 2) / 6)
    level = (150 if number < WEEKS // 2 else 240) * np.where(weather == "rain", 0.5, 1)
    rides = random.poisson(level * rush * np.exp(temperature / 40))
    return pd.DataFrame(
        {"hour": hour, "temperature": temperature, "weather": weather, "rides": rides}
    )


spark = getSession("demand_stream", {"spark.ui.showConsoleProgress": "false"})
spark.sparkContext.setLogLevel("ERROR")
estimator = SGDRegressor(
    featuresCols=["hour", "temperature", "weather"],
    categoricalCols=["hour"],
    labelCol="rides",
    loss="poisson",
)

with tempfile.TemporaryDirectory() as folder:
    inbox = Path(folder, "inbox")
    inbox.mkdir()
    events = spark.readStream.schema("hour long, temperature double, weather string, rides long")
    learner = StreamingLearner(estimator, f"{folder}/state", halfLife=HOURS, recentBatches=1)
    query, errors = learner.trainOn(events.parquet(str(inbox))), {}
    for number in range(WEEKS):
        week(number).to_parquet(inbox / "_unfinished")
        (inbox / "_unfinished").rename(inbox / f"{number}.parquet")
        query.processAllAvailable()
        if recent := learner.metrics(recent=True):
            errors[number] = recent.rmse
    query.stop()
    print(learner.metrics())

figure = Figure(figsize=(7, 3.5), layout="constrained")
axes = figure.subplots()
axes.plot(list(errors), list(errors.values()), marker="o")
axes.set(
    title="Error before learning",
    xlabel="week",
    ylabel="RMSE of the last two weeks",
    ylim=(0, None),
)
figure.savefig("demand_error.png")
print("\nThe error over time is in demand_error.png")
