import sys
from collections import Counter
from pathlib import Path

import pytest
from support import assert_same_run, compare, rows, run, snapshot, summary, warned

import fedtail
from fedtail import FedtailError
from fedtail.analysis.standings import standings
from fedtail.api.previews import dry_run
from fedtail.methods.part import DEFINED


def blocks(result):
    return standings(result._comparison)


@pytest.mark.slow
def test_a_parts_options_multiply_only_its_methods():
    result = compare(
        method=["fedavg", "crepa"],
        lr=[0.1, 0.2],
        alpha=[0.5, "iid"],
        seeds=1,
        set={"crepa.beta": [0.1, 0.9]},
    )
    assert Counter(result.to_frame()["method"]) == {"fedavg": 4, "crepa": 8}
    assert [block.scenario for block in blocks(result)] == [
        {"partition.alpha": 0.5},
        {"partition.alpha": "iid"},
    ]
    pairs = {row.name: row.baseline and row.baseline.name for row in blocks(result)[0].rows}
    assert pairs["fedavg lr=0.2"] is None
    assert pairs["crepa lr=0.2, crepa.beta=0.1"] == "fedavg lr=0.2"
    assert pairs["crepa lr=0.1, crepa.beta=0.9"] == "fedavg lr=0.1"


@pytest.mark.slow
def test_results_csv_and_the_same_runs_as_run_gives(reports):
    compare(method=["fedavg", "ci + crepa"], seed=3, workers=2)
    table = rows("c/results.csv")
    assert [(row["method"], row["seed"], row["status"]) for row in table] == [
        (method, seed, "finished") for method in ("fedavg", "ci + crepa") for seed in "34"
    ]
    last = Path("c", table[-1]["path"])
    assert float(table[-1]["few"]) == summary(last)["settled"]["few"]
    assert_same_run(last, run(method="crepa+ci", seed=4, rounds=2).path)
    assert (last / "report.html").exists()


@pytest.mark.slow
def test_a_comparison_grows_and_leaves_finished_runs_alone():
    compare(method=["fedavg", "uniform"])
    before = snapshot("c/runs")
    assert len(compare(method=["fedavg", "uniform", "crepa"], seeds=3).runs) == 9
    assert len(compare(method=["fedavg", "focal"], seeds=1, lr=[0.3, 0.1]).runs) == 12
    assert before.items() <= snapshot("c/runs").items()


def test_another_experiment_is_refused_and_the_folder_untouched():
    compare(seeds=1)
    before = snapshot("c")
    for change, message in [
        ({"rounds": 3}, "rounds is 2 there and 3 here"),
        ({"alpha": 1}, "alpha is 0.5 there"),
    ]:
        with pytest.raises(FedtailError, match=message):
            compare(**change)
    with pytest.raises(FedtailError, match="already holds a comparison"):
        run(out="c")
    assert snapshot("c") == before


def test_an_interrupted_comparison_resumes():
    options = {"method": ["fedavg", "odd_parts:Stop"], "rounds": 4}
    Path("stop").write_text("3 interrupt")
    with pytest.raises(KeyboardInterrupt):
        compare(**options)
    runs = compare(**options).runs
    assert [bool(own.summary["resumed_from"]) for own in runs] == [False, False, True, False]
    assert_same_run(run(method="odd_parts:Stop").path, runs[2].path)


def test_the_window_is_shared_and_covers_every_period(recwarn):
    first = compare(method=["fedavg", "random-drop"], rounds=14, seeds=1)
    assert {own.summary["config"]["scoring.window"] for own in first.runs} == {9}
    second = compare(method=["fedavg", "random-drop", "random-drop(period=2)"], rounds=14, seeds=1)
    assert [own.summary["config"]["scoring.window"] for own in second.runs] == [12] * 3
    assert "settled window has changed" in warned(recwarn)


def test_select_reports_only_the_best_settings_on_validation():
    result = compare(method=["fedavg", "uniform"], lr=[1e-5, 0.3], validation=0.2, select=True)
    frame = result.to_frame()
    assert frame.loc[frame["selected"] == 1, "lr"].tolist() == [0.3] * 4
    assert frame.loc[frame["selected"] == 0, "few"].isna().all()
    assert frame["validation_balanced"].notna().all()
    assert [row.name for row in blocks(result)[0].rows] == ["fedavg lr=0.3", "uniform lr=0.3"]
    with pytest.raises(FedtailError, match="Add --validation"):
        compare(select=True, out="other")


