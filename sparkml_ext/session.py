"""A Spark session for a script that runs under plain Python as well as under spark-submit."""

import os
import shutil
import sys
from collections.abc import Mapping

import sparkml_ext._pyspark  # noqa: F401

# isort: split
from pyspark.sql import SparkSession


def getSession(appName: str = "sparkml_ext", conf: Mapping[str, str] | None = None) -> SparkSession:
    """The running session, or a new one. A local one runs its workers in this same Python."""
    if SparkSession.getActiveSession() is None and "SPARK_REMOTE" not in os.environ:
        java_home = os.environ.get("JAVA_HOME")
        if not shutil.which("java", path=os.path.join(java_home, "bin") if java_home else None):
            where = f"under JAVA_HOME ({java_home})" if java_home else "on the PATH"
            raise RuntimeError(
                f"Spark needs Java 17 or later, but there is no java {where}. Install it (on "
                "Debian or Ubuntu: apt install openjdk-17-jre-headless), or correct JAVA_HOME."
            )
        if "PYSPARK_GATEWAY_PORT" not in os.environ:  # which spark-submit sets
            os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    return SparkSession.builder.appName(appName).config(map=dict(conf or {})).getOrCreate()
