"""Choosing the runner that a DataFrame's session supports."""

from pyspark.sql import DataFrame

from sparkml_ext._core.runner import Listener
from sparkml_ext._spark.frames import FrameRunner
from sparkml_ext._spark.interpreter import use_driver_interpreter
from sparkml_ext._spark.runner import SparkRunner, is_classic


def runner_for(frame: DataFrame, name: str, listener: Listener | None = None) -> SparkRunner:
    """`name` labels the jobs in the Spark UI."""
    if frame.isStreaming:
        raise ValueError(f"{name} needs a batch DataFrame, but this one is streaming.")
    runner = _create_runner(frame, name, listener)
    runner.enter_context(use_driver_interpreter(frame.sparkSession))
    return runner


def _create_runner(frame: DataFrame, name: str, listener: Listener | None) -> SparkRunner:
    if is_classic(frame):
        from sparkml_ext._spark.rdd import RddRunner  # a Connect-only install has no RDD

        if RddRunner.can_read(frame):
            return RddRunner(frame, name, listener)
    return FrameRunner(frame.sparkSession, listener)
