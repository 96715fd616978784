"""A DStream from a loopback socket that this script feeds with points on y = 2x + 10.

A socket cannot replay what a crash lost, so this source gives no exactly-once guarantee.
"""

import contextlib
import random
import socket
import threading
import time

from pyspark.sql import Row
from pyspark.streaming import StreamingContext

from sparkml_ext.regression import SGDRegressor
from sparkml_ext.session import getSession
from sparkml_ext.streaming import StreamingLearner


def feed(server):
    connection, _ = server.accept()
    with connection, contextlib.suppress(OSError):  # until Spark hangs up
        while True:
            x = random.uniform(0, 10)
            connection.sendall(f"{x},{2 * x + 10 + random.gauss(0, 0.1)}\n".encode())
            time.sleep(0.005)


def parse(line):
    x, y = map(float, line.split(","))
    return Row(x=x, label=y)


server = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=feed, args=[server], daemon=True).start()

# The receiver keeps one task slot to itself, so this needs at least two.
spark = getSession("socket_dstream", {"spark.ui.showConsoleProgress": "false"})
spark.sparkContext.setLogLevel("OFF")
context = StreamingContext(spark.sparkContext, batchDuration=2)
points = context.socketTextStream(*server.getsockname()).map(parse)

# None keeps the model in a temporary directory. A path would keep it over a restart.
learner = StreamingLearner(SGDRegressor(featuresCols=["x"]), checkpointLocation=None)
learner.trainOn(points, schema="x double, label double")
learner.predictOn(points, schema="x double, label double").pprint(2)

context.start()
while not (model := learner.latestModel()) or model.summary.numBatches < 4:
    context.awaitTerminationOrTimeout(0.5)
context.stop()
print(f"slope {model.coefficients[0]:.1f}, intercept {model.intercept:.1f}")
