"""The kernel cache is used, and no state of it costs more than a compilation."""

import errno
from pathlib import Path

import numpy as np
import pytest

from sparkml_ext._core import jit, kernel_cache

FLOATS, INTEGERS = np.array([1.5]), np.array([3])


def double_first(values):
    return values[0] * 2


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_DIRECTORY", str(tmp_path))
    return tmp_path


def count_cache_hits(*inputs):
    """Run a new dispatcher on each input, as a new process would."""
    dispatcher = jit.kernel(double_first)
    assert [dispatcher(values) for values in inputs] == [2 * values[0] for values in inputs]
    return sum(dispatcher.stats.cache_hits.values())


def test_interleaved_writers_keep_both_signatures(monkeypatch):
    write_bytes = Path.write_bytes

    def write_after_other_writer(path, content):
        monkeypatch.setattr(Path, "write_bytes", write_bytes)
        assert count_cache_hits(INTEGERS) == 0
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_after_other_writer)
    assert count_cache_hits(FLOATS) == 0
    assert count_cache_hits(FLOATS, INTEGERS) == 2


@pytest.mark.parametrize("damage", ["swapped", "truncated", "overwritten"])
def test_damaged_files_are_compiled_again_and_replaced(cache_directory, damage):
    count_cache_hits(FLOATS, INTEGERS)
    contents = {path: path.read_bytes() for path in cache_directory.iterdir()}
    for (path, content), other in zip(contents.items(), reversed(contents.values()), strict=True):
        overwritten = content[:500] + b"\xff" * 8 + content[508:]
        path.write_bytes({"swapped": other, "truncated": b"", "overwritten": overwritten}[damage])
    assert count_cache_hits(FLOATS, INTEGERS) == 0
    assert count_cache_hits(FLOATS, INTEGERS) == 2


def test_exceeded_disk_quota_raises_nothing_and_leaves_no_file(cache_directory, monkeypatch):
    def exceed_quota(path, content):
        path.touch()
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(Path, "write_bytes", exceed_quota)
    assert count_cache_hits(FLOATS) == 0
    assert not list(cache_directory.iterdir())
