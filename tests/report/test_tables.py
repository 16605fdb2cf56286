"""Findings, tables and DataFrames."""

from pathlib import Path

import pytest
from support import blobs, compare, run

import fedtail
from fedtail.analysis.effects import ClientEffects, Effects, Spread
from fedtail.analysis.standings import MethodRow, ScenarioBlock, standings
from fedtail.analysis.stored_runs import StoredRun
from fedtail.report.finding import clients_finding
from fedtail.report.formats.markup import spreadsheet
from fedtail.report.tables import other_measures
from fedtail.report.tables.table import (
    NOTHING,
    Table,
    amount,
    difference,
    out_of,
    span,
    with_interval,
)
from fedtail.report.verdict import comparison_finding
from fedtail.scoring.intervals import Estimate
from fedtail.store.manifest import Entry


def block(**few):
    """Hand-made rows, each with a Few score for each seed. None is a run that diverged."""

    def one(label, seed, score):
        entry = Entry(label=label, method=label, seed=seed, settings={}, data="", code={}, path="")
        summary = {"status": "diverged" if score is None else "finished", "settled": {"few": score}}
        return StoredRun(entry, Path(), summary | {"partition": {"type": label}, "personal": False})

    first, *others = (
        MethodRow(label, {}, [one(label, *seed) for seed in enumerate(own)])
        for label, own in few.items()
    )
    for row in others:
        row.baseline = first
    return ScenarioBlock({}, [first, *others])


TOP = "has the highest recall of the rare classes"


@pytest.mark.parametrize(
    ("few", "sentence"),
    [
        (  # Gains of 10, 11 and 12: the margin is 4.303/√3 = 2.48.
            {"a": [0.1, 0.2, 0.3], "b": [0.2, 0.31, 0.42], "pooled": [0.9, 0.9, 0.9]},
            f"b {TOP}, 31.0%: 11.0 points above a (95% interval 8.5 to 13.5, 3 seeds).",
        ),
        (  # Gains of 1 and 3: the margin is 12.706.
            {"a": [0.21, 0.23], "b": [0.2, 0.2]},
            f"a {TOP}, 22.0%: 2.0 points above b (95% interval -10.7 to 14.7, 2 seeds), which may "
            "be noise.",
        ),
        (
            {"a": [0.1, 0.1], "b": [0.5, None], "c": [0.45, 0.45]},
            f"b {TOP}, 50.0%: 40.0 points above a, on one seed, which gives no interval. Against "
            "the runner-up, it is 5.0 points above c, on one seed, which gives no interval. Some "
            "of its runs are not counted: 1 diverged. 1 of 6 runs did not finish.",
        ),
        ({"a": [None]}, "No run has finished, so there is nothing to compare."),
    ],
)
def test_a_finding_claims_no_more_than_the_seeds_show(few, sentence):
    assert comparison_finding([block(**few)]) == sentence


def test_a_finding_across_settings_counts_wins_and_clear_gains():
    base = [0.1, 0.2, 0.3]
    found = [
        block(a=base, b=own) for own in ([0.2, 0.31, 0.42], [0.3, 0.2, 0.16], [0.1, 0.2, 0.27])
    ]
    assert comparison_finding(found) == (
        f"b {TOP} in 2 of 3 settings (a in 1). It differs from a by -1.0 to +11.0 points, and the "
        "95% interval is above zero in 1 setting."
    )


def test_a_run_s_finding_names_its_weakest_class():
    result = run()
    table = result.to_frame("classes").query("stage == 'final'").set_index("class")
    weakest = table[::-1].recall.idxmin()
    found, all_ = round(table.recall[weakest] * table.support[weakest]), table.support[weakest]
    text = " ".join(repr(result).split())
    few = 100 * table.recall[table.group == "few"].mean()
    assert f"on average {few:.1f}% of the cases of the rarest classes" in text
    assert "Few the rarest 40%" in text
    assert text.endswith(f"Recall is lowest for “{weakest}”, with {found} of {all_} cases found.")


