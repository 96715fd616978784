"""Three waits that a reused Python worker has between tasks, each longer than a small task.

Spark's daemon collects garbage after every task, which is the only moment at which other code can
run there. Under any other daemon, nothing here happens. The waits are removed only after our own
tasks, and the first full collection outside them undoes the freeze.
"""

import gc
import os
import socket
import sys
import zipimport
from types import FrameType

_OLDEST_GENERATION = 2
_IMMUTABLE_ARCHIVES = ("pyspark.zip", "py4j-", "spark-core_", "sparkml_ext")

_in_own_task = False
_frozen_module_count = 0  # len(sys.modules) at our last gc.freeze(), or 0 if none is in effect


def settle() -> None:
    """Mark the current task as ours."""
    global _in_own_task
    _in_own_task = True
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def _on_collection(phase: str, info: dict[str, int]) -> None:
    global _in_own_task
    if info["generation"] != _OLDEST_GENERATION:
        return
    if not _in_own_task:
        # Another job may have dropped objects that were frozen, and their cycles must be freed.
        _unfreeze()
        return
    caller = sys._getframe().f_back
    if not (caller and caller.f_code.co_filename.endswith("pyspark/daemon.py")):
        return
    if phase == "stop":
        _in_own_task = False
        _freeze()
        _forget_zip_importers()
        _acknowledge_at_once(caller)
    elif len(sys.modules) > _frozen_module_count:
        _unfreeze()  # so that the next freeze takes in the new modules, and no garbage


def _freeze() -> None:
    """Or each collection would visit all of numba's objects."""
    global _frozen_module_count
    if not _frozen_module_count:
        _frozen_module_count = len(sys.modules)
        gc.freeze()


def _unfreeze() -> None:
    global _frozen_module_count
    if _frozen_module_count:
        _frozen_module_count = 0
        gc.unfreeze()


def _forget_zip_importers() -> None:
    """Before Spark 4.2, each of them reads its whole archive's index again for every task."""
    for path, importer in list(sys.path_importer_cache.items()):
        if not isinstance(importer, zipimport.zipimporter):
            continue
        if os.path.basename(importer.archive).startswith(_IMMUTABLE_ARCHIVES):
            del sys.path_importer_cache[path]


def _acknowledge_at_once(daemon: FrameType) -> None:
    """The JVM holds back a task's second packet until the first is acknowledged.

    Linux delays that by 40 ms once the worker has replied to anything, unless told again not to.
    """
    link = daemon.f_locals.get("sock")
    if sys.platform == "linux" and link and link.family != socket.AF_UNIX:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
