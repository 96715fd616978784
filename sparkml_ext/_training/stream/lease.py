"""Keeping a second writer from starting."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import IO

from sparkml_ext._training.stream.contract import StreamStateError
from sparkml_ext._training.stream.store import Store


class Lease:
    """Holds against other writers in this process, and on a local disk in any process.

    Where there is no lock to be had, the later writer's token stops the earlier one.
    """

    _held: "dict[str, Lease]" = {}  # noqa: RUF012 - shared on purpose
    _guard = threading.RLock()

    def __init__(self, store: Store) -> None:
        self._location, self._file = store.location, None
        self._is_active: Callable[[], bool] = lambda: True
        with self._guard:
            holder = self._held.get(store.location)
            if holder and not holder._is_active():
                holder.release()
            try:
                if store.location in self._held:
                    raise BlockingIOError
                self._file = _locked(store.local_path)
            except BlockingIOError:
                raise StreamStateError(
                    f"Another stream is training into '{store.location}'. Stop it first, or use "
                    "another checkpointLocation."
                ) from None
            self._held[store.location] = self

    @classmethod
    def is_held(cls, store: Store) -> bool:
        return store.location in cls._held

    def keep_while(self, is_active: Callable[[], bool]) -> None:
        def still_active() -> bool:
            with contextlib.suppress(Exception):  # a stopped session cannot answer
                return is_active()
            return False

        def watch() -> None:
            while still_active():
                time.sleep(0.5)
            self.release()

        self._is_active = still_active
        threading.Thread(target=watch, daemon=True).start()

    def release(self) -> None:
        with self._guard:
            if self._file:
                self._file.close()
            if self._held.get(self._location) is self:
                del self._held[self._location]


def _locked(directory: str | None) -> IO[bytes] | None:
    """The system frees this lock when its process dies, however it dies."""
    if directory is None or os.name != "posix":
        return None
    import fcntl

    os.makedirs(directory, exist_ok=True)
    file = open(os.path.join(directory, "lock"), "wb")  # noqa: SIM115 - the lease closes it
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise
        return None  # a mounted object store has no locks
    return file
