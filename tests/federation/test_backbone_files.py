"""A pretrained model's files: fetched where the hub's cache lacks them, and never guessed."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from safetensors.torch import load_file, save_file

from fedtail import FedtailError
from fedtail.config.schema import Model
from fedtail.models.network import find_network
from fedtail.models.pretrained import build_encoder
from fedtail.models.text_encoder import find_text_model

COMMIT = "a" * 40
PROCESSOR = "preprocessor_config.json"


@pytest.fixture
def backbone():
    """A folder whose processor crops to 16 pixels, though its network was made for 32."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=8, intermediate_size=8, **sizes)
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained("whole")
    processor = {"image_processor_type": "BitImageProcessor", "crop_size": 16, "size": 20}
    colours = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    Path("whole", PROCESSOR).write_text(json.dumps(processor | colours))
    return Path("whole")


@pytest.fixture
def half_cached(backbone, tmp_path, monkeypatch):
    """The hub's cache as `AutoModel.from_pretrained` leaves it."""
    monkeypatch.setenv("FEDTAIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    snapshot = tmp_path / "hub/models--lab--tiny/snapshots" / COMMIT
    shutil.copytree(backbone, snapshot, ignore=shutil.ignore_patterns(PROCESSOR))
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(COMMIT)
    return snapshot


def serve_from(folder, snapshot, monkeypatch):
    """Stand in for the hub, and return the revisions that it is asked for."""
    asked = []

    def download(_, revision, allow_patterns):
        asked.append(revision)
        for name in allow_patterns:
            shutil.copy(folder / name, snapshot)
        return snapshot

    listed = [path.name for path in folder.iterdir()]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: listed)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return asked


def described(name):
    return find_network(Model(name=name), {}).pretrained


def test_a_file_that_the_cache_lacks_is_fetched_once(backbone, half_cached, monkeypatch):
    asked = serve_from(backbone, half_cached, monkeypatch)
    for _ in range(2):
        found = described("lab/tiny")
        assert (found.resolution, found.mean) == (16, (0.1, 0.2, 0.3))
    assert asked == [COMMIT]


def test_without_the_hub_the_run_stops_and_names_the_file(half_cached):
    with pytest.raises(FedtailError, match=f"Could not download {PROCESSOR} of lab/tiny"):
        described("lab/tiny")
    with pytest.raises(FedtailError, match=r"Could not download .*modules\.json"):
        find_text_model("lab/tiny")


def test_a_backbone_with_no_processor_is_refused(backbone, half_cached, monkeypatch):
    (backbone / PROCESSOR).unlink()
    asked = serve_from(backbone, half_cached, monkeypatch)
    for name in ("whole", "lab/tiny", "lab/tiny"):
        with pytest.raises(FedtailError, match=f"lacks {PROCESSOR}"):
            described(name)
    assert len(asked) == 1


def test_weights_that_a_checkpoint_lacks_are_not_made_up(backbone):
    assert build_encoder(described("whole"))[1] == 8  # It lacks only the pooler, which is unused.
    weights = load_file(backbone / "model.safetensors")
    del weights["embeddings.cls_token"]
    save_file(weights, backbone / "model.safetensors")
    with pytest.raises(FedtailError, match=r"would be random: embeddings\.cls_token"):
        build_encoder(described("whole"))


@pytest.mark.parametrize("find", [described, find_text_model])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("saved/net.pt", "saved/net.pt is a file"),
        ("net.pt", "net.pt is a file"),
        ("saved/other.pt", "There is no folder saved/other.pt"),
        ("./gone", "There is no folder ./gone"),
        ("a/b/c", "There is no folder a/b/c"),
    ],
)
def test_a_path_is_not_looked_up_on_the_hub(find, name, message):
    Path("saved").mkdir()
    Path("saved/net.pt").touch()
    Path("net.pt").touch()
    with pytest.raises(FedtailError, match=message):
        find(name)
