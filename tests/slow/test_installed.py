"""The package as users get it: installed elsewhere, and through its examples."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pyspark
import pytest

from tests.spark.test_docs import BLOCK

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TRAIN = """
import sparkml_ext
from sparkml_ext.classification import RandomForestClassifier
from sparkml_ext.session import getSession
rows = getSession().range(100).selectExpr("id", "id >= 50 AS label")
model = RandomForestClassifier(featuresCols=["id"]).fit(rows)
print(sparkml_ext.__file__, model.evaluate(rows).accuracy)
"""


def python(*arguments, cwd=ROOT, check=True, **env):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr[-3000:]
    return done.stdout if check else done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_a_forest(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    file, accuracy = python("-c", TRAIN, cwd=tmp_path, PYTHONPATH=str(site)).split()[-2:]
    assert Path(file).is_relative_to(site)
    assert float(accuracy) > 0.97


def test_the_quickstart_runs_in_plain_python(tmp_path):
    assert "Saved and loaded" in python(ROOT / "examples" / "quickstart.py", cwd=tmp_path)


def test_the_readmes_lines_work_in_the_pyspark_shell(tmp_path):
    lines = BLOCK.search((ROOT / "README.md").read_text())[1]
    home = Path(pyspark.__file__).parent
    # The shell runs its start-up file only if Python is interactive.
    env = {
        "SPARK_HOME": str(home),
        "PYSPARK_DRIVER_PYTHON": sys.executable,
        "PYSPARK_DRIVER_PYTHON_OPTS": "-i",
    }
    done = subprocess.run(
        [home / "bin" / "pyspark"],
        input=lines,
        cwd=tmp_path,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert "areaUnderROC" in done.stdout
    assert (tmp_path / "models" / "income" / "metadata").is_dir()


def test_a_missing_java_gets_a_plain_message(tmp_path):
    assert "Spark needs Java 17" in python("-c", TRAIN, check=False, JAVA_HOME=str(tmp_path))


@pytest.mark.parametrize(
    "module", ["classification", "regression", "evaluation", "optimization", "streaming", "session"]
)
def test_a_missing_pyspark_says_what_to_install(module, tmp_path):
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if package.name != "pyspark":
            (tmp_path / package.name).symlink_to(package)
    env = {"PYTHONPATH": str(tmp_path), "SPARK_HOME": str(tmp_path)}
    assert "[spark] extra" in python("-S", "-c", f"import sparkml_ext.{module}", check=False, **env)
