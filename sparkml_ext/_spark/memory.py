"""How much memory a Python worker may use, by the settings of a classic cluster."""

import os
from typing import Any

from sparkml_ext._core.runner import MB

# Spark enforces pyspark.memory on address space, of which libraries reserve this much.
_RESERVED_BY_LIBRARIES = 1800 * MB


def worker_memory(context: Any, driver_heap: int, slots: int) -> float:
    conf, master = context._jsc.sc().conf(), str(context.master)
    if master.startswith("local") and not master.startswith("local-cluster"):
        total, workers = _machine_memory() - driver_heap, float(slots)
    else:
        total, workers = _outside_the_heap(conf, master), _tasks_at_once(context, conf)
    limit = _size(conf, "spark.executor.pyspark.memory")
    return limit / workers - _RESERVED_BY_LIBRARIES if limit else total / workers


def _machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 0


def _outside_the_heap(conf: Any, master: str) -> int:
    """YARN and Kubernetes kill a container that exceeds its overhead. Others set no bound."""
    heap = _size(conf, "spark.executor.memory", "1g")
    if not master.startswith(("yarn", "k8s")):
        return heap
    usual = "0.4" if master.startswith("k8s") else "0.1"
    factor = float(conf.get("spark.executor.memoryOverheadFactor", usual))
    return _size(conf, "spark.executor.memoryOverhead") or max(384 * MB, int(heap * factor))


def _tasks_at_once(context: Any, conf: Any) -> float:
    executors = max(1, context._jsc.sc().getExecutorMemoryStatus().size() - 1)
    cores = int(conf.get("spark.executor.cores", "0")) or context.defaultParallelism / executors
    return max(1.0, cores / float(conf.get("spark.task.cpus", "1")))


def _size(conf: Any, key: str, default: str = "0") -> int:
    return int(conf.getSizeAsMb(key, default)) * MB
