"""The manual's examples, run as written. tests/manual.py says how a page marks them."""

import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import torch
from manual import DOCS, HAND_WRITTEN, follow, save_file
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid
from support import assert_same_run, command, run, weights

import fedtail
from fedtail.direct.learner import Direct

#: These begin with `fedtail example`. The other pages begin in the folder that it writes.
FROM_NOTHING = ("index.md", "tutorial.md")


@pytest.fixture(scope="module")
def quick_runs():
    """The pages fit `direct` dozens of times, so it gets few features, no trees and no workers."""
    fit = Direct.fit

    def fit_a_smaller_model(learner, federation, schema):
        return fit(learner.model_copy(update={"features": 32, "forest": False}), federation, schema)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Direct, "fit", fit_a_smaller_model)
        patch.setattr("fedtail.runs.prepare.cores", lambda: 1)
        patch.setattr("fedtail.simulation.simulated_sites.cores", lambda: 1)
        yield


@pytest.fixture(scope="module")
def example(tmp_path_factory, quick_runs):
    """The folder that `fedtail example` writes."""
    with chdir(tmp_path_factory.mktemp("example")):
        code, _, errors = command("example")
        assert code == 0, errors
        return Path("fedtail-example").resolve()


@pytest.mark.slow
@pytest.mark.parametrize("page", HAND_WRITTEN, ids=lambda page: page.name)
def test_a_page_s_examples_run(page, example):
    if page.name not in FROM_NOTHING:
        shutil.copytree(example, Path(), dirs_exist_ok=True)
    follow(page)


def test_the_architecture_page_s_learner_is_nearest_centroid_and_opens_without_its_code():
    follow(DOCS / "architecture.md")
    Path("nearest.py").unlink()
    sys.modules.pop("nearest", None)
    images, labels = load_digits(return_X_y=True)
    trained = pd.read_csv("nearest/split.csv").query("side == 'train'")["sample"]
    expected = NearestCentroid().fit(images[trained], labels[trained])
    tested = pd.read_csv("nearest/predictions.csv")
    assert tested["prediction"].tolist() == expected.predict(images[tested["sample"]]).tolist()
    assert len(fedtail.load("nearest").classes) == 10


def test_the_research_page_s_part_changes_training_stacks_and_resumes():
    save_file(DOCS / "research.md", "jitter.py")
    options = {
        "method": "jitter:Jitter(strength=2)+odd_parts:Stop",
        "set": {"training.precision": "float64"},
    }
    batched, general = run(**options), run(**options, runtime="general")
    assert batched.summary["runtime"] == "batched"
    torch.testing.assert_close(weights(batched.path), weights(general.path), rtol=0, atol=1e-9)
    plain = run(**options | {"method": "fedavg"})
    assert not torch.allclose(
        weights(plain.path)["head.weight"], weights(batched.path)["head.weight"]
    )
    Path("stop").write_text("3 interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(**options, out="broken")
    assert_same_run(batched.path, run(**options, out="broken").path)
