"""The numbers in a model file do not give a patient's values away."""

import itertools

import numpy as np
import pandas as pd
import pytest
from support import run

import fedtail
from fedtail.data.screening.usual_values import rounded_outward
from fedtail.models.fixed.blended_head import TREES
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
    column, cut, child, votes = (
        tensors[f"head.{name}"].tolist() for name in ("column", "cut", "child", "votes")
    )
    waiting = [(root, (0, 0, 0), (127, 127, 127)) for root in range(TREES)]
    while waiting:
        node, low, high = waiting.pop()
        if child[node] == node:
            if votes[node][0] > 0.9 * sum(votes[node]):
                yield low, high
            continue
        along = np.arange(3) == column[node]
        waiting.append((child[node], low, np.where(along, np.minimum(high, cut[node]), high)))
        waiting.append(
            (child[node] + 1, np.where(along, np.maximum(low, cut[node] + 1), low), high)
        )


def guessed_patients(folder):
    """Yield the values in the middle of each spot that many trees' boxes close in on."""
    metadata, tensors = model_file.load(folder)
    scaling, edges = metadata.preprocessing, tensors["backbone.edges"].numpy()
    low, high = np.array(list(boxes_of_the_ill(tensors))).transpose(1, 0, 2)
    while len(low):
        covers = np.zeros((129,) * 3, np.int16)
        for corner in itertools.product((0, 1), repeat=3):
            np.add.at(covers, tuple(np.where(corner, high + 1, low).T), (-1) ** sum(corner))
        for axis in range(3):
            covers = covers.cumsum(axis, dtype=np.int16)
        if covers.max() < 15:
            return
        spots = np.argwhere(covers == covers.max())
        spot = spots[len(spots) // 2]
        around = [edges[axis, [max(place - 1, 0), place]] for axis, place in enumerate(spot)]
        yield np.mean(around, axis=1) * scaling.scale + scaling.mean
        others = ~((low <= spot) & (high >= spot)).all(axis=1)
        low, high = low[others], high[others]


def test_the_forest_s_boxes_do_not_close_in_on_an_ill_patient():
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
        edges = tensors["backbone.edges"][index].numpy() * fitted.scale[index] + fitted.mean[index]
        stored = [*(fitted.ranges[index] or ()), *(fitted.seen[index] or ()), fitted.mean[index]]
        for extreme in (cells.min(), cells.max()):
            if (cells == extreme).sum() < 5:
                assert not np.isclose([*stored, *edges], extreme, rtol=0.004).any()