def test_csv_has_one_plain_number_in_a_cell():
    header = ["Name", "Gain", "Recall", "Range", "Dropped", "Samples"]
    figures = [
        difference(Estimate(0.015, 0.002, 3)),
        with_interval(0.5, 0.3, 0.7),
        span(-0.1, 0.2, signed=True),
        out_of(2, 60),
        amount(1000),
    ]
    assert figures == ["+1.5 ±0.2", "50.0 [30–70]", "-0.10 to +0.20", "2/60", "1,000"]
    cells = [["1,000", *figures], ["-x", *[NOTHING] * 5]]
    assert spreadsheet(Table("", "", header, cells)).splitlines() == [
        "Name,Gain,Gain margin,Recall,Recall low,Recall high,Range low,Range high,Dropped,"
        "Dropped of,Samples",
        '"1,000",1.5,0.2,50.0,30,70,-0.10,0.20,2,60,1000',
        "'-x,,,,,,,,,,",
    ]


def test_rounds_above_a_level_and_the_best_round_s_flattery():
    result = compare(seeds=1, rounds=12, eval_every=1, set={"scoring.tail_level": 0.3})
    rounds = result.to_frame("rounds")
    reached, best = (rounds.few >= 0.3).sum(), rounds.loc[rounds.balanced.idxmax()]
    assert 0 < reached < 12
    found = {t.key: t for t in other_measures.detail_tables(standings(result._comparison)[0])}
    assert found["stability"].rows == [["fedavg", f"{reached}.0", "12"]]
    assert found["best-round"].rows[0][3] == f"{100 * (best.few - rounds.few[-9:].mean()):+.1f}"


def test_names_stay_text_in_frames_and_notebooks():
    counts = {"007": 30, "=1": 20, "<b>": 10}
    result = run(**blobs({"01": counts, "02": counts}))
    assert set(result.to_frame("clients").client) == {"01", "02"}
    assert set(result.to_frame("classes")["class"]) == set(counts)
    assert result.to_frame().set_index("stage").few["final"] == result.summary["final"]["few"]
    assert result.to_frame("clients").groupby("round").weight.sum().tolist() == pytest.approx(
        [1] * 4
    )
    assert '<td class="name">&lt;b&gt;</td>' in result._repr_html_()
    with pytest.raises(fedtail.FedtailError, match="Did you mean 'rounds'"):
        result.to_frame("round")


def test_a_comparison_s_frames_carry_its_settings_and_hide_what_was_passed_over():
    result = compare(method=["fedavg", "uniform"], lr=[0.001, 0.3], validation=0.3, select=True)
    scores = result.to_frame("scores").query("stage == 'settled'")
    assert scores[["label", "lr", "seed"]].to_numpy().tolist() == [
        [label, 0.3, seed] for label in ("fedavg", "uniform") for seed in (0, 1)
    ]
    few = scores.pivot(index="seed", columns="label", values="few")
    gain = result.to_frame("gains").set_index("score").gain["few"]
    assert gain == pytest.approx((few.uniform - few.fedavg).mean())
    assert f"<td>{100 * few.fedavg.mean():.1f}</td>" in result._repr_html_()


@pytest.mark.parametrize(
    ("swing", "sentence"),
    [
        (1, "By estimated effect, the tail gains most from a, and least from c."),
        (3, "No client's effect on the tail stands out from the swings between rounds."),
    ],
)
def test_clients_are_named_only_if_they_stand_out(swing, sentence):
    clients = [
        ClientEffects(name, 1, 9, 0, 0.3, {"effect": Spread(mean, mean - swing, mean + swing, 9)})
        for name, mean in (("a", 1), ("b", 0), ("c", -1))
    ]
    assert clients_finding(Effects(clients, "effect", {}, {}, [])) == sentence
