"""What earlier versions stored still opens. SPARKML_TEST_STORED names another such folder."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from sparkml_ext import classification, local, regression
from tests.store_models import learn, learner_at, outputs_of

FOLDER = Path(
    os.environ.get("SPARKML_TEST_STORED", Path(__file__).parents[1] / "stored")
).absolute()
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
MODELS = {
    name: getattr(module, name)
    for module in (classification, regression)
    for name in module.__all__
    if name.endswith("Model")
}


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_predicts_what_it_did(name, spark):
    model = MODELS[name].load(FOLDER / name)
    for opened in (model, local.load(FOLDER / name)):
        np.testing.assert_allclose(outputs_of(opened), EXPECTED[name], atol=1e-6)
    assert model.summary.numInstances == 100
    assert ("Out of the bag" in str(model.describe())) == name.startswith("RandomForest")


def test_a_stored_stream_goes_on(spark, tmp_path):
    learner = learner_at(shutil.copytree(FOLDER / "stream", tmp_path / "state"))
    np.testing.assert_allclose(outputs_of(learner.latestModel()), EXPECTED["stream"], atol=1e-9)
    (tmp_path / "inbox").mkdir()
    learn(spark, learner, [2], tmp_path / "inbox")
    assert (learner.latestModel().summary.numBatches, learner.metrics().numInstances) == (3, 100)