def test_select_ignores_the_test_scores():
    result = compare(lr=[0.1, 0.3], validation=0.2, select=True, seeds=1)
    for own, validation, test in zip(result.runs, (0.9, 0.1), (0.1, 0.9), strict=True):
        own.summary["validation"]["settled"]["balanced"] = validation
        own.summary["settled"]["balanced"] = test
    assert blocks(result)[0].rows[0].name == "fedavg lr=0.1"


def test_diverged_and_failed_runs_show_as_such():
    result = compare(method=["fedavg", "fedprox(mu=1e30)", "odd_parts:Constant"], batch_size=4)
    assert (
        result.to_frame()["status"].tolist() == ["finished"] * 2 + ["diverged"] * 2 + ["failed"] * 2
    )
    assert "fedprox(mu=1e30): 2 diverged." in repr(result)


def test_a_mistake_in_any_method_is_found_before_training():
    with pytest.raises(FedtailError, match="crepa needs a tail"):
        compare(method=["fedavg", "crepa"], imbalance=1)
    assert not Path("c").exists()


def test_a_file_gives_methods_labels_and_settings():
    Path("c.toml").write_text(
        'rounds = 2\nseeds = 1\n[[methods]]\nmethod = "fedavg"\nlabel = "Slow"\nlr = 0.01\n'
        '[[methods]]\nmethod = "crepa"\nlabel = "Ours"\ncrepa.beta = 0.2\n'
    )
    frame = fedtail.compare("c.toml", workers=1).to_frame()
    assert frame[["method", "label", "lr"]].to_numpy().tolist() == [
        ["fedavg", "Slow", 0.01],
        ["crepa", "Ours", 0.3],
    ]
    picked = fedtail.compare("c.toml", method="Slow", lr=0.2, out="picked").to_frame()
    assert picked[["label", "lr"]].to_numpy().tolist() == [["Slow", 0.2]]


def test_edited_code_never_reuses_old_results(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(power):
        Path("edited.py").write_text(
            f"import fedtail\nPOWER = {power}\nclass Mine(fedtail.Part):\n    slot = 'weights'\n"
            "    def weigh(self, server):\n"
            "        return {n: server.task.sizes[n] ** POWER for n in server.weights}\n"
        )
        sys.modules.pop("edited", None)
        DEFINED.pop("edited:Mine", None)

    write(1)
    (first,) = compare(method="edited:Mine", seeds=1).runs
    run(method="edited:Mine", out="single")
    write(2)
    (second,) = compare(method="edited:Mine", seeds=1).runs
    assert second.path != first.path
    with pytest.raises(FedtailError, match="the code of edited:Mine has changed"):
        run(method="edited:Mine", out="single")


def test_exclusion_by_name_and_by_an_earlier_runs_drops():
    def clients(result):
        return {row["client"] for row in rows(result.path / "clients.csv")}

    assert clients(run(set={"exclude.clients": ["c0", "c3"]})) == {"c1", "c2", "c4"}
    earlier = run(method="random-drop(period=1)", rounds=12)
    table = rows(earlier.path / "clients.csv")
    drops = Counter(
        row["client"] for row in table if row["dropped"] == "1" and 2 <= int(row["round"]) <= 9
    )
    options = {
        "exclude": {"dropped_in": earlier.path, "count": 2, "first_round": 2, "last_round": 9}
    }
    left_out = clients(earlier) - clients(run(set=options))
    assert sorted(drops[name] for name in left_out) == sorted(drops.values())[-2:]
    with pytest.raises(FedtailError, match="same data, partition and seed"):
        run(set=options, seed=1)
    with pytest.raises(FedtailError, match="Unknown client to exclude"):
        run(set={"exclude.clients": "c77"})


def test_a_dry_run_lists_and_estimates_without_writing():
    options = {"method": ["fedavg", "uniform"], "lr": [0.1, 0.2], "seeds": 3, "out": "dry"}
    table = dry_run(None, options)
    assert [row[:4] for row in table.rows][:2] == [
        ["fedavg", "lr=0.1", "0,1,2", "3"],
        ["fedavg", "lr=0.2", "0,1,2", "3"],
    ]
    assert table.notes[0].startswith("12 runs, 12 to do: about ")
    assert not Path("dry").exists()
