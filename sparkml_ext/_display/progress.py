"""A fit's progress: a bar on a terminal or in a notebook, and a log record for each stage."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

from sparkml_ext._core.runner import Listener

log = logging.getLogger("sparkml_ext")


@contextlib.contextmanager
def progress(name: str) -> Iterator[Listener]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # without ipywidgets, tqdm warns and draws text instead
        from tqdm.auto import tqdm

    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    layout = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
    options = {"bar_format": layout, "leave": False, "delay": 0.5, "miniters": 0}
    with tqdm(total=1.0, desc=name, disable=not watched, **options) as bar:

        def report(activity: str, done: float | None) -> None:
            log.info("%s: %s", name, activity)
            bar.set_postfix_str(activity, refresh=False)
            bar.update(max(0.0, (done or 0.0) - bar.n))

        yield report
