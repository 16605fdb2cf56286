"""Figures hold the same numbers as the files that they are drawn from."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from support import compare, rows, run

from fedtail.analysis.standings import standings
from fedtail.report.figures import class_figures, client_figures, curves, gains, roc, sweeps
from fedtail.report.figures.drawing import Series, Style, shortened, styles
from fedtail.scoring.histograms import probability_at, score_bins


def series(*results):
    return Series("x", Style("red"), [r.path for r in results], [r.summary for r in results])


def test_curves_are_means_over_seeds_with_their_range_and_traffic_ends_at_the_total():
    seeds = [run(seed=seed) for seed in range(3)]
    few = 100 * np.array([own.to_frame("rounds").few for own in seeds])
    axis = curves.curves([series(*seeds)]).figure.axes[1]
    assert axis.lines[0].get_ydata() == pytest.approx(few.mean(axis=0))
    band = axis.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((few.min(), few.max()))
    axis = curves.traffic([series(seeds[0])]).figure.axes[0]
    assert axis.get_xlabel().endswith("(MB)")
    assert axis.lines[0].get_xdata()[-1] == sum(seeds[0].summary["bytes"].values()) / 1e6


def test_roc_recall_and_confusion_agree_with_scikit_learn():
    result = run()
    table, names = rows(result.path / "predictions.csv"), list("0123456789")
    truth, chosen = ([row[column] for row in table] for column in ("label", "prediction"))
    # Scores that share a histogram's bin are a tie.
    edges = probability_at(np.arange(1, score_bins(10)), score_bins(10))
    binned = np.digitize([float(row["p_9"]) for row in table], edges)
    alarms, recalls, _ = metrics.roc_curve(np.array(truth) == "9", binned, drop_intermediate=False)
    expected = [recalls[alarms <= level + 1e-12].max() for level in np.linspace(0, 1, 101) ** 2]
    rarest = roc.roc([series(result)]).figure.axes[-1]
    assert rarest.lines[0].get_ydata() / 100 == pytest.approx(expected)

    shares = 100 * metrics.confusion_matrix(truth, chosen, labels=names, normalize="true")
    image = class_figures.confusion([series(result)]).figure.axes[0].images[0]
    assert image.get_array().filled(0) == pytest.approx(shares)
    line = class_figures.recall_by_class([series(result)], "final").figure.axes[0].lines[0]
    assert line.get_ydata() == pytest.approx(np.diag(shares))


def test_crepa_s_figure_ends_at_each_client_s_last_mean():
    result = run(method="crepa")
    last = result.to_frame("clients").query("round == 4").set_index("client").crepa_mean
    counts = result.summary["partition"]["counts"]
    expected = sorted((100 * sum(own[6:]) / sum(own), last[name]) for name, own in counts.items())
    points = (
        client_figures.learned_weights(result.path, result.summary).figure.axes[2].collections[0]
    )
    assert np.array(sorted(points.get_offsets().tolist())) == pytest.approx(np.array(expected))


def test_sweeps_gains_and_the_trade_off_of_a_comparison():
    result = compare(method=["fedavg", "random-drop"], rounds=3, set={"random-drop.drop": [3, 1]})
    blocks, frame = standings(result._comparison), result.to_frame()
    few = 100 * frame.pivot_table("few", "seed", frame["random-drop.drop"].fillna(0))
    looks = styles([*(row.name for row in blocks[0].rows), "random-drop"])

    (found,) = sweeps.find_sweeps(blocks, selected=False)
    level, swept = sweeps.sweep_figure(found, ["fedavg", "random-drop"], looks).figure.axes[0].lines
    assert level.get_ydata() == pytest.approx([few[0].mean()] * 2)
    assert swept.get_ydata() == pytest.approx([few[1].mean(), few[3].mean()])

    pairs = blocks[0].against_plain
    assert [(a.name, b.name) for a, b in pairs] == [
        (f"random-drop random-drop.drop={drop}", "fedavg") for drop in (3, 1)
    ]
    bar = gains.gains("g", pairs, looks, "").figure.axes[0].collections[0].get_segments()[0]
    change = few[3] - few[0]
    assert bar[:, 0] == pytest.approx(change.mean() + np.array([-1, 1]) * 12.7062047 * change.sem())
    mean = gains.trade_off(blocks[0].rows, looks).figure.axes[0].lines[1]
    assert mean.get_ydata() == pytest.approx([few[0].mean()])


@given(st.lists(st.sampled_from(["fedavg", "fedtail", *map(str, range(30))]), max_size=60))
def test_methods_never_share_a_look_and_the_usual_ones_keep_theirs(names):
    found = styles([*names, "fedtail"])
    assert len({(own.colour, own.dashes) for own in found.values()}) == len(found)
    assert len({(own.colour, own.marker) for own in found.values()}) == len(found)
    assert found["fedtail"] == styles(["fedtail"])["fedtail"]


def test_a_long_name_keeps_both_ends():
    assert shortened("general hospital, ward 12", 12) == "genera…rd 12"
