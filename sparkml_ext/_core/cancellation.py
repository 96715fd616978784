"""How passes that run on the driver learn that their fit was cancelled."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_check: ContextVar[Callable[[], None]] = ContextVar("cancellation_check", default=lambda: None)


def get_cancellation_check() -> Callable[[], None]:
    """Return a function that raises once the work of this thread has been cancelled."""
    return _check.get()


@contextlib.contextmanager
def use_cancellation_check(check: Callable[[], None]) -> Iterator[None]:
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)
