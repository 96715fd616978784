"""In local mode, our tasks run on the driver's interpreter unless PYSPARK_PYTHON names another.

PySpark's default is the first `python3` on the PATH, which lacks this package when the driver's
virtual environment is not activated. It reads `SparkContext.pythonExec` as it builds a task.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from sparkml_ext._spark.runner import is_classic, is_one_machine

_PYSPARK_DEFAULT = "python3"

_lock = threading.Lock()
_active_scope_count = 0  # fits on several threads share one SparkContext


@contextlib.contextmanager
def use_driver_interpreter(session: Any) -> Iterator[None]:
    """Set `pythonExec` for the tasks built in this scope, then restore it for the user's own."""
    global _active_scope_count
    if "PYSPARK_PYTHON" in os.environ or not (is_classic(session) and is_one_machine(session)):
        yield
        return
    context = session.sparkContext
    with _lock:
        is_default = context.pythonExec == _PYSPARK_DEFAULT or _active_scope_count > 0
        if is_default:
            context.pythonExec = sys.executable
            _active_scope_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_scope_count -= is_default
            if is_default and _active_scope_count == 0:
                context.pythonExec = _PYSPARK_DEFAULT
