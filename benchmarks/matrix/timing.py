"""Timing one piece of work for each contender."""

import threading

from pyspark.sql.utils import is_remote

from benchmarks.harness import OURS, median_time

CAP = 5  # a peer is stopped at this many times our time
_SHORTEST_CAP = 3.0  # seconds
_ENOUGH = 1.0  # seconds, after which a contender is not repeated
_LONG = 8.0


def settled_time(work):
    """A first run may have to start Python workers, so it counts only if it is long."""
    first = median_time(work, most=1)
    return first if first[0] > _LONG else median_time(work, enough=_ENOUGH)


def capped(spark, work, seconds):
    """The median seconds and the result; or None if the first run takes longer than `seconds`."""
    finished, late = threading.Event(), threading.Event()
    cancel = spark.interruptAll if is_remote() else spark.sparkContext.cancelAllJobs

    def stop():
        if not finished.wait(seconds):
            late.set()
            while not finished.wait(0.05):  # a fit is many jobs, and may be between two
                cancel()

    def once():
        result = work()
        finished.set()
        return result

    stopper = threading.Thread(target=stop)
    stopper.start()
    try:
        return settled_time(once)
    except Exception:
        if not late.is_set():
            raise
        return None
    finally:
        finished.set()
        stopper.join()


def race(spark, work, shape, runs, floor=None, quality=None):
    """A row of the table. `runs` holds a function for each contender, ours first."""
    times = {}
    for name, run in runs.items():
        # Stopping xgboost's barrier tasks would leave broken workers for later rows.
        cap = max(CAP * times[OURS]["seconds"], _SHORTEST_CAP) if name == "MLlib" else None
        found = capped(spark, run, cap) if cap else settled_time(run)
        times[name] = {"seconds": found[0]} if found else {"seconds": cap, "capped": True}
        if found and quality:
            times[name]["accuracy"] = round(quality(name, found[1]), 3)
    return row_of(work, shape, times, floor)


def row_of(work, shape, times, floor=None):
    times = {name: own | {"seconds": float(f"{own['seconds']:.3g}")} for name, own in times.items()}
    return {"work": work, "input": shape, "times": times, "floor": floor and float(f"{floor:.3g}")}
