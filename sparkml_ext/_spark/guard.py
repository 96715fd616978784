"""A plain message for executors whose Python lacks the package, or holds another version."""

import operator
import re
from collections.abc import Callable
from typing import Any

from sparkml_ext import __version__

_COMPLAINT = re.compile(r"ImportError: (An executor's Python .*)")


class Guarded:
    """A function for tasks. Unpickling it checks the package before anything of ours is needed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Check(), self._function), 1)


class _Check:
    def __reduce__(self) -> tuple[Any, ...]:
        def check(wanted: str) -> None:  # nested, so that its code travels and not its name
            import importlib
            import sys

            try:
                found = importlib.import_module("sparkml_ext").__version__
                if found == wanted:
                    importlib.import_module("sparkml_ext._core.predictor")
                    importlib.import_module("sparkml_ext._spark.worker").settle()
                    return
                fault = f"holds sparkml_ext {found}"
            except ImportError as error:
                fault = f"cannot import sparkml_ext ({error})"
            raise ImportError(
                f"An executor's Python ({sys.executable}) {fault}, but the driver runs {wanted}. "
                "Set PYSPARK_PYTHON to a Python that has that version and its dependencies on "
                "every executor, or ship the package as a zip with --py-files."
            ) from None

        return check, (__version__,)


def raise_complaint_in(error: BaseException) -> None:
    """Without the Java trace around it."""
    if complaint := _COMPLAINT.search(str(error)):
        raise ImportError(complaint[1]) from None
