"""What a command or a call imports, each in a process of its own."""

import json
import subprocess
import sys

import pytest
from sites import NAMES, deploy
from support import TESTS, environment
from torch import nn

from fedtail import FedtailError
from fedtail.methods.registry import BUILT_IN
from fedtail.models.architecture import Architecture, ModuleDescription
from fedtail.models.classifier import Classifier
from fedtail.models.fixed.second_opinion import SecondOpinion
from fedtail.models.input_form import InputForm

_PROGRAM = """
import json, sys
from fedtail.cli.app import app
def command(*arguments):
    app(list(arguments), standalone_mode=False)
{}
print(json.dumps(list(sys.modules)))
"""


def imported_by(*lines):
    program = _PROGRAM.format("\n".join(lines))
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment(), text=True)
    return json.loads(printed.splitlines()[-1])


def test_commands_for_keys_and_rosters_import_no_torch():
    pytest.importorskip("flwr")
    sites = [word for name in NAMES for word in ("--site", name)]
    deploy("init", *sites, "--label", "y", "--secure", "--address", "localhost:1")
    files = [f"deployment/sites/{name}" for name in NAMES]
    modules = imported_by(
        *(f"command('deploy', 'key', '{file}.toml')" for file in files),
        *(f"command('deploy', 'admit', '{file}.pub')" for file in files),
        "command('deploy', 'status')",
        "command('deploy', 'revoke', 'south')",
    )
    assert "fedtail.api.site_keys" in modules
    assert not {"torch", "numpy", "flwr"} & set(modules)
    deploy("add", "south")
    deploy("admit", f"{files[1]}.pub")
    modules = imported_by(f"command('deploy', 'pin', '{files[0]}.toml', 'deployment/roster.json')")
    assert ("tomlkit" in modules, "torch" in modules) == (True, False)


@pytest.mark.slow
def test_models_open_and_predict_without_the_methods():
    stored = TESTS / "release"
    modules = imported_by(
        f"sys.path.append({str(stored)!r})",
        "import fedtail, made_up",
        f"forest, images = (f'{stored}/release-2-runs/{{name}}' for name in ('forest', 'images'))",
        "fedtail.load(forest, sensitivity='c=0.6').predict(made_up.table())",
        "fedtail.load(images).predict(made_up.images()[0])",
        f"fedtail.load('{stored}/format-1-runs/personal', client='south').predict(made_up.table())",
        "made_up.table().to_csv('new.csv', index=False)",
        "command('predict', forest, 'new.csv', '--out', 'predicted.csv')",
    )
    assert "fedtail.serving.predictor" in modules
    assert [
        name for name in modules if name.startswith(("fedtail.methods", "fedtail.rounds"))
    ] == []


def built_in_modules():
    yield from (nn.Identity(), nn.Flatten(2), nn.Linear(3, 2, bias=False))
    forms = [
        InputForm(kind, (30,), mirrors=flag, multi_label=flag, declared=declared, blocks=blocks)
        for kind in ("table", "image", "signal", "features")
        for flag, declared, blocks in (
            (False, False, ()),
            (True, False, ((0, 20),)),
            (False, True, ()),
        )
    ]
    for part in (kind() for kind in BUILT_IN.values()):
        yield part.head(4, 3)
        for form in forms:
            yield part.companion(form, 3)
            yield from part.whole_model(form, 3) or ()


def test_every_built_in_part_s_modules_are_described_and_built_again():
    for module in built_in_modules():
        if module is None:
            continue
        described = ModuleDescription.of(module)
        built = ModuleDescription.model_validate_json(described.model_dump_json()).build()
        assert (type(built), ModuleDescription.of(built)) == (type(module), described)
        built.load_state_dict(module.state_dict())
        settings = ("scale", "columns", "share", "start_dim")
        for name in filter(vars(module).__contains__, settings):
            assert getattr(built, name) == getattr(module, name)


def test_other_modules_have_no_description_and_an_unknown_one_asks_for_an_upgrade():
    class Mine(nn.Linear):
        pass

    model = Classifier(nn.Sequential(), Mine(2, 2), 2)
    model.companion = SecondOpinion(nn.Flatten(), Mine(2, 2), 0.5)
    assert Architecture.of(model) == Architecture()
    with pytest.raises(FedtailError, match="Upgrade fedtail"):
        ModuleDescription(name="Sequential", arguments={}).build()
