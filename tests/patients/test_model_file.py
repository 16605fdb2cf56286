"""The numbers in a model file do not give a patient's values away."""

import numpy as np
import pandas as pd
import pytest
from support import run

import fedtail
from fedtail.data.screening.usual_values import rounded_outward
from fedtail.models.fixed.table_map import BINS
from fedtail.store import model_file

NUMBERS = ["age", "chol", "marker"]
#: How near a guess must come to a patient in each of those.
NEAR = [1, 3, 0.1]


def clinic(count, seed=0):
    rng = np.random.default_rng(seed)
    is_ill = rng.random(count) < 0.02
    columns = {
        "age": rng.integers(20, 90, count),
        "chol": (rng.normal(200, 30, count) + 25 * is_ill).round(),
        "marker": (rng.normal(5, 1, count) + is_ill).round(3),
    }
    sites = rng.choice(["north", "south"], count)
    return pd.DataFrame(columns).assign(y=np.where(is_ill, "ill", "well"), site=sites)


def boxes_of_the_ill(tensors):
    """Yield the bins that bound each leaf which votes for the first class almost alone."""
    roots, column, cut, child, votes = (
        tensors[f"head.{name}"].numpy() for name in ("roots", "column", "cut", "child", "votes")
    )
    leaf_numbers = np.cumsum(child == np.arange(len(child))) - 1
    waiting = [(root, np.zeros(3, int), np.full(3, BINS - 1)) for root in roots]
    while waiting:
        node, low, high = waiting.pop()
        if child[node] == node:
            if votes[leaf_numbers[node], 0] > 0.85 * votes[leaf_numbers[node]].sum():
                yield low, high
            continue
        # The three inputs come first among the features, and then their bins.
        along, last_left = np.arange(3, 6) == column[node], int(cut[node])
        waiting.append((child[node], low, np.where(along, np.minimum(high, last_left), high)))
        if last_left < BINS - 1:
            right_low = np.where(along, np.maximum(low, last_left + 1), low)
            waiting.append((child[node] + 1, right_low, high))


def guessed_patients(folder):
    """Yield the values in the middle of each spot that several trees' boxes close in on."""
    metadata, tensors = model_file.load(folder)
    scaling, edges = metadata.preprocessing, tensors["backbone.edges"].numpy()
    low, high = np.array(list(boxes_of_the_ill(tensors))).transpose(1, 0, 2)
    while len(low):
        middles = ((low + high) // 2)[:, None]
        covers = ((low <= middles) & (high >= middles)).all(axis=2)
        around = covers[covers.sum(axis=1).argmax()]
        if around.sum() < 3:
            return
        first, last = low[around].max(axis=0), high[around].min(axis=0)
        ends = edges[range(3), np.maximum(first - 1, 0)], edges[range(3), last].clip(max=4)
        yield np.mean(ends, axis=0) * scaling.scale + scaling.mean
        low, high = low[~around], high[~around]


def test_the_trees_boxes_do_not_close_in_on_an_ill_patient():
    table = clinic(2500)
    result = fedtail.run(data=table, label="y", client_column="site", method="direct(features=32)")
    ill = table.loc[table["y"] == "ill", NUMBERS].to_numpy()
    guesses = list(guessed_patients(result.path))
    assert guesses
    assert not any((np.abs(ill - guess) <= NEAR).all(axis=1).any() for guess in guesses)


@pytest.mark.parametrize(
    ("ends", "expected"),
    [((19.87, 90.5), (0, 100)), ((99, 297.9), (50, 300)), ((-0.0031, 0.0123), (-0.005, 0.015))],
)
def test_a_range_is_rounded_outward(ends, expected):
    assert rounded_outward(*ends) == pytest.approx(expected)


def test_no_stored_number_is_one_patient_s_extreme_or_only_value():
    table = clinic(600).assign(rare_test=np.nan)
    table.loc[:5, "chol"] = [2345.6, 61.7, 999, 200, 200, 200]
    table.loc[:2, "rare_test"] = 73.21
    result = run(data=table, label="y", client_column="site", method="direct(features=8)", folds=2)
    metadata, tensors = model_file.load(result.path)
    fitted = metadata.preprocessing
    assert fitted.stand_ins == ()
    for index, column in enumerate(fitted.columns):
        cells = table[column.name].dropna()
        edges = (
            tensors["backbone.edges"][index].double().numpy() * fitted.scale[index]
            + fitted.mean[index]
        )
        stored = [*(fitted.ranges[index] or ()), *(fitted.seen[index] or ()), fitted.mean[index]]
        for extreme in (cells.min(), cells.max()):
            if (cells == extreme).sum() < 5:
                assert not np.isclose([*stored, *edges], extreme, rtol=0.004).any()


@pytest.mark.parametrize(("twos", "as_if"), [(1, 5), (4, 5), (6, 6), (197, 195)])
def test_the_scaling_of_a_column_of_1_and_2_gives_no_small_count_away(twos, as_if):
    table = clinic(200).drop(columns="site").assign(y=["ill", "well"] * 100)
    table["dialysis"] = np.where(np.arange(200) < twos, 2, 1)
    test = table.assign(marker=table["marker"] + 0.0005)
    result = fedtail.run(data=table, test_data=test, label="y", method="logistic", out="run")
    scaling = model_file.load(result.path)[0].preprocessing
    at = [column.name for column in scaling.columns].index("dialysis")
    share = as_if / 200
    assert scaling.mean[at] == pytest.approx(1 + share)
    assert scaling.scale[at] ** 2 == pytest.approx(share * (1 - share))
    described = result.summary["patients"]["table"]["characteristics"]
    assert next(row["kind"] for row in described if row["name"] == "dialysis") == "binary"
