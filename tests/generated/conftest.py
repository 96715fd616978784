"""Seeds of the generated tests: fixed by default, and fresh with `--generated-minutes`."""

import inspect
import secrets
import time
import zlib
from unittest import mock

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase
from hypothesis.internal.conjecture import providers

hypothesis.settings.register_profile(
    "generated",
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
hypothesis.settings.load_profile("generated")


@pytest.fixture(autouse=True)
def disable_source_constants():
    """Hypothesis draws literals from imported modules, so any edit would change the examples."""
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    parameters = inspect.signature(pyfuncitem.function).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in parameters}
    for seed in generate_seeds(pyfuncitem):
        try:
            hypothesis.seed(seed)(pyfuncitem.function)(**arguments)
        except Exception as error:
            error.add_note(f"Reproduce: ./run tests '{pyfuncitem.nodeid}' --generated-seed {seed}")
            raise
    return True


def generate_seeds(item):
    """Yield one seed, or in the long mode fresh ones until the item's share of the time is used."""
    minutes, seed = map(item.config.getoption, ("--generated-minutes", "--generated-seed"))
    if minutes is None:
        yield zlib.crc32(item.name.encode()) if seed is None else seed
        return
    item_count = sum(other.path.parent == item.path.parent for other in item.session.items)
    end_time = time.monotonic() + 60 * minutes / item_count
    while time.monotonic() < end_time:
        yield secrets.randbits(32)
