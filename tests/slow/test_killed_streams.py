"""kill -9 at any moment, then a restart, gives the model of an unbroken run."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

MOMENTS = [
    "before learning",
    "before storing",
    "while storing",
    "before pruning",
    "before the commit",
]


def survive(kind, folder, batches, kills):
    """The result after each of the kills has been followed by a restart."""
    random = np.random.default_rng(0)
    for name in ("in", "waiting"):
        (folder / name).mkdir(parents=True)
    for batch in range(batches):
        rows = zip(random.normal(size=40), random.integers(0, 2 + batch // 3, 40), strict=True)
        file = folder / "waiting" / f"{batch:04d}.csv"
        file.write_text("".join(f"{x},k{k},{2 * x + k + random.normal()}\n" for x, k in rows))
    for moment, when in [*kills, ("never", 0)]:
        command = [
            sys.executable,
            Path(__file__).with_name("doomed_stream.py"),
            kind,
            folder,
            moment,
            str(when),
        ]
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, start_new_session=True, timeout=600
        )
        assert done.returncode == (0 if moment == "never" else -signal.SIGKILL), done.stderr[-3000:]
    return np.load(folder / "result.npy")


@pytest.mark.parametrize(
    ("kind", "batches", "kills"),
    [
        ("query", 8, [(moment, 2) for moment in MOMENTS]),
        ("dstream", 5, [("while storing", 2), ("before the commit", 2)]),
        (
            "query",
            60,
            [("random", delay) for delay in np.random.default_rng(0).uniform(0, 0.4, 20)],
        ),
    ],
    ids=["each moment", "dstream", "20 random kills"],
)
def test_the_model_is_that_of_an_unbroken_run(tmp_path, kind, batches, kills):
    expected = survive(kind, tmp_path / "unbroken", batches, [])
    assert expected[-2] == 40 * batches
    np.testing.assert_allclose(
        survive(kind, tmp_path / "killed", batches, kills), expected, atol=1e-9, rtol=0
    )
