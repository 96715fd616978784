"""Making `cancelJobGroup` and `cancelJobsWithTag` reach passes that run on the driver.

Spark cancels only active jobs, and keeps no record of a cancellation that found none. So while
the driver computes, a thread keeps a job of one sleeping task active in the fit's group. These jobs
are short and overlap, so none has to be killed and none holds its slot for long.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from py4j.protocol import Py4JJavaError

_POLL_SECONDS = 0.1
_START_DELAY_SECONDS = 0.25  # shorter work on the driver submits no job
_JOB_SECONDS = 0.6
_SUBMIT_INTERVAL_SECONDS = 0.4
_MAX_ACTIVE_JOBS = 2  # on a full cluster they queue, and a queued job can be cancelled too


def is_cancellable(context: Any) -> bool:
    """Whether this thread has a job group or tags, other than those of a streaming query.

    Stopping a query cancels its group, and would report our error as the query's failure.
    """
    keys = ("spark.jobGroup.id", "spark.job.tags")
    has_group_or_tags = any(map(context.getLocalProperty, keys))
    return has_group_or_tags and not context.getLocalProperty("sql.streaming.queryId")


class CancellationMonitor:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._driver_start_time: float | None = None  # of the first pass since the last Spark job
        self._error: Py4JJavaError | None = None

    def check_cancelled(self) -> None:
        """Raise the error of a cancelled job. Passes on the driver call this for each block."""
        if self._error:
            raise self._error
        self._driver_start_time = self._driver_start_time or time.monotonic()

    def pause_monitoring(self) -> None:
        """Call before a job of the fit's own, which can be cancelled and needs every slot."""
        self.check_cancelled()
        self._driver_start_time = None

    @contextlib.contextmanager
    def run_in_background(self) -> Iterator[None]:
        properties, stopped = (
            self._context._jsc.sc().getLocalProperties().clone(),
            threading.Event(),
        )
        thread = threading.Thread(target=self._poll_jobs, args=(properties, stopped), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _poll_jobs(self, properties: Any, stopped: threading.Event) -> None:
        jobs: list[Any] = []
        next_submit_time = 0.0
        while not stopped.wait(_POLL_SECONDS):
            for job in [job for job in jobs if job.isDone()]:
                jobs.remove(job)
                try:
                    job.get()
                except Py4JJavaError as error:
                    self._error = error
                    return
            now, start_time = time.monotonic(), self._driver_start_time
            is_due = start_time and now >= max(start_time + _START_DELAY_SECONDS, next_submit_time)
            if is_due and len(jobs) < _MAX_ACTIVE_JOBS:
                self._context._jsc.sc().setLocalProperties(properties)
                self._context.setJobDescription("sparkml_ext: computing on the driver")
                jobs.append(self._sleeping_rdd.countAsync())
                next_submit_time = now + _SUBMIT_INTERVAL_SECONDS

    @cached_property
    def _sleeping_rdd(self) -> Any:
        return self._context.parallelize([_JOB_SECONDS], 1).map(time.sleep)._jrdd
