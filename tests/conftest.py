"""One Spark session for all tests. SPARKML_TEST_MASTER chooses another kind of cluster."""

import os
import sys

import pytest

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
# The JVMs here live briefly, and on two cores their optimising compiler costs more than it saves.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xms64m")
# BLAS threads that wait for a busy core make small matrix products many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["PYSPARK_PYTHON"] = sys.executable

MASTER = os.environ.get("SPARKML_TEST_MASTER", "local[2]")
CONF = {
    "spark.driver.memory": "2g",
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.execution.arrow.pyspark.enabled": "true",
    "spark.sql.execution.arrow.pyspark.validateSchema.enabled": "true",
    "spark.sql.ansi.enabled": os.environ.get("SPARKML_TEST_ANSI", "true"),
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}


def pytest_addoption(parser):
    parser.addoption(
        "--generated-minutes", type=float, help="run tests/generated this long, on fresh seeds"
    )
    parser.addoption("--generated-seed", type=int, help="run tests/generated on this seed")


def pytest_collection_modifyitems(items):
    for item in items:
        if MASTER == "connect" and item.get_closest_marker("classic"):
            item.add_marker(pytest.mark.skip(reason="needs a SparkContext"))


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    import pyspark
    from pyspark.sql import SparkSession

    conf = {k: v for k, v in CONF.items() if MASTER != "connect" or k.startswith("spark.sql.")}
    if MASTER != "connect":
        conf["spark.local.dir"] = str(tmp_path_factory.mktemp("spark"))
    builder = SparkSession.builder.config(map=conf)
    if MASTER.startswith("local-cluster"):
        os.environ["SPARK_HOME"] = os.path.dirname(pyspark.__file__)
    builder = builder.remote("local[2]") if MASTER == "connect" else builder.master(MASTER)
    session = builder.getOrCreate()
    yield session
    session.stop()
