"""Makes PySpark importable, or says how to. Modules that need it import this first."""

import importlib.util

import findspark

if importlib.util.find_spec("pyspark") is None:
    try:
        findspark.init()
    except Exception as error:  # findspark raises plain Exception for a broken SPARK_HOME
        raise ImportError(
            "sparkml_ext needs PySpark. Install sparkml_ext with its [spark] extra, or set "
            "SPARK_HOME to an installed Spark."
        ) from error
