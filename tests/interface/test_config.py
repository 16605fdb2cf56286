from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import blobs, run, write_idx

from fedtail import FedtailError
from fedtail.api.planning import one_spec
from fedtail.config.layers import read_options
from fedtail.config.options import from_flags
from fedtail.config.presets import KIND_DEFAULTS, PRESETS
from fedtail.spreadsheet import protect, restore


def config(file=None, **options):
    return one_spec(read_options(file, options), "run").config


def test_flags_override_the_file_which_overrides_the_preset():
    Path("c.toml").write_text(
        'preset = "fashion"\ndata = "digits"\nlr = 0.5\n[training]\nrounds = 7\n'
    )
    found = config("c.toml", rounds=3)
    assert (found.training.rounds, found.training.lr, found.partition.clients) == (3, 0.5, 40)


def test_data_alone_applies_no_preset():
    options = blobs({"n": {"a": 9, "b": 3}})
    assert config(**options).partition.model_dump(exclude_none=True) == {"profile": "exponential"}
    assert config(data="digits").partition.imbalance is None
    trained = (config(**options, rounds=2), config(data="digits", rounds=2))
    assert [each.model.name for each in trained] == ["mlp", "cnn"]


def test_paths_in_a_file_are_read_from_its_folder():
    Path("study").mkdir()
    blobs({"n": {"a": 9, "b": 3}}, "study/d.csv")
    Path("study/c.toml").write_text('data = "d.csv"\nlabel = "y"\n')
    assert config("study/c.toml").data.source == str(Path("study/d.csv").resolve())


def test_flags_become_the_same_options_as_keywords():
    given_flags = {"lr": ["0.5"], "tail": ["8,9"], "imbalance": ["none"], "method": ["crepa"]}
    typed = config(**from_flags(given_flags, ["model.widths=[8, 4]", "crepa.beta=0.1"]))
    python = config(
        lr=0.5,
        tail="8,9",
        imbalance="none",
        method="crepa",
        set={"model.widths": (8, 4), "crepa": {"beta": 0.1}},
    )
    assert typed == python
    assert (typed.partition.imbalance, typed.model.widths) == (None, (8, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rouns": 3}, "Unknown option 'rouns'. Did you mean 'rounds'"),
        ({"set": {"training.epocs": 3}}, "Did you mean 'training.epochs'"),
        ({"set": {"trainig.epochs": 3}}, "Did you mean 'training'"),
        ({"set": {"data.rounds": 3}}, "Did you mean 'training.rounds'"),
        ({"augment": "crop"}, "Did you mean 'training.augment'"),
        ({"preset": "fasion"}, "Did you mean 'fashion'"),
        ({"model": "resnet-18"}, "Did you mean 'resnet18'"),
        ({"rounds": 0}, "Bad value 0 for training.rounds: it should be greater than or equal to 1"),
        ({"lr": float("nan")}, "finite"),
        ({"alpha": 0}, "above 0, or iid"),
        ({"imbalance": 0.5}, "partition.imbalance"),
        ({"device": "gpu"}, "auto, cpu, cuda"),
        ({"seed": -1}, "Bad value -1 for seed"),
        ({"lr": [0.1, 0.2]}, "run takes one value for --lr"),
        ({"lr": []}, "empty list"),
        ({"local_imbalance": 10, "alpha": 1}, "--local-imbalance .* cannot go with --alpha"),
        ({"client_column": "site", "clients": 3}, "--client-column .* cannot go with --clients"),
        ({"method": "fedavg", "set": {"ci.drop": 3}}, "no method has the part ci"),
        ({"preset": "ptbxl-paper"}, "PhysioNet"),
    ],
)
def test_mistakes_name_the_cause(options, message):
    with pytest.raises(FedtailError, match=message):
        config(**options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rounds = ", "not a TOML file"),
        ("[training]\nlr_shedule = 'step'", "In c.toml: .*Did you mean 'training.lr_schedule'"),
        ("format = 7", "format 7"),
        ("[[methods]]\nlabel = 'x'", "needs a line such as"),
        ("[[methods]]\nmethod = 'ci'\nalpha = 1", "must share that option"),
        ("[ci]\nperiods = 2", "Did you mean 'period'"),
    ],
)
def test_mistakes_in_a_file(text, message):
    Path("c.toml").write_text(text)
    with pytest.raises(FedtailError, match=message):
        config("c.toml")


@given(st.text("'=+-@\t1.ea ", max_size=6))
def test_spreadsheet_protection_is_reversible(text):
    assert restore(protect(text)) == text


def test_formulas_are_protected_and_numbers_are_not():
    assert [protect(text) for text in ("=A1", "-1+2", "-1.5", "a=b")] == [
        "'=A1",
        "'-1+2",
        "-1.5",
        "a=b",
    ]


@pytest.mark.parametrize("preset", PRESETS)
def test_no_default_of_the_data_s_kind_leaks_into_a_preset(preset):
    assert {option for own in KIND_DEFAULTS.values() for option in own} <= set(PRESETS[preset])


def test_the_fashion_preset_has_no_momentum():
    result = run(preset="fashion", data=write_idx("images", 200, 5), rounds=1, clients=2)
    assert result.summary["config"]["training.momentum"] == 0
