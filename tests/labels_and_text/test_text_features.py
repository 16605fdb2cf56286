"""A text's features: those of the encoder's own pipeline, and its word counts."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from findings import write_encoder
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.utils import murmurhash3_32
from torch.nn import functional as F

from fedtail import FedtailError
from fedtail.models.frozen import identity_of
from fedtail.models.text_encoder import TextModel, embedded, find_text_model
from fedtail.models.word_counts import word_counts, words_of

CPU = torch.device("cpu")
FIRST, SECOND = "fever cough calm today patient", "seen with no a zanzibar"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A transformer of 12 positions, with no modules listed."""
    folder = write_encoder(tmp_path_factory.mktemp("encoder"))
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="[UNK]").save_pretrained(folder)
    return folder


def saved(plain, *layers, folder="encoder", tokens=12, **options):
    first = modules.Transformer(plain, max_seq_length=tokens)
    pipeline = SentenceTransformer(modules=[first, *layers], device="cpu", **options)
    pipeline.save(folder, create_model_card=False)
    return pipeline


def token_vectors(plain, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    network = transformers.AutoModel.from_pretrained(plain).eval()
    with torch.no_grad():
        return network(**tokenizer(texts, return_tensors="pt")).last_hidden_state


PROMPTED = {"prompts": {"notes": "patient today "}, "default_prompt_name": "notes"}


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (lambda: [modules.Pooling(16, "cls"), modules.Normalize()], {}),
        (lambda: [modules.Pooling(16, "max")], {}),
        (lambda: [modules.Pooling(16, "lasttoken")], PROMPTED),
        (lambda: [modules.Pooling(16, ["mean", "max"]), modules.Dense(32, 5)], {}),
        (lambda: [modules.Pooling(16, "mean", include_prompt=False)], PROMPTED),
    ],
)
def test_features_equal_those_of_the_encoder_s_own_pipeline(plain, layers, options):
    pipeline = saved(plain, *layers(), tokens=9, **options)
    short = [FIRST, SECOND, "fever", "no cough", "calm"]
    found = embedded(find_text_model("encoder"), [*short, f"{FIRST} {SECOND}", "", " "], CPU)
    expected = pipeline.encode(short)
    assert found[:5] == pytest.approx(expected, abs=1e-5)
    direction = expected[:2].sum(axis=0) / np.linalg.norm(expected[:2].sum(axis=0))
    length = np.linalg.norm(expected[:2], axis=1).mean()
    assert found[5] == pytest.approx(length * direction, abs=1e-5)
    assert not found[6:].any()


def test_a_transformer_with_no_modules_gives_its_tokens_mean(plain):
    found = embedded(find_text_model(plain), [FIRST], CPU)
    assert found == pytest.approx(token_vectors(plain, [FIRST]).mean(dim=1).numpy(), abs=1e-6)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [("e5-small-v2", "query: "), ("multilingual-e5-large-instruct", ""), ("ae5-base", "")],
)
def test_e5_gets_its_prefix(plain, name, prompt):
    shutil.copytree(plain, name)
    assert find_text_model(name).prompt == prompt


@pytest.mark.parametrize("first_token", [False, True])
def test_a_stored_description_with_no_modules_keeps_its_pooling(plain, first_token):
    saved(plain, modules.Pooling(16, "max"), modules.Dense(16, 5))
    today = find_text_model("encoder")
    stored = today.model_dump(include={"name", "revision", "digest"})
    stored = TextModel(**stored, width=16, piece_tokens=10, first_token=first_token)
    hidden = token_vectors(plain, [FIRST, SECOND])
    pieces = F.normalize(hidden[:, 0] if first_token else hidden.mean(dim=1), dim=1)
    expected = torch.stack([pieces[0], F.normalize(pieces.sum(dim=0), dim=0)])
    found = embedded(stored, [FIRST, f"{FIRST} {SECOND}"], CPU)
    assert found == pytest.approx(expected.numpy(), abs=1e-6)
    # Cached features go by this.
    assert identity_of(today) != identity_of(today.model_copy(update={"modules": None}))


def test_an_encoder_whose_pooling_has_changed_is_refused(plain):
    saved(plain, modules.Pooling(16, "max"))
    described = find_text_model("encoder")
    saved(plain, modules.Pooling(16, "cls"))
    with pytest.raises(FedtailError, match=r"pooling or dense layers of .* are not those"):
        embedded(described, [FIRST], CPU)


def without_a_weight():
    weights = load_file("encoder/model.safetensors")
    del weights["encoder.layer.0.output.dense.weight"]
    save_file(weights, "encoder/model.safetensors")


def with_code_of_its_own():
    listed = json.loads(Path("encoder/modules.json").read_text())
    listed[1]["type"] = "own_code.Pooling"
    Path("encoder/modules.json").write_text(json.dumps(listed))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_weight, r"would be random: encoder\.layer\.0\.output\.dense\.weight"),
        (Path("encoder/modules.json").unlink, "without which its pooling would be ignored"),
        (Path("encoder/1_Pooling/config.json").unlink, r"lacks 1_Pooling/config\.json"),
        (Path("encoder/2_Dense/model.safetensors").unlink, r"lacks 2_Dense/model\.safetensors"),
        (with_code_of_its_own, r"own_code\.Pooling"),
    ],
)
def test_an_incomplete_encoder_is_refused(plain, damage, message):
    saved(plain, modules.Pooling(16, "cls"), modules.Dense(16, 5))
    damage()
    with pytest.raises(FedtailError, match=message):
        find_text_model("encoder")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", ""),
        ("intfloat/e5-small-v2", "query: "),
        ("sentence-transformers/distiluse-base-multilingual-cased-v2", ""),
    ],
)
def test_published_encoders_agree_with_sentence_transformers(name, prefix, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    try:
        described = find_text_model(name)
    except FedtailError as error:
        if "Could not download" not in str(error):
            raise
        pytest.skip(f"{name} is out of reach")
    texts = ["Fever and cough for three days.", "患者有发热", "Chest pain at rest. " * 20]
    folder = Path(huggingface_hub.try_to_load_from_cache(name, "config.json")).parent
    expected = SentenceTransformer(str(folder), device="cpu").encode([prefix + t for t in texts])
    assert embedded(described, texts, CPU) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("all_words", [True, False])
def test_word_counts_are_roots_at_length_one_in_the_buckets_of_their_hashes(all_words):
    (counts, empty) = word_counts(["Fever, fever FEVER fèver; cough", ""], 99, all_words)
    assert sorted(np.abs(counts[counts != 0])) == pytest.approx([1 / 5**0.5, 2 / 5**0.5])
    buckets = sorted(abs(murmurhash3_32(word)) % 99 for word in ("fever", "cough"))
    assert np.flatnonzero(counts).tolist() == buckets
    assert not empty.any()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Hepatitis B, type 1", ["hepatitis", "b", "type", "1"]),
        ("有发热CT", ["有", "发", "热", "有发", "发热", "ct"]),
        ("मरीज को बुखार है।", ["मरीज", "को", "बुखार", "है"]),
        ("がん", ["が", "ん", "がん"]),
        ("기침 없음", ["기침", "없음"]),
    ],
)
def test_words_of_any_length_and_script(text, words):
    assert words_of(text) == words


def test_a_stored_model_may_count_only_longer_words():
    texts = ["hepatitis B", "hepatitis C"]
    assert np.dot(*word_counts(texts, 2048)) == pytest.approx(0.5)
    assert np.dot(*word_counts(texts, 2048, all_words=False)) == pytest.approx(1)
