"""The papers' experiments, as shipped."""

import pytest
from formats import write_ptbxl
from support import rows, write_idx

import fedtail
from fedtail.api.planning import comparison
from fedtail.config.layers import read_options
from fedtail.config.presets import shipped_experiments

SETTINGS = ("alpha", "imbalance", "local_imbalance")
#: Methods × settings × three seeds.
RUNS = {
    "cifar10-grid": 12 * 9 * 3,
    "cifar100-40-clients": 12 * 3,
    "cifar100-grid": 12 * 3 * 3,
    "permanent-exclusion": 9 * 3,
    "ptbxl-grid": 12 * 2 * 3,
    "sweep-drop": (2 + 2 * 5) * 3,
    "sweep-period": (2 + 2 * 6) * 3,
    "type1": 4 * 4 * 3,
    "type2": 4 * 8 * 3,
    "type3": 4 * 4 * 3,
}


def test_the_grids_have_the_papers_sizes():
    planned = {n: comparison(read_options(n, {"data": "digits"}))[0] for n in shipped_experiments()}
    assert {name: len(specs) for name, specs in planned.items()} == RUNS
    config = planned["cifar100-grid"][0].config
    assert (config.model.name, config.partition.clients, config.training.rounds) == (
        "resnet34",
        20,
        300,
    )


def test_the_paper_s_drops_and_fed_grab_s_released_settings():
    specs = comparison(read_options("cifar100-40-clients", {"data": "digits"}))[0]
    assert {spec.method.parts["ci"].drop for spec in specs if "ci" in spec.method.parts} == {5}
    for name in ("cifar10-grid", "cifar100-grid", "cifar100-40-clients", "ptbxl-grid"):
        given = read_options(name, {}).grid
        assert (given["fedgrab.kp"], given["fedgrab.bypass"]) == ([10], ["rank"])


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_each_runs_for_a_round_at_reduced_size(name):
    """Every method runs at the first setting, and the first method at every setting."""
    signals = name.startswith("ptbxl")
    small = {
        "data": write_ptbxl("ptb-xl")[0] if signals else write_idx("idx", train=8, test=2),
        "set": {"model.widths": [2] * (3 if signals else 4)},
        "rounds": 1,
        "seeds": 1,
        "clients": 2,
        "epochs": 1,
        "workers": 1,
    }
    given = read_options(name, {})
    axes = {key: given.grid.get(f"partition.{key}") for key in SETTINGS}
    first_setting = {key: values[0] for key, values in axes.items() if values}
    by_method = fedtail.compare(name, **small, **first_setting, out="methods").to_frame()
    first_method = given.methods[0].label
    by_setting = fedtail.compare(name, **small, method=first_method, out="settings").to_frame()
    assert {*by_method["status"], *by_setting["status"]} == {"finished"}
    assert 3 * len(by_method) * len(by_setting) == RUNS[name]


@pytest.mark.slow
def test_permanent_exclusion_leaves_out_what_the_paired_run_dropped():
    options = {"data": "digits", "model": "mlp", "clients": 4, "rounds": 3, "epochs": 1, "seeds": 2}
    runs = fedtail.compare(
        "permanent-exclusion", method=["fedavg+ci", "fedavg, excluding"], **options
    ).runs
    for dropping, excluding in zip(runs[:2], runs[2:], strict=True):
        dropped = [
            row["client"] for row in rows(dropping.path / "clients.csv") if row["dropped"] == "1"
        ]
        assert excluding.summary["config"]["exclude.clients"] == dropped != []
