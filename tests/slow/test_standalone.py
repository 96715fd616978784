"""spark-submit to a real master and two workers."""

import shutil

import pytest

from tests.slow.standalone import ROOT, Cluster
from tests.spark.helpers import people

pytestmark = pytest.mark.slow

EXAMPLES = {
    "quickstart": "Saved and loaded",
    "large_forest": "rounds, then subtrees",
    "own_gradient": "slopes",
    "iris_network": "Classification of",
    "demand_stream": "demand_error.png",
    "socket_dstream": "slope 2.0",
    "train": "Saved in",
}
FIT_AND_SCORE = """
from sparkml_ext.classification import SGDClassifier
from sparkml_ext.regression import RandomForestRegressionModel
from sparkml_ext.session import getSession
import sys
rows = getSession().range(100).selectExpr("id AS age", "'a' AS job", "id >= 50 AS label")
for work in (
    lambda: SGDClassifier(featuresCols=["age"]).fit(rows),
    lambda: RandomForestRegressionModel.load(sys.argv[1]).transform(rows).collect(),
):
    try:
        work()
    except Exception as error:
        print(type(error).__name__, repr(str(error)))
"""
DYNAMIC = {
    "enabled": "true",
    "shuffleTracking.enabled": "true",
    "maxExecutors": 2,
    **dict.fromkeys(
        ["executorIdleTimeout", "cachedExecutorIdleTimeout", "shuffleTracking.timeout"], "2s"
    ),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")).running() as running:
        yield running


def test_no_example_is_left_out():
    scripts = {path.stem for path in ROOT.glob("examples/*.py")}
    assert scripts == {*EXAMPLES, "flights", "databricks_tour"}


@pytest.mark.parametrize("shipping", ["installed", "zipped"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_examples(cluster, example, shipping, tmp_path):
    before, after, conf = [], [], {}
    if shipping == "zipped":
        before = [
            "--py-files",
            shutil.make_archive(tmp_path / "sparkml_ext", "zip", ROOT, "sparkml_ext"),
        ]
        conf["spark.pyspark.python"] = cluster.python_without_the_package()
        if example == "quickstart":  # one is enough, since every worker then compiles
            conf["spark.executorEnv.NUMBA_CACHE_DIR"] = "/dev/null/nowhere"
    if example == "train":
        people().to_csv(tmp_path / "people.csv", index=False)
        after = ["people.csv", "label", "forest-classifier"]
    script = ROOT / "examples" / f"{example}.py"
    assert EXAMPLES[example] in cluster.submit(*before, script, *after, cwd=tmp_path, conf=conf)


@pytest.mark.parametrize("version", [None, "0.0.1"])
def test_executors_without_this_version_get_a_plain_message(cluster, version, tmp_path):
    conf = {
        "spark.pyspark.python": cluster.python_without_the_package(),
        "spark.task.maxFailures": 1,
    }
    if version:
        (tmp_path / "old" / "sparkml_ext").mkdir(parents=True)
        (tmp_path / "old" / "sparkml_ext" / "__init__.py").write_text(f"__version__ = {version!r}")
        conf["spark.executorEnv.PYTHONPATH"] = tmp_path / "old"
    (tmp_path / "job.py").write_text(FIT_AND_SCORE)
    model = ROOT / "tests" / "stored" / "RandomForestRegressionModel"
    printed = cluster.submit("job.py", model, cwd=tmp_path, conf=conf).splitlines()
    fit, transform = (
        line for line in printed if line.startswith(("ImportError ", "PythonException "))
    )
    cause = (
        "holds sparkml_ext 0.0.1, but the driver runs" if version else "cannot import sparkml_ext"
    )
    assert fit.startswith("ImportError")
    assert len(fit) < 500
    assert cause in fit
    assert cause in transform


def test_fits_survive_lost_tasks_workers_and_executors(cluster, tmp_path):
    script = ROOT / "tests" / "slow" / "troubled_fits.py"
    printed = cluster.submit(script, "failure", "worker", "executor", cwd=tmp_path)
    conf = {f"spark.dynamicAllocation.{name}": value for name, value in DYNAMIC.items()}
    printed += cluster.submit(script, "leaving", cwd=tmp_path, conf=conf)
    results = [line.split("\t") for line in printed.splitlines() if line.count("\t") == 2]
    assert len(results) == 5 * 4
    for kind, trouble, difference in results:
        allowed = {"whole trees": 0, "rounds": 0, "network": 1e-4}.get(kind, 1e-9)
        assert float(difference) <= allowed, (kind, trouble)
