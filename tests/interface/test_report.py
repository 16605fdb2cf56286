import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn import metrics
from support import blobs, compare, rows, run

from fedtail.experiments.standings import standings
from fedtail.report import comparison_tables, figures


def pictures(page):
    return [base64.b64decode(text) for text in re.findall(r'svg\+xml;base64,([^"]+)"', page)]


def test_awkward_names_stay_text_and_nothing_is_fetched(reports):
    names = ["<script>alert(1)</script>", r"$\frac{$", "=SUM(A1)", "_病\x0b院"]
    result = run(**blobs({name: dict(zip(names, (30, 20, 10, 10), strict=True)) for name in names}))
    page = (result.path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in page
    assert not re.search(r"https?:|src=\"(?!data:)", page)
    texts = {text for svg in pictures(page) for text in ElementTree.fromstring(svg).itertext()}
    assert {r"$\frac{$", "=SUM(A1)", "_病 院"} <= texts
    cells = {
        cell
        for name in ("split", "predictions", "clients")
        for row in rows(result.path / f"{name}.csv")
        for cell in row.values()
    }
    assert "'=SUM(A1)" in cells
    assert "=SUM(A1)" not in cells


def test_the_table_and_the_curves_come_from_the_same_seeds(reports):
    result = compare(method=["fedavg", "uniform"], seeds=3, rounds=3)
    row = standings(result._comparison)[0].rows[1]
    figure = figures.curves(
        {row.name: [own.folder for own in row.runs], "other": [row.runs[0].folder]}
    ).figure
    few = figure.axes[1].lines[0].get_ydata().mean()
    assert few == pytest.approx(100 * row.mean("settled", "few").mean)
    assert figure.legends[0].texts[0].get_text() == "uniform (3 seeds)"
    page = Path("c/report.html").read_text(encoding="utf-8")
    assert f"<td>{few:.1f}</td>" in page
    assert "Paired over 3 seeds" in page
    assert len(pictures(page)) == 3


def test_rounds_above_a_tail_level_are_counted():
    result = compare(seeds=1, rounds=12, eval_every=1, set={"scoring.tail_level": 0.3})
    few = [float(row["few"]) for row in rows(result.runs[0].path / "metrics.csv")]
    reached = sum(value >= 0.3 for value in few)
    assert 0 < reached < 12
    table = comparison_tables.detail_tables(standings(result._comparison)[0])[-1]
    assert table.rows == [["fedavg", f"{reached}.0", "12"]]


def test_roc_curves_agree_with_scikit_learn():
    folder = run().path
    table = rows(folder / "predictions.csv")
    alarms, recalls, _ = metrics.roc_curve(
        [row["label"] == "8" for row in table], [float(row["p_8"]) for row in table]
    )
    expected = [recalls[alarms <= level + 1e-12].max() for level in np.linspace(0, 1, 101) ** 2]
    assert figures.class_rocs(folder, list("0123456789"))["8"] == pytest.approx(expected)


def test_a_comparison_with_nothing_finished_still_has_a_report(reports):
    compare(lr=1e20, seeds=1, rounds=3)
    assert "1 diverged" in Path("c/report.html").read_text(encoding="utf-8")
